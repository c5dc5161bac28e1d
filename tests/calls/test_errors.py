import asyncio
import json
import pickle
import socket
from collections.abc import Mapping

import pytest

import packcall
from tests.calls.either import finished, got

CONTROL_FLOW = (SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration, StopAsyncIteration, asyncio.CancelledError)


class OutOfStock(KeyError):
    def __str__(self):
        return "none left"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


def serve_raising(app, error):
    def plain():
        raise error.with_traceback(None)

    async def asynchronous():
        await asyncio.sleep(0)
        raise error.with_traceback(None)

    return [app.function(override=True)(function).__name__ for function in (plain, asynchronous)]


async def failure(client, *arguments):
    with pytest.raises(packcall.RemoteError) as caught:
        await got(client.call(*arguments))
    return caught.value


def test_the_classes():
    classes = [value for name in packcall.__all__ if isinstance(value := getattr(packcall, name), type)]
    errors = [cls for cls in classes if issubclass(cls, BaseException)]
    assert len(errors) == 18 and all(issubclass(cls, packcall.PackcallError) for cls in errors)
    assert {cls for cls in errors if issubclass(cls, TypeError)} == {packcall.UnsupportedValue, packcall.BadArgument}
    assert issubclass(packcall.DeadlineExceeded, TimeoutError)


async def test_an_exception_keeps_its_kind_message_traceback_and_nearest_builtin(app, client):
    for error, builtin in [
        (ValueError("bad"), ValueError),
        (KeyError("k"), KeyError),
        (OutOfStock(), KeyError),
        (FileNotFoundError(2, "no such file", "x.bin"), FileNotFoundError),
        (json.JSONDecodeError("expected a value", "", 0), ValueError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"), UnicodeError),
        (ModuleNotFoundError("no module"), ModuleNotFoundError),
        (MemoryError(), MemoryError),
        (SyntaxError("odd"), packcall.RemoteError),
    ]:
        for name in serve_raising(app, error):
            remote = await failure(client, name)
            assert (remote.kind, remote.message) == (type(error).__name__, str(error))
            assert isinstance(remote, builtin)
            assert str(remote).startswith(remote.kind) and str(remote).endswith(remote.message)
            assert f"in {name}\n    raise error" in remote.traceback
            assert "packcall_server" not in remote.traceback


async def test_any_text_survives(app, client):
    for text in ["", "x" * 5_000_000, "é\0%s%zz\r\n\x1b[31m🙂" * 9000, "\n" * 10]:
        remote = await failure(client, serve_raising(app, ValueError(text))[0])
        assert remote.message == text and text in remote.traceback
    assert (await failure(client, serve_raising(app, ValueError("a\udc80b"))[0])).message == "a\\udc80b"
    assert (await failure(client, serve_raising(app, Unprintable())[0])).kind == "Unprintable"


async def test_a_cause_is_in_the_traceback(app, client):
    @app.function
    def load():
        try:
            {}["weights"]
        except KeyError as error:
            raise RuntimeError("no model") from error

    assert "KeyError: 'weights'" in (await failure(client, "load")).traceback


async def test_no_control_flow_exception_steers_either_end(app, client):
    app.function("alive")(lambda: True)
    for cls in CONTROL_FLOW:
        # Python itself turns a coroutine's StopIteration into a RuntimeError.
        for name in serve_raising(app, cls("stop"))[: 1 if cls is StopIteration else 2]:
            remote = await failure(client, name)
            assert (remote.kind, remote.message) == (cls.__name__, "stop")
            assert not isinstance(remote, CONTROL_FLOW)
            assert await got(client.call("alive"))


async def test_a_functions_own_packcall_error_does_not_claim_that_it_did_not_run(app, client):
    for cls in (packcall.Unavailable, packcall.BadArgument, packcall.StaleRef, packcall.DeadlineExceeded):
        for name in serve_raising(app, cls("downstream")):
            remote = await failure(client, name)
            assert remote.kind == cls.__name__ and not isinstance(remote, cls)


async def test_an_error_passes_through_a_second_server(app, server, client):
    serve_raising(app, OutOfStock())
    with packcall.connect(server.address) as inner:
        app.function("relay")(lambda: inner.call("plain"))
        remote = await failure(client, "relay")
    assert (remote.kind, remote.message) == ("OutOfStock", "none left") and isinstance(remote, KeyError)


async def test_a_result_that_raises_while_it_is_sent(app, client):
    class Broken(Mapping):
        __getitem__, __len__ = None, lambda self: 1

        def __iter__(self):
            raise OSError("disk gone")

    app.function("broken")(lambda: [Broken()])
    assert (await failure(client, "broken")).message == "disk gone"


async def test_a_server_may_hide_tracebacks(app, serve, connect):
    remote = await failure(connect(serve(tracebacks=False).address), serve_raising(app, ValueError("bad"))[0])
    assert (remote.message, remote.traceback) == ("bad", "")


async def test_a_future_holds_the_error_and_it_can_cross_processes(app, client):
    with pytest.raises(KeyError) as caught:
        await finished(client.function(serve_raising(app, OutOfStock())[0]).submit())
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, KeyError) and vars(copy) == vars(caught.value)


async def test_connect_is_lazy_and_no_server_is_unavailable(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        client = connect(address)
        function = client.function("f")
        for attempt in (function, client.functions, client.info, client.engines, lambda: client.put(1)):
            with pytest.raises(packcall.Unavailable, match=address):
                await got(attempt())


async def test_a_closed_client_says_so(app, client):
    app.function("f")(lambda: 1)
    await got(client.call("f"))
    await got(client.close())
    await got(client.close())
    for attempt in (client.function("f"), client.functions, lambda: finished(client.function("f").submit())):
        with pytest.raises(packcall.Cancelled, match="the client is closed"):
            await got(attempt())
