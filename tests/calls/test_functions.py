"""`client.function`, and what its options do."""

import asyncio
import concurrent.futures
import inspect
import time

import numpy as np
import pytest

import packcall
from tests.calls.either import finished, got, listed, step, until
from tests.support import MIB


@pytest.fixture(autouse=True)
def functions(app):
    @app.function
    def add(a: int, b: int = 1) -> int:
        """Add two numbers.

        Indented text stays readable.
        """
        return a + b

    app.function("echo")(lambda value: value)


async def test_every_keyword_belongs_to_the_remote_function(app, client):
    @app.object
    class Echo:
        def __init__(self, /, **keywords):
            self.keywords = keywords

        def both(self, /, **keywords):
            return self.keywords | keywords

    app.function("keywords")(lambda **keywords: keywords)
    names = ["name", "timeout", "self", "out", "keep", "progress", "args", "function", "call", "not a name"]
    keywords = {name: index for index, name in enumerate(names)}
    assert await got(client.call("keywords", **keywords)) == keywords
    assert await got(client.function("keywords").options(timeout=60)(**keywords)) == keywords
    assert await finished(client.function("keywords").submit(**keywords)) == keywords
    assert await got((await got(client.call("Echo", **keywords))).both(**keywords)) == keywords


async def test_a_function_has_the_remote_signature_and_docstring(app, client):
    @app.function
    def every_kind(a, /, b: np.ndarray, *rest: float, c: str = "x", d=(1, 2), **more): ...

    add = client.function("add")
    assert str(inspect.signature(add)) == "(a: int, b: int = 1) -> int"
    assert inspect.signature(add).parameters["a"].annotation is int
    assert inspect.getdoc(add.options(timeout=60)) == "Add two numbers.\n\nIndented text stays readable."
    assert (add.__name__, repr(add)) == ("add", "<packcall.Function 'add'>")
    expected = "(a, /, b: ndarray, *rest: float, c: str = 'x', d=(1, 2), **more)"
    assert str(inspect.signature(client.function("every_kind"))) == expected
    assert client.function("echo").__doc__ is None
    with pytest.raises(packcall.FunctionNotFound):
        inspect.signature(client.function("missing"))


async def test_awaiting_a_function_fetches_its_description(client):
    add = await client.function("add")
    await got(client.close())
    assert add.__doc__.startswith("Add two numbers.")


async def test_a_client_can_ask_about_the_server(client):
    add, echo = await got(client.functions())
    assert (add.name, str(add.signature), echo.name, echo.doc) == ("add", "(a: int, b: int = 1) -> int", "echo", "")
    info = await got(client.info())
    assert (info.version, info.limits["max_refs"]) == (packcall.__version__, 1_000_000)
    assert (await got(client.engines()))[0].engine == packcall.Engine("cpu:0")


async def test_options_make_a_copy_and_chain(client):
    stats = []
    add = client.function("add")
    expired = add.options(timeout=0)
    kept = expired.options(keep=True).options(on_stats=stats.append)
    with pytest.raises(packcall.DeadlineExceeded):
        await got(kept(1, 2))
    ref = await got(kept.options(timeout=None)(1, 2))
    assert (await got(ref.fetch()), await got(add(1, b=4)), len(stats)) == (3, 5, 1)


async def test_a_wrong_option_fails_at_once(client):
    for options, error, message in [
        ({"timout": 1}, TypeError, "no option named 'timout'; there are timeout, progress, out, keep, logs, on_stats"),
        ({"timeout": float("nan")}, ValueError, "number of seconds"),
        ({"timeout": "1"}, TypeError, "number"),
        ({"on_stats": []}, TypeError, "on_stats= takes a function, not list"),
        ({"on_stats": asyncio.sleep}, TypeError, "on_stats= takes a plain function"),
        ({"progress": asyncio.sleep}, TypeError, "progress= takes a plain function"),
        ({"keep": True, "out": np.empty(1)}, ValueError, "nothing to receive"),
    ]:
        with pytest.raises(error, match=message):
            client.function("add").options(**options)
    with pytest.raises(TypeError, match="named by a str, not builtin_function_or_method"):
        client.call(abs, 1)


