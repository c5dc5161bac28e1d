"""`rows=`, `batch_wait=`, and that a batched call's result equals its result alone."""

import asyncio
import datetime
import threading
import time

import numpy as np
import pytest

import packcall
from packcall_server import current_call
from packcall_server._runners import batch, batch_context

pytestmark = pytest.mark.one_link


@pytest.fixture
def client(server):
    with packcall.connect(server.address) as client:
        yield client


@pytest.fixture
def joined(app, client):
    """Serve a function whose batch waits until it is full. Return its calls' results, and the rows of each run."""

    def run(function, *calls, **options):
        sizes = []

        def f(x, *args, **kwargs):
            sizes.append(len(x))
            return function(x, *args, **kwargs)

        app.function("f", override=True, **{"batch": sum(len(x) for x, *_ in calls), "batch_wait": 30, **options})(f)
        futures = [client.function("f").submit(*arguments) for arguments in calls]
        return [future.exception() or future.result() for future in futures], sizes

    return run


def test_named_lists_are_joined_and_the_rest_is_shared(joined):
    def tag(texts, day, weights):
        return [{"text": text, "day": day.day, "vector": weights * len(text)} for text in texts]

    shared = datetime.date(2026, 1, 2), np.ones(3)
    results, sizes = joined(tag, (["a"], *shared), (["bb", "ccc"], *shared), rows="x")
    assert [[(row["text"], row["vector"][0]) for row in each] for each in results] == [
        [("a", 1)],
        [("bb", 2), ("ccc", 3)],
    ]
    assert sizes == [3]


def test_calls_whose_shared_tensors_differ_are_not_joined(joined):
    calls = [(np.array([0]), np.array([value])) for value in (5, 7, 5, 7)]
    results, sizes = joined(lambda x, table: table[x], *calls, rows=("x",), batch=2)
    assert ([each.tolist() for each in results], sizes) == ([[5], [7], [5], [7]], [2, 2])


LABELS = ["cat", "dog", "fox"]
ONES = [np.full((1, 3), value) for value in (1.0, 2.0, 4.0)]


@pytest.mark.parametrize("rows", [None, ("x",)])
@pytest.mark.parametrize(
    ("function", "shared"),
    [
        (lambda x, labels: {"labels": labels, "scores": x}, LABELS),
        (lambda x, labels: [label.upper() for label in labels], LABELS),
        (lambda x, k: (x, np.arange(k)), 3),
        (lambda x, _: x @ x.T, None),
        (lambda x, _: {"each": x, "mean": x.mean(axis=0)}, None),
    ],
    ids=["labels", "only labels", "top k", "pairs", "columns"],
)
def test_a_part_that_has_the_length_of_the_very_first_batch_is_not_shared_out(joined, function, shared, rows):
    results, _ = joined(function, *((x, shared) for x in ONES), rows=rows)
    assert repr(results) == repr([function(x, shared) for x in ONES])


def test_a_doubt_costs_one_lone_run_once(app, client, joined):
    _, sizes = joined(lambda x: {"twice": 2 * x}, *zip(ONES))
    futures = [client.function("f").submit(x) for x in ONES]
    assert [future.result()["twice"][0, 0] for future in futures] == [2, 4, 8]
    assert sizes == [3, 1, 3]


def test_a_table_with_as_many_rows_as_the_inputs_is_not_taken_for_them(joined, caplog):
    calls = [(np.array([1, 0]), np.array([10, 20]) * scale) for scale in (1, 2, 3)]
    results, _ = joined(lambda x, table: table[x], *calls)
    assert [each.tolist() for each in results] == [[20, 10], [40, 20], [60, 30]]
    assert "takes several tensors" in caplog.text and "rows=" in caplog.text
    results, sizes = joined(lambda x, mask: x * mask, *calls, batch=2)
    assert ([each.tolist() for each in results], sizes) == ([[10, 0], [20, 0], [30, 0]], [2, 2, 2])


def test_a_failed_batch_leaves_the_arguments_as_they_were_sent(joined):
    def consume(requests, seen):
        seen.append(1)
        return [requests[index].pop("n") + len(seen) for index in range(len(requests))]

    (first, bad, last), _ = joined(consume, ([{"n": 1}], []), ([{}], []), ([{"n": 3}], []), rows="x")
    assert (first, last) == ([2], [4]) and isinstance(bad, KeyError)


