import asyncio
import contextlib

import pytest

import packcall
from packcall_server import Server
from packcall_server._registry.hooks import HookError
from tests.support import wait_until


async def loop_id():
    return id(asyncio.get_running_loop())


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("wrap", [lambda hook: hook, contextlib.asynccontextmanager, lambda hook: lambda: hook()])
def test_a_hook_is_one_task_on_the_functions_loop(app, serve, wrap, early):
    seen = []

    async def resource():
        seen.append((await loop_id(), asyncio.current_task()))
        yield
        await asyncio.sleep(0)
        seen.append((await loop_id(), asyncio.current_task()))

    app.init("resource", early=early)(wrap(resource))
    app.function(loop_id)
    servers = [serve(), serve()]
    for server in servers:
        with packcall.connect(server.address) as client:
            assert [client.call("loop_id")] == [loop for loop, _ in seen]
        server.stop()
    assert seen == [seen[0]] * 2
    wait_until(seen[0][1].get_loop().is_closed)


async def refuses():
    return False


async def raises(argv):
    raise KeyError(argv)


async def is_cancelled():
    raise asyncio.CancelledError


async def exits():
    raise SystemExit(3)


@pytest.mark.parametrize(
    ("hook", "message"),
    [(refuses, "returned False"), (raises, "KeyError: .'x'."), (is_cancelled, "cancelled"), (exits, "SystemExit: 3")],
)
def test_a_failure_stops_the_start(app, hook, message):
    app.init(hook)
    with pytest.raises(HookError, match=message):
        Server(app, listen="127.0.0.1:0", argv=["x"]).start()


def test_running_one_again_cannot_deadlock_the_loop(app, client):
    runs = []

    @app.init
    async def connect():
        runs.append(await loop_id())

    @app.function
    async def again(directly):
        app.run_init("connect") if directly else await asyncio.to_thread(app.run_init, "connect")

    client.call("again", False)
    with pytest.raises(RuntimeError, match="asyncio.to_thread"):
        client.call("again", True)
    assert runs == [runs[0]] * 2


def test_without_a_server_there_is_no_loop(app):
    app.init(refuses)
    with pytest.raises(HookError, match="no server has been started"):
        app.run_init("refuses")


def test_what_a_plain_hook_opened_on_a_loop_of_its_own_fails_with_advice(app, serve):
    loops = []

    @app.init
    def connect():
        async def remember():
            loops.append(asyncio.get_running_loop())

        asyncio.run(remember())

    @app.function
    async def use():
        await loops[0].create_future()

    with packcall.connect(serve().address) as client, pytest.raises(RuntimeError, match="`async def` init hook"):
        client.call("use")
