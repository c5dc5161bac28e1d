"""The blocking map over sources that wait."""

import contextlib
import dataclasses
import queue
import sqlite3

import pytest

import packcall


@pytest.fixture
def connect():
    with contextlib.ExitStack() as clients:
        yield lambda address: clients.enter_context(packcall.connect(address))


def test_a_source_may_wait_for_the_maps_own_results(app, client):
    app.function("step")(lambda x: x + 1)
    todo, results = queue.SimpleQueue(), []
    todo.put(0)
    for result in client.function("step").map(each for each in iter(todo.get, None)):
        results.append(result)
        todo.put(result if result < 50 else None)
    assert results == list(range(1, 51))


def test_a_silent_source_does_not_outlast_the_maps_timeout(app, client):
    app.function("step")(lambda x: x + 1)
    todo = queue.SimpleQueue()
    results = client.function("step").options(timeout=0.05).map(iter(todo.get, None))
    with pytest.raises(packcall.DeadlineExceeded, match="source"):
        next(results)
    # The call that follows must not have to beat so short a timeout.
    results._feed._options = dataclasses.replace(results._feed._options, timeout=30)
    todo.put(1), todo.put(None)
    assert list(results) == [2]


def test_a_cursor_is_read_on_its_own_thread(app, client):
    app.function("first")(lambda row: row[0])
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        assert list(client.function("first").map(database.execute("values (1), (2)"))) == [1, 2]
