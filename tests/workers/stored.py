import dataclasses
import os
import time
from pathlib import Path

import numpy as np

import packcall
from packcall_server import Registry

app = Registry()


@dataclasses.dataclass
class Totals:
    count: int
    losses: list


class Boxed:
    """Its `pack` copies, so nothing can be written through what it gives."""

    def __init__(self, array):
        self.array = np.array(array)


packcall.register_type("tests.workers.Boxed", Boxed, lambda boxed: boxed.array.copy(), Boxed)


def read_only():
    array = np.zeros(2)
    array.flags.writeable = False
    return array


app.function("make")(lambda what: {"totals": Totals(0, []), "boxed": Boxed([0.0]), "read-only": read_only()}[what])

EDITS = {
    "set": lambda value: value.update(a=2, new=[np.ones(1)]),
    "delete": lambda value: value.pop("a"),
    "reorder": lambda value: value.update(a=value.pop("a")),
    "append": lambda value: value["rows"].append(3),
    "insert": lambda value: value["rows"].insert(0, 0),
    "shorten": lambda value: value["rows"].pop(0),
    "in a tuple": lambda value: value["pair"][1].clear(),
    "move a part": lambda value: value.update(a=value.pop("rows"), b=value["w"]),
    "replace a tensor": lambda value: value.update(w=np.arange(3)),
    "replace and write": lambda value: (value["w"].fill(4), value.update(old=value["w"], w=None)),
    "change the sign of zero": lambda value: value.update(zero=-0.0),
    "read": lambda value: None,
}


@app.function(process=True, concurrency=2)
def edit(how, value, meeting=None):
    if meeting:
        Path(meeting, str(os.getpid())).touch()
        while len(os.listdir(meeting)) < 2:
            time.sleep(0.01)
    if how == "add one":
        value["a"] += 1
    elif how == "add to the tensor":
        value["w"] += 1
    elif how == "count":
        value["count"] += 1
        value["losses"].append(0.5)
    elif how == "fill":
        getattr(value, "array", value).fill(1)
    elif how == "store what cannot travel":
        value["a"] = object()
    elif how == "reshape":
        value["w"].resize((1, 2), refcheck=False)
    else:
        EDITS[how](value)


@app.object(process=True, concurrency=1)
class Optimizer:
    def __init__(self, state):
        self.first, self.rows = state["w"][:1], state["rows"]

    def step(self):
        self.first += 1
        self.rows.append(len(self.rows))