async def test_submit_returns_the_clients_kind_of_future(client):
    future = client.function("add").submit(1, 2)
    assert isinstance(future, asyncio.Task if isinstance(client, packcall.aio.Client) else concurrent.futures.Future)
    assert await finished(future) == 3
    unsendable = client.function("add").submit(range(1))
    with pytest.raises(packcall.UnsupportedValue):
        await finished(unsendable)


async def test_on_stats_gets_bytes_and_times(app, server, client, status, latch):
    @app.function(concurrency=1)
    def halve(array):
        latch.hold()
        time.sleep(0.02)
        return array[: len(array) // 2]

    stats = []
    function = client.function("halve").options(on_stats=stats.append)
    futures = [function.submit(np.zeros(2 * MIB, np.uint8)) for _ in range(2)]
    await latch.reached()
    await until(lambda: status(server).queued_calls)
    latch.open()
    await asyncio.gather(*map(finished, futures))
    assert len(stats) == 2 and max(each.queue_seconds for each in stats) >= 0.02
    for each in stats:
        assert 2 * MIB < each.bytes_sent < 2 * MIB + 1000 and MIB < each.bytes_received < MIB + 1000
        assert each.run_seconds >= 0.02 and each.transfer_seconds > 0
        assert each.total_seconds == pytest.approx(each.transfer_seconds + each.queue_seconds + each.run_seconds)


async def test_progress_follows_each_transfer(app, server, connect):
    client = connect(server.address, shared_memory=False)
    app.function("double")(lambda array: np.tile(array, 2))
    array, reports = np.zeros(3 * MIB, np.uint8), []

    def transfers():
        """The sizes of the transfers so far, each of which must have gone step by step to its end."""
        totals = list(dict.fromkeys(total for _, total in reports))
        for total in totals:
            steps = [done for done, size in reports if size == total]
            assert len(steps) > 1 and steps == sorted(set(steps)) and steps[-1] == total
        reports.clear()
        return totals

    def report(done, total):
        reports.append((done, total))

    await got(client.function("double").options(progress=report)(array))
    assert transfers() == [3 * MIB, 6 * MIB]
    ref = await got(client.put(array, progress=report))
    assert transfers() == [3 * MIB]
    await got(ref.fetch(progress=report))
    assert transfers() == [3 * MIB]


async def test_a_progress_function_that_raises_ends_the_call(client):
    array = np.zeros(MIB, np.uint8)
    with pytest.raises(ZeroDivisionError):
        await got(client.function("echo").options(progress=lambda done, total: 1 / 0)(array))
    assert await got(client.call("add", 1)) == 2


async def test_a_progress_bar_stays_out_of_a_pipe(client, capfd):
    await got(client.function("echo").options(progress=True)(np.zeros(MIB, np.uint8)))
    assert capfd.readouterr() == ("", "")


async def test_tensors_torch_returns_torch_tensors_everywhere(app, server, connect):
    torch = pytest.importorskip("torch")
    app.function("apply")(lambda function, value: function(value))
    app.function("stream")(lambda value: iter([value]))
    client, seen = connect(server.address, tensors="torch"), []
    tensor = torch.arange(100_000).to(torch.bfloat16)
    await got(client.call("apply", seen.append, tensor))
    seen += [
        (await got(client.call("echo", {"nested": [tensor]})))["nested"][0],
        await step(await got(client.call("stream", tensor))),
        await got((await got(client.put(tensor))).fetch()),
        *await listed(client.function("echo").map([tensor])),
    ]
    assert [torch.equal(each, tensor) and each.dtype == tensor.dtype for each in seen] == [True] * 5
    assert (await got(client.call("echo", np.array(["text"])))).tolist() == ["text"]
    with pytest.raises(ValueError, match="'numpy' or 'torch'"):
        connect(server.address, tensors="jax")


def test_a_host_and_a_port_are_not_two_addresses():
    with pytest.raises(TypeError, match='such as "host:50051"'):
        packcall.connect(("127.0.0.1", 1))
