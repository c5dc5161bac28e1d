"""The same rules hold where the function runs in a worker process."""

import numpy as np
import pytest

import packcall
from tests.binding import worker_app

pytestmark = pytest.mark.slow


@pytest.fixture
def client(serve):
    with packcall.connect(serve(worker_app.app).address) as client:
        yield client


def test_lists_are_joined_and_a_row_that_hangs_costs_only_its_own_caller(client):
    sizes = client.function("sizes")
    assert [each.result() for each in (sizes.submit(["a"]), sizes.submit(["b"]))] == [[2], [2]]
    innocent, poison = sizes.submit(["fine"]), sizes.options(timeout=3).submit(["poison"])
    assert isinstance(poison.exception(), packcall.DeadlineExceeded)
    assert innocent.result(120) == [1]


def test_objects_stored_values_and_instances(client):
    tally, totals = client.call("Tally"), client.put({"calls": 0})
    tally(totals)
    assert (totals.fetch(), tally.total, len(tally), list(tally)) == ({"calls": 1}, 2, 3, ["a", "b", "c"])
    assert tally.read({"pixels": [8]}) == 4
    image = worker_app.Halved(np.array([8.0]))
    for instance in (image, client.put(image), tally.make.options(keep=True)()):
        with pytest.raises(packcall.BadArgument, match="would change the field"):
            tally.read(instance)
