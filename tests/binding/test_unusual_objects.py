import dataclasses
import functools

import numpy as np


def test_a_batched_function_returns_a_served_dataclass_itself(app, client):
    @app.object
    @dataclasses.dataclass
    class Tally:
        count: int = 0

        def bump(self):
            self.count += 1

    tally = Tally()
    app.function("tally", batch=4)(lambda rows: tally)
    client.call("tally", np.zeros(1)).bump()
    assert tally.count == 1


def test_methods_made_by_functools_are_served(app, client):
    @app.object
    class Scaler:
        def scale(self, factor, value):
            return factor * value

        double = functools.partialmethod(scale, 2)

        @functools.singledispatchmethod
        def kind(self, value):
            return "other"

        @kind.register
        def _(self, value: int):
            return "int"

    scaler = client.call("Scaler")
    assert (scaler.double(4), scaler.kind(1), scaler.kind("x")) == (8, "int", "other")
