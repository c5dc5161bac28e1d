"""Where a function runs, against what its call has. Each cell gives the right result or a clear refusal."""

import itertools
import signal

import numpy as np
import pytest

import packcall
from tests.calls.crossed import PLACES
from tests.calls.either import PATIENCE
from tests.support import ROOT, ServerProcess, on_link, wait_until

X, W = np.array([1]), {"w": np.array([10])}
KEYS = map(str, itertools.count())
# What the refusal says.
REFUSED = {
    ("job", "latest"): "does not go with latest",
    ("job", "generator"): "cannot be a generator",
    ("job", "callback"): "cannot take a callback",
    ("job", "stream"): "not those of a job",
    ("job", "map"): "does not go with map",
    ("batch", "stream"): "a stream cannot be joined",
}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    server = ServerProcess([ROOT / "tests/calls/crossed.py"], tmp_path_factory.mktemp("crossed") / "log")
    yield server.wait_until_ready().address
    server.stop(signal.SIGKILL)


class Cell:
    def __init__(self, client, place):
        self.client, self.is_job = client, place == "job"
        self.place = "pinned" if self.is_job else place
        self.work = client.function(f"work.{self.place}")

    def call(self, *args, **options):
        function = self.work.options(**options)
        return function.spawn(*args).result(PATIENCE) if self.is_job else function(*args)

    def ref(self):
        assert self.call(X, self.client.put(W)) == [11]

    def named_value(self):
        self.client.named("w").publish(W)
        assert self.call(X, self.client.named("w")) == [11]

    def keep(self):
        assert self.call(X, W, keep=True).fetch() == [11]

    def latest(self):
        if self.is_job:
            self.call(X, latest=True)
        places = PLACES[self.place].get("concurrency", 1)
        held = [self.work.submit(X, None, PATIENCE) for _ in range(places)]
        wait_until(lambda: self.client.status().running_calls == places)
        older = self.work.options(latest=True).submit(X)
        wait_until(lambda: self.client.call("in_line") == 1)
        newer = self.work.options(latest=True).submit(2 * X)
        assert isinstance(older.exception(), packcall.Superseded) and older.exception().ran is False
        for future in held:
            future.cancel()
        assert newer.result() == [2]

    def map(self):
        function = self.work.options(key="k") if self.is_job else self.work
        assert [each[0] for each in function.map(np.arange(20).reshape(20, 1))] == list(range(20))

    def key(self):
        key = next(KEYS) + self.place
        assert self.call(X, key=key) == self.call(X, key=key) == [1]
        with pytest.raises(packcall.BadArgument, match="other arguments"):
            self.call(2 * X, key=key)

    def generator(self):
        count = self.client.function(f"count.{self.place}")
        assert list(count.spawn(40) if self.is_job else count(40)) == list(range(40))

    def callback(self):
        assert self.call(X, lambda: W) == [11]

    def stream(self):
        assert self.call(X, iter(range(100))) == [4951]

    def timeout(self):
        with pytest.raises(packcall.DeadlineExceeded):
            self.call(X, None, PATIENCE, timeout=0.3)
        assert self.call(X) == [1]

    def logs(self):
        lines = []
        if self.is_job:
            job = self.work.options(logs=True).spawn(X)
            job.result(PATIENCE)
            lines.append(job.logs())
        else:
            self.call(X, logs=lambda is_error, text: lines.append(text))
        assert lines == ["working\n"]

    def report(self):
        reports = []
        if self.is_job:
            reports += self.work.spawn(X).watch()
        else:
            self.call(X, on_report=reports.append)
        assert reports == [{"rows": 1}]


FEATURES = [name for name in vars(Cell) if not name.startswith("_") and name != "call"]
# A batched generator is refused when it is registered.
CELLS = [cell for cell in itertools.product([*PLACES, "job"], FEATURES) if cell != ("batch", "generator")]


@pytest.mark.parametrize(("place", "feature"), CELLS)
def test_a_cell(address, link, place, feature):
    with packcall.connect(address, timeout=PATIENCE, direct=link == "direct") as client:
        check = getattr(Cell(on_link(client, link), place), feature)
        wait_until(lambda: not client.status().running_calls)
        if (place, feature) in REFUSED:
            with pytest.raises(
                (packcall.UnsupportedValue, packcall.BadArgument, ValueError), match=REFUSED[place, feature]
            ):
                check()
        else:
            check()