def test_a_batch_that_can_never_join_is_logged_with_the_fix(joined, caplog):
    assert joined(lambda x: x, (["a"],), (["b"],)) == ([["a"], ["b"]], [1, 1])
    (warning,) = caplog.messages
    assert warning.startswith("f was called") and "rows=" in warning


def test_batch_wait_ends_by_itself_and_within_the_timeout(app, client):
    app.function("brief", batch=8, batch_wait=0.01, rows="x")(lambda x: x)
    app.function("long", batch=8, batch_wait=1000, rows="x")(lambda x: x)
    assert client.call("brief", ["a"]) == client.function("long").options(timeout=2)(["a"]) == ["a"]


@pytest.mark.parametrize(
    "options",
    [{"rows": "x"}, {"batch_wait": 1}, {"batch": 2, "rows": "y"}, {"batch": 2, "rows": ()}, {"tensors": "jax"}]
    + [{"batch": 2, "batch_wait": wait} for wait in (-1, float("nan"), "1")],
)
def test_options_that_cannot_work_are_refused(app, options):
    with pytest.raises(ValueError, match="rows=|batch_wait=|tensors="):
        app.function("f", **options)(lambda x: x)


def polling(texts, running):
    while "poison" in texts and not current_call().cancelled:
        running.set()
        time.sleep(0.005)
    return ["cut short"] * len(texts) if "poison" in texts else texts


async def awaiting(texts, running):
    if "poison" in texts:
        running.set()
        await asyncio.sleep(1000)
    return texts


@pytest.fixture
def beside_poison(app, client, monkeypatch):
    """The future of a call with no timeout, whose batch has the rows of a caller that has since left."""
    monkeypatch.setattr(batch_context, "_GRACE_SECONDS", 0.05)

    def run(function):
        running = threading.Event()
        app.function("f", batch=2, batch_wait=30, rows="texts")(lambda texts: function(texts, running))
        poison, innocent = (client.function("f").submit([text]) for text in ("poison", "fine"))
        assert running.wait(30)
        poison.cancel()
        return innocent

    return run


@pytest.mark.parametrize("function", [polling, awaiting])
def test_a_row_that_hangs_a_batch_holds_up_the_others_only_while_its_caller_waits(beside_poison, function):
    assert beside_poison(function).result(30) == ["fine"]


def test_a_batch_that_is_merely_slow_and_never_looks_still_answers(beside_poison):
    runs = []
    slow = lambda texts, running: (runs.append(texts), running.set(), time.sleep(0.4), texts)[-1]  # noqa: E731
    assert beside_poison(slow).result(30) == ["fine"] and len(runs) == 1


def test_the_calls_of_a_batch_whose_thread_is_stuck_end(beside_poison, latch, monkeypatch):
    monkeypatch.setattr(batch, "_STUCK_SECONDS", 0.05)
    innocent = beside_poison(lambda texts, running: (running.set(), latch.hold_regardless()))
    with pytest.raises(packcall.Cancelled, match="batch hangs.*process=True"):
        innocent.result(30)


def test_a_batch_has_the_latest_of_its_callers_deadlines(app, client):
    app.function("f", batch=2, batch_wait=30, rows="x")(lambda x: [current_call().time_left] * len(x))
    futures = [client.function("f").options(timeout=timeout).submit([0]) for timeout in (100, 1000)]
    assert all(900 < future.result()[0] <= 1000 for future in futures)


def test_a_batch_never_shows_one_callers_metadata_to_another(app, client):
    sizes = []

    @app.function(batch=2, batch_wait=30, rows="x")
    def f(x, looks):
        sizes.append(len(x))
        return [current_call().metadata.get("user") if looks else None] * len(x)

    def run(looks, *users):
        futures = [client.function("f").options(metadata={"user": user}).submit([0], looks) for user in users]
        return [future.result()[0] for future in futures]

    assert run(False, "ada", "bob") == [None, None] and sizes == [2]
    assert run(True, "ada", "bob") == ["ada", "bob"]
    assert run(True, "ada", "bob", "ada", "bob") == ["ada", "bob", "ada", "bob"] and sizes[-2:] == [2, 2]
