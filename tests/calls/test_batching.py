import asyncio
import dataclasses

import numpy as np
import pytest

import packcall
from packcall_server import current_call
from packcall_server._runners import batch_context
from packcall_server._runners.pool import ThreadPool
from tests.calls.either import finished, got, listed, until


@pytest.fixture
def together(server, client, latch, monkeypatch):
    """Make calls, each given as its arguments, in order and while their function is busy with an earlier one."""
    waiting = []
    submit = ThreadPool.submit

    def counting(pool, job):
        # No public count tells a call that waits for its batch from one that is still on its way there.
        waiting.extend([job] if pool._name == "packcall-f" else [])
        submit(pool, job)

    monkeypatch.setattr(ThreadPool, "submit", counting)

    async def run(*calls, before_running=None):
        function = client.function("f")
        futures = [function.submit(*calls[0])]
        await latch.reached()
        for arguments in calls:
            futures.append(function.submit(*arguments))
            await until(lambda: len(waiting) == len(futures))
        if before_running:
            await before_running(futures[1:])
        latch.open()
        return (await asyncio.gather(*map(finished, futures), return_exceptions=True))[1:]

    return run


def rows(count, value=1.0, width=2, dtype=np.float32):
    return np.full((count, width), value, dtype)


def lists(results):
    return [result.tolist() for result in results]


@pytest.fixture
def sizes(app, latch):
    """Serve `f`, which scales its input in a buffer that it reuses, and return the rows of each of its runs."""
    buffer = np.empty((100, 3))

    @app.function(batch=8)
    def f(x: np.ndarray, scale=1):
        latch.hold(len(x))
        assert x.ctypes.data % 64 == 0
        if (x < 0).any():
            raise ValueError("negative")
        return np.multiply(x, scale, out=buffer[: x.shape[0], : x.shape[1]])

    return lambda: latch.arrived[1:]


async def test_concurrent_calls_are_joined_up_to_the_limit_and_split_again(together, sizes):
    inputs = [rows(count, value) for value, count in enumerate([1, 3, 4, 2, 20, 0, 6, 1])]
    assert lists(await together(*zip(inputs))) == lists(inputs)
    assert sizes() == [8, 8, 20, 0, 1]


async def test_a_lone_call_waits_for_no_other(client, latch, sizes):
    latch.open()
    assert lists([await got(client.call("f", rows(1), 3))]) == [[[3, 3]]]
    inputs = [rows(1, value) for value in range(40)]
    assert lists(await listed(client.function("f").map(inputs))) == lists(inputs)


async def test_calls_share_a_batch_only_if_all_else_is_equal(client, together, sizes):
    twos, equal_twos = [await got(client.put(rows(1, 2))) for _ in range(2)]
    kinds = [(rows(1), 1), (rows(1), 2), (rows(1), 1.0), (rows(1), True), (rows(1, width=3), 1)]
    kinds += [(rows(1, dtype=np.int8), 1), (rows(1), twos), (rows(1), equal_twos)]
    results = await together(*kinds * 2)
    assert [result[0, 0] for result in results] == [1, 2, 1, 1, 1, 1, 2, 2] * 2
    assert sizes() == [2] * len(kinds)


async def test_a_ref_that_an_annotation_views_as_torch_is_not_joined(app, client, latch, together):
    torch = pytest.importorskip("torch")

    @app.function(batch=8)
    def f(x: torch.Tensor, weights: torch.Tensor):
        latch.hold(len(x))
        return x * weights.sum()

    ones, twos = [await got(client.put(rows(1, value))) for value in (1, 2)]
    results = await together((rows(1), ones), (rows(1), twos), (rows(1, 3), ones))
    assert lists(results) == [[[2, 2]], [[4, 4]], [[6, 6]]] and latch.arrived[1:] == [2, 1]


