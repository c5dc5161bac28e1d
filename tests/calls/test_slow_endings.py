"""What users' code does as it fails or is let go of troubles no other call."""

import gc
import logging
import threading

import numpy as np
import pytest

import packcall
from tests.calls.either import PATIENCE, got, until
from tests.support import MIB, wait_until

NETWORK_THREAD = "packcall-server"


def refuse(*arguments):
    raise SystemExit("not this either")


class Secretive(Exception):
    __getattr__ = __str__ = __repr__ = __bool__ = __eq__ = refuse
    __hash__ = None


class Sealed(KeyError):
    __getattribute__ = refuse


class OwnKind(packcall.RemoteError):
    def __init__(self):
        pass


class NeedsArguments(packcall.Unavailable):
    def __init__(self, *, why):
        pass


def caused_by_a_secret():
    error = ValueError("plain")
    error.__cause__ = Secretive()
    return error


async def test_an_exception_that_cannot_be_described_still_ends_its_call(app, client):
    makers = [Secretive, Sealed, OwnKind, lambda: NeedsArguments(why=1), caused_by_a_secret]

    def fail(number):
        raise makers[number]()

    async def fail_later(number):
        fail(number)

    def fail_in_a_stream(number):
        yield fail(number)

    class Unreadable(dict):
        def items(self):
            fail(self["number"])

    app.function("plain", concurrency=1)(fail)
    app.function("later")(fail_later)
    app.function("result")(lambda number: Unreadable(number=number))
    app.function("stream")(lambda number: list(fail_in_a_stream(number)))
    for name in ("plain", "later", "result", "stream"):
        for number in range(len(makers)):
            with pytest.raises(packcall.RemoteError) as raised:
                await got(client.function(name).options(timeout=PATIENCE)(number))
        assert (raised.value.kind, raised.value.message) == ("ValueError", "plain")
        assert "in fail" in raised.value.traceback


@pytest.mark.one_link
async def test_slow_closes_take_no_thread_from_calls(app, serve, connect, latch):
    @app.object
    class Slow:
        def close(self):
            latch.hold_regardless()

    app.function("ping")(lambda: "pong")
    client = connect(serve(threads=2).address, timeout=PATIENCE)
    for _ in range(20):
        await got((await got(client.call("Slow"))).close())
    await latch.reached(20)
    assert await got(client.call("ping")) == "pong"


@pytest.mark.one_link
@pytest.mark.parametrize("kind", ["object", "value", "closure", "array", "cycle", "result"])
def test_no_destructor_runs_on_the_networks_thread(app, server, latch, kind):
    class Slow:
        def __del__(self):
            latch.hold_regardless(threading.current_thread().name)

    class SlowArray(np.ndarray):
        __del__ = Slow.__del__

    @app.object
    class Holder:
        def __init__(self):
            self.slow = Slow()
            self.me = self if kind == "cycle" else None

    def closure():
        slow = Slow()
        return lambda: id(slow)

    makers = {"value": lambda: {"slow": Slow()}, "closure": closure, "object": Holder, "cycle": Holder}
    app.function("make")(makers.get(kind, lambda: SlowArray(MIB, np.uint8)))
    app.function("ping")(lambda: "pong")
    gc.disable()
    try:
        with packcall.connect(server.address, timeout=PATIENCE) as client:
            if kind == "result":
                client.function("make").submit()
            else:
                packcall.release(client.function("make").options(keep=kind in ("value", "array"))())
            assert wait_until(lambda: latch.arrived) != [NETWORK_THREAD]
            assert client.call("ping") == "pong"
            latch.open()
    finally:
        gc.enable()


@pytest.mark.one_link
def test_a_log_handler_that_hangs_holds_up_no_call(app, server, latch, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "packcall.calls")
    monkeypatch.setattr(caplog.handler, "filters", [lambda record: latch.hold_regardless() or True])
    app.function("fail")(lambda: 1 / 0)
    with packcall.connect(server.address, timeout=PATIENCE) as client:
        for _ in range(3):
            with pytest.raises(ZeroDivisionError):
                client.call("fail")
    latch.open()
    wait_until(lambda: caplog.text.count("fail ended in remote_error") == 3)


@pytest.mark.one_link
async def test_a_singleton_with_no_weak_references_closes_once_and_others_are_freed(app, serve, connect):
    closed, freed, client = [], [], connect(serve(lease_seconds=5).address)

    @app.object
    class Slotted:
        __slots__ = ("name",)

        def __init__(self, name):
            self.name = name

        def close(self):
            closed.append(self.name)

        def __del__(self):
            freed.append(self.name)

    singleton = Slotted("singleton")
    app.function("singleton")(lambda: singleton)
    for number in range(2):
        await got((await got(client.call("singleton"))).close())
        await got((await got(client.call("Slotted", number))).close())
        await until(lambda number=number: number in freed)
    assert sorted(map(str, closed)) == ["0", "1", "singleton"]
