"""`current_call().named(name)`."""

import threading
import tracemalloc

import numpy as np
import pytest

import packcall
from packcall_server import Registry, current_call
from tests.named.values import save
from tests.support import MIB, wait_until


def check_saving(client, function):
    assert client.call(function, "run", 5 * MIB) == [1, "no such name", 5 * MIB]
    assert client.named("run").at("best").fetch()["w"].sum() == 5 * MIB


def test_a_function_publishes_tags_and_fetches(app, client):
    app.function(save)
    check_saving(client, "save")


def test_a_version_that_a_function_returns_means_those_bytes(app, client):
    app.function("train")(lambda value: current_call().named("run").publish(value))
    run, first, _ = client.named("run"), client.call("train", "first"), client.call("train", "second")
    assert run.at(first).fetch() == "first"
    assert (run.tag("best", first).number, run.rollback(first).digest) == (1, first["digest"])
    with pytest.raises(packcall.NotFound, match="another value"):
        run.at(first | {"number": 2}).fetch()
    with pytest.raises(packcall.BadArgument, match="no Version"):
        run.at({"number": 1})


@pytest.mark.slow
def test_so_does_one_in_a_worker(serve_process):
    with packcall.connect(serve_process("tests/named/served.py").address) as client:
        check_saving(client, "save_in_worker")
        job = client.function("save_when_cancelled").spawn("last")
        wait_until(lambda: "last" in client.names())
        assert job.cancel()
        wait_until(lambda: client.named("last").fetch() == "checkpoint")


def test_an_async_function_awaits_it_and_its_hook(app, client):
    @app.on_publish("run")
    async def check(value, version):
        return 1 / value

    @app.function
    async def train(value):
        return (await current_call().named("run").publish(value)).number

    assert client.call("train", 1) == 1
    with pytest.raises(ZeroDivisionError):
        client.call("train", 0)


def test_a_publish_that_fails_leaves_nothing(app, client, caplog):
    app.on_publish("run")(lambda value, version: 1 / 0)
    app.function("train")(lambda: current_call().named("run").publish(np.ones(MIB)))
    with pytest.raises(ZeroDivisionError):
        client.call("train")
    wait_until(lambda: client.status().stored_bytes == 0)
    assert "loop is closed" not in caplog.text


def test_a_value_is_not_copied_before_its_limit_refuses_it(app, serve):
    app.function("save")(lambda size: current_call().named("run").publish(np.broadcast_to(np.uint8(7), size)).size)
    with packcall.connect(serve(max_stored_bytes=32 * MIB).address) as client:
        assert client.call("save", 9 * MIB) == 9 * MIB and (client.named("run").fetch() == 7).all()
        tracemalloc.start()
        try:
            with pytest.raises(packcall.RemoteError, match="--max-stored-bytes"):
                client.call("save", 256 * MIB)
            assert tracemalloc.get_traced_memory()[1] < 32 * MIB
        finally:
            tracemalloc.stop()


def test_it_works_during_a_drain_from_any_thread(app, serve, tmp_path):
    inside, is_draining = threading.Event(), threading.Event()

    @app.function
    def train():
        inside.set(), is_draining.wait(20)
        (saver := threading.Thread(target=current_call().named("run").publish, args=[np.arange(3)])).start()
        saver.join()

    server = serve(store=tmp_path, grace=20)
    with packcall.connect(server.address) as client:
        training = client.function("train").submit()
        assert inside.wait(20)
        (stopper := threading.Thread(target=server.stop)).start()
        wait_until(lambda: client.status().state == "draining")
        is_draining.set(), training.result(), stopper.join()
    with packcall.connect(serve(store=tmp_path).address) as client:
        assert client.named("run").fetch().tolist() == [0, 1, 2]


def test_a_function_that_waits_for_a_hook_holds_no_place(app, serve):
    inside, may_go_on = threading.Event(), threading.Event()
    app.on_publish("run")(lambda value, version: (inside.set(), may_go_on.wait(60)))
    app.function("train")(lambda: current_call().named("run").publish(1).number)
    app.function("let_go")(may_go_on.set)
    with packcall.connect(serve(threads=1).address, timeout=30) as client:
        training = client.function("train").submit()
        assert inside.wait(30)
        client.call("let_go")
        assert training.result() == 1


def test_a_hook_that_hangs_keeps_no_other_name_behind(app, serve, tmp_path):
    seen, may_go_on = [], threading.Event()
    app.on_publish("slow")(lambda value, version: (seen.append(value), may_go_on.wait(120)))
    app.on_publish("quick")(lambda value, version: seen.append(value))
    serve(store=str(tmp_path))
    with packcall.connect(serve(Registry(), store=str(tmp_path)).address) as elsewhere:
        for name in ("slow", "quick"):
            elsewhere.named(name).publish(name)
            wait_until(lambda name=name: name in seen)
    may_go_on.set()