async def test_one_callers_bad_input_fails_no_other(together, sizes):
    first, bad, last = await together([rows(1, 1)], [rows(1, -1)], [rows(2, 3)])
    assert isinstance(bad, ValueError) and bad.message == "negative"
    assert lists([first, last]) == [[[1, 1]], [[3, 3]] * 2]


async def test_a_caller_that_cancels_leaves_the_batch(server, status, together, sizes):
    async def cancel_one(futures):
        futures[1].cancel()
        await until(lambda: status(server).running_calls + status(server).queued_calls == 3)

    first, cancelled, last = await together([rows(1, 1)], [rows(4)], [rows(1, 3)], before_running=cancel_one)
    assert isinstance(cancelled, asyncio.CancelledError)
    assert lists([first, last]) == [[[1, 1]], [[3, 3]]] and sizes() == [2]


@pytest.mark.parametrize("deserters", [1, 2])
async def test_a_running_batch_is_cancelled_only_with_its_last_caller(app, latch, together, deserters, monkeypatch):
    monkeypatch.setattr(batch_context, "_GRACE_SECONDS", 1000)
    futures, verdicts, loop = [], [], asyncio.get_running_loop()

    @app.function(batch=8)
    async def f(x):
        await asyncio.to_thread(latch.hold)
        if len(x) > 1:
            for future in futures[:deserters]:
                loop.call_soon_threadsafe(future.cancel)
            try:
                await asyncio.sleep(0.1 if deserters == 1 else 1000)
            finally:
                verdicts.append(current_call().cancelled)
        return x

    async def note(submitted):
        futures.extend(submitted)

    results = await together([rows(1, 1)], [rows(1, 2)], before_running=note)
    assert await until(lambda: verdicts) == [deserters == 2]
    assert deserters == 2 or results[1].tolist() == [[2, 2]]


async def test_nested_arguments_and_results(app, latch, together):
    @dataclasses.dataclass
    class Inputs:
        ids: np.ndarray
        texts: tuple[np.ndarray]

    @app.function(batch=8, rows="inputs")
    def f(inputs: Inputs):
        latch.hold(len(inputs.ids))
        return {"pair": (inputs.ids + 1, None), "labels": [text.upper() for text in inputs.texts[0].tolist()]}

    first, second = await together(
        [{"ids": np.array([1]), "texts": [np.array(["a"])]}], [{"ids": [2, 3], "texts": [["long", "c"]]}]
    )
    assert (first["pair"][0].tolist(), first["pair"][1], first["labels"]) == ([2], None, ["A"])
    assert (second["pair"][0].tolist(), second["labels"], latch.arrived[1:]) == ([3, 4], ["LONG", "C"], [3])


async def test_a_result_without_rows_is_never_shared_out(app, latch, together, caplog):
    app.function("f", batch=8)(lambda x: (latch.hold(), x.sum())[1])
    assert await together([rows(1, 1)], [rows(2, 5)]) == [2, 20]
    assert caplog.text.count("f does not return one row for each row") == 1


@pytest.mark.parametrize("wrap", [list, np.array, lambda pair: {"span": pair}], ids=["list", "array", "nested"])
async def test_a_result_that_has_the_batchs_length_by_chance_is_not_shared_out(app, latch, together, wrap):
    app.function("f", batch=8)(lambda x: (latch.hold(), wrap([float(x.min()), float(x.max())]))[1])
    assert repr(await together([rows(1, 1)], [rows(1, 5)])) == repr([wrap([1.0, 1.0]), wrap([5.0, 5.0])])


async def test_a_result_of_an_extension_type_keeps_its_class(app, latch, together):
    class Outputs(dict):
        pass

    packcall.register_type("tests.batching.Outputs", Outputs, dict, Outputs)
    app.function("f", batch=2)(lambda x: (latch.hold(), Outputs(y=x))[1])
    results = await together(*[[rows(1, value)] for value in range(3)])
    assert [(type(result), result["y"][0, 0]) for result in results] == [(Outputs, value) for value in range(3)]
