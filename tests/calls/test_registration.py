import asyncio
import functools

import pytest

import packcall
from packcall_server import Registry, Server
from tests.calls.either import got


def test_decorators_return_the_original(app):
    def function(): ...

    class Model: ...

    assert app.function(function) is function
    assert app.function("other", concurrency=2)(function) is function
    assert app.object(Model) is Model
    assert app.object("models.Other")(Model) is Model


async def test_any_callable_can_be_served_under_any_name(app, client):
    class Scale:
        def __call__(self, x):
            return 2 * x

        def half(self, x):
            return x / 2

    async def negate(x):
        return -x

    @functools.wraps(negate)
    def decorated(x):
        return negate(x)

    served = {
        "vision.scale": (Scale(), 8),
        "größe 2": (Scale().half, 2),
        "partial": (functools.partial(pow, 2), 16),
        "builtin": (hex, "0x4"),
        "lambda": (lambda x: x + 1, 5),
        "async": (negate, -4),
        "decorated": (decorated, -4),
    }
    for name, (function, expected) in served.items():
        app.function(name)(function)
        assert await got(client.call(name, 4)) == expected
    assert [info.name for info in await got(client.functions())] == sorted(served)


async def test_registration_is_live(app, client):
    late = client.function("late")
    with pytest.raises(packcall.FunctionNotFound):
        await got(late())
    app.function("late")(lambda: 1)
    assert await got(late()) == 1
    app.function("late", override=True)(lambda: 2)
    assert await got(late()) == 2


async def test_an_unknown_name_gets_the_near_names(app, client):
    for name in ("vision.classify", "embed", "unrelated"):
        app.function(name)(lambda: None)
    for asked, message in {
        "embedd": 'no function named "embedd"; did you mean "embed"?',
        "classify": 'no function named "classify"; did you mean "vision.classify"?',
        "zzz": 'no function named "zzz"',
        "": 'no function named ""',
    }.items():
        with pytest.raises(packcall.FunctionNotFound) as caught:
            await got(client.call(asked))
        assert str(caught.value) == message


async def test_a_duplicate_fails_and_the_first_stays(app, client):
    def multiplier(factor):
        def multiply(x):
            return factor * x

        return multiply

    app.function(multiplier(2))
    for duplicate in (multiplier(3), lambda x: x, abs):
        with pytest.raises(ValueError, match="'multiply' is already registered; pass override=True"):
            app.function("multiply")(duplicate)
    assert await got(client.call("multiply", 5)) == 10


async def test_a_notebook_cell_may_run_again(app, client):
    notebook = {"app": app, "__name__": "__main__"}
    cell = "@app.function\ndef f(): return {0}\n@app.object\nclass C:\n    def get(self): return {0}"
    exec(cell.format(1), notebook)
    earlier = await got(client.call("C"))
    exec(cell.format(2), notebook)
    later = await got(client.call("C"))
    assert [await got(function()) for function in (client.function("f"), earlier.get, later.get)] == [2, 1, 2]


def test_registries_merge_unless_their_names_clash(serve):
    first, second, third = Registry(), Registry(), Registry()
    first.function("f")(lambda: "first")
    second.function("f")(lambda: "second")
    third.function("f", override=True)(lambda: "third")
    third.function("g")(lambda: "g")
    with pytest.raises(ValueError, match="already registered"):
        Server(first, second)
    with packcall.connect(serve(first, third).address) as client:
        assert (client.call("f"), client.call("g")) == ("third", "g")
    with pytest.raises(ValueError, match="already registered"):
        first.function("g")(lambda: None)


def test_names_still_clash_once_another_server_of_the_same_registries_has_stopped(serve):
    first, second = Registry(), Registry()
    second.function("f")(lambda: "second")
    serve(first, second)
    serve(first, second).stop()
    with pytest.raises(ValueError, match="already registered"):
        first.function("f")(lambda: "first")


def generator():
    yield


class Asynchronous:
    async def method(self): ...


@pytest.mark.parametrize(
    ("register", "error", "message"),
    [
        (lambda app: app.function(lambda: 1), ValueError, "no name of its own"),
        (lambda app: app.function("")(abs), ValueError, "cannot name a function"),
        (lambda app: app.function("a\nb")(abs), ValueError, "cannot name a function"),
        (lambda app: app.function("packcall.put")(abs), ValueError, "reserved"),
        (lambda app: app.function("f")(3), TypeError, "expected a function"),
        (lambda app: app.object(abs), TypeError, "expected a class"),
        (lambda app: app.function(concurrency=0), ValueError, "concurrency= takes a whole number"),
        (lambda app: app.function(batch=True), ValueError, "batch= takes a whole number"),
        (lambda app: app.function(batch=8)(generator), ValueError, "drop batch="),
        (lambda app: app.object(concurrency=1)(Asynchronous), ValueError, "async methods run on the event loop"),
    ],
)
def test_what_cannot_work_is_refused_at_registration(app, register, error, message):
    with pytest.raises(error, match=message):
        register(app)


async def test_an_embedded_server_works_inside_a_running_loop(app, connect):
    @app.function
    async def loop_id():
        await asyncio.sleep(0)
        return id(asyncio.get_running_loop())

    with Server(app, listen="127.0.0.1:0") as server:
        client = connect(server.address)
        assert await got(client.call("loop_id")) != id(asyncio.get_running_loop())
        assert not server.wait(0)
    assert server.wait(0)
    with pytest.raises(packcall.Unavailable):
        await got(client.call("loop_id"))


def test_a_server_starts_once_and_stops_any_number_of_times(app):
    server = Server(app, listen="127.0.0.1:0")
    with pytest.raises(RuntimeError, match="no address until it has started"):
        _ = server.address
    assert not server.start().address.endswith(":0")
    server.stop()
    server.stop()
    with pytest.raises(RuntimeError, match="starts only once"):
        server.start()


def test_a_socket_in_a_missing_folder_says_so(serve, tmp_path):
    with pytest.raises(FileNotFoundError, match="cannot listen on unix:.*No such file"):
        serve(listen=f"unix:{tmp_path}/missing/s")
