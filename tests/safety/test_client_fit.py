"""A client among what Python programs do: submit and cancel, start early, pickle, fork and press Ctrl-C."""

import concurrent.futures
import contextlib
import copy
import os
import pickle
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import packcall
from packcall._protocol.sink import Sink
from tests.safety.peers import run_python
from tests.support import MIB, ROOT, on_link, wait_until

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def log_class(app):
    @app.object
    class Log:
        def __init__(self):
            self.entries = []

        def add(self, entry, padding=None):
            self.entries.append(entry)

        def read(self):
            return self.entries


def test_submit_reads_its_arguments_at_once_and_fails_by_its_future(client, ran):
    settings, futures = {"seed": 0, "small": np.zeros(1)}, []
    for seed in range(20):
        settings["seed"] = settings["small"][0] = seed
        futures.append(client.function("echo").submit(settings))
    assert [(f.result()["seed"], f.result()["small"][0]) for f in futures] == [(seed, seed) for seed in range(20)]
    assert isinstance(client.function("echo").submit(object()).exception(30), packcall.UnsupportedValue)


def test_a_call_that_is_cancelled_in_the_client_is_never_sent(app, serve, ran, gate):
    with packcall.connect(serve(threads=200).address, timeout=100) as client:
        holding = [client.function("hold").submit() for _ in range(128)]
        waiting = [client.function("note").submit(number) for number in range(50)]
        for future in [*waiting, *holding[:60]]:
            assert future.cancel()
            time.sleep(0)
        gate.set()
        assert not concurrent.futures.wait([*holding, *waiting], 60).not_done
        assert client.call("echo", 1) == 1 and not ran


def test_a_cancelled_call_has_stopped_reading_its_arguments(server, ran, relay_to, link):
    relay, array = relay_to(server), np.ones(64 * MIB, np.uint8)
    with on_link(packcall.connect(relay.address, shared_memory=False), link) as client:
        relay.up.hold_after(MIB)
        future = client.function("note").submit(array)
        wait_until(relay.up.is_held)
        assert future.cancel()
        array[:] = 2
        relay.thaw()
        wait_until(lambda: not client.status().inflight_bytes)
    assert not ran and relay.carried[link] >= MIB


def test_calls_to_one_object_run_in_the_order_in_which_they_were_submitted(client, log_class):
    with client.call("Log") as log:
        paddings = [np.zeros(4 * MIB, np.uint8), None, None] * 15
        futures = [log.add.submit(number, padding) for number, padding in enumerate(paddings)]
        was_cancelled = futures[40].cancel()
        # A plain call comes after them too.
        entries = log.read()
        assert entries == sorted(entries) and set(entries) | {40} == set(range(45)) and (was_cancelled or 40 in entries)


def test_an_error_in_the_clients_own_reader_fails_the_call(client, ran, monkeypatch):
    ref, plan = client.put(np.zeros(MIB)), Sink.plan
    monkeypatch.setattr(Sink, "plan", lambda sink, *into: 1 / 0 if into else plan(sink))
    with pytest.raises(packcall.OutcomeUnknown, match="ZeroDivisionError"):
        ref.fetch(timeout=30)
    monkeypatch.undo()
    assert wait_until(lambda: client.function("echo").submit(1).exception(30) is None)


def test_a_client_may_wait_for_a_server_that_is_not_there_or_not_ready(app, serve, ran, background):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    is_ready = threading.Event()
    app.init("slow")(lambda: is_ready.wait(60))
    with packcall.connect(address, wait=100) as patient, packcall.connect(address, wait=0.1) as hasty:
        answer, listing = background(patient.call, "echo", 1), background(patient.functions)
        with pytest.raises(packcall.Unavailable, match="cannot reach"):
            hasty.call("echo")
        with pytest.raises(packcall.DeadlineExceeded):
            patient.function("echo").options(timeout=0.1)()
        starting = background(serve, listen=address)
        assert listing.result(60) and not answer.done()
        is_ready.set()
        assert answer.result(60) == 1 and starting.result(60)
    with pytest.raises(ValueError, match="wait= takes the seconds"):
        packcall.connect(address, wait=True)


def test_a_timeout_that_went_on_waiting_for_a_server_says_why(monkeypatch):
    async def refuse(call):
        call.deadline = time.monotonic()
        raise packcall.Unavailable("the server is starting")

    monkeypatch.setattr("packcall._calls.call.Call._send", refuse)
    client = packcall.connect("127.0.0.1:0", wait=100, timeout=100)
    with client, pytest.raises(packcall.DeadlineExceeded, match="spent waiting: the server is starting"):
        client.call("echo")


def test_a_pickled_client_is_its_settings(serve, ran):
    with packcall.connect(serve().address, timeout=30) as client:
        ref, echo = client.put(1), client.function("echo").options(timeout=20)
        assert echo.__doc__ is None
        with pickle.loads(pickle.dumps(client)) as other:
            assert other.call("echo", 2) == pickle.loads(pickle.dumps(echo))(2) == copy.deepcopy(echo)(2) == 2
        assert ref.fetch() == 1
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(ref)


CHILDREN = """
    import gc, multiprocessing, sys, packcall
    from tests.support import on_link, wait_until

    def work(client, ref, log, address, answers):
        with packcall.connect(address) as own:
            seen = [client.call("echo", ref), ref.fetch(), own.call("echo", 2)]
        seen.append(client.function("echo").submit(3).result())
        log.add(list(client.function("echo").map([4, 5])))
        mine = client.put(6)
        seen += [client.call("echo", [ref, mine]), client.status().leases]
        ref.release(), log.close()
        del ref, log
        gc.collect()
        client.close()
        answers.put(seen)

    if __name__ == "__main__":
        address, link, method = sys.argv[1:]
        client, context = on_link(packcall.connect(address, timeout=30), link), multiprocessing.get_context(method)
        ref, log, items, answers = client.put(1), client.call("Log"), client.call("count"), context.SimpleQueue()
        assert next(items) == client.function("echo").submit(0).result() == 0
        child = context.Process(target=work, args=(client, ref, log, address, answers), daemon=True)
        child.start()
        child.join(50)
        status = client.status()
        seen = child.exitcode or answers.get()
        print(child.exitcode, seen, ref.fetch(), log.read(), sum(items), status.refs, status.leases)
"""


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_child_calls_uses_its_parents_refs_and_leaves_them_alone(app, server, ran, log_class, link, method, tmp_path):

    app.function("count")(lambda: iter(range(1000)))
    (tmp_path / "parent.py").write_text(textwrap.dedent(CHILDREN))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    environment.pop("GRPC_ENABLE_FORK_SUPPORT", None)
    command = [sys.executable, tmp_path / "parent.py", server.address, link, method]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert done.stdout == "0 [1, 1, 2, 3, [1, 6], 2] 1 [[4, 5]] 499500 2 1\n", done.stderr


@needs_fork
def test_where_grpc_cannot_follow_a_fork_the_lane_does_or_the_child_fails_at_once(app, server, ran, link):
    app.function("count")(lambda: iter(range(1000)))
    source = """
        import os, signal, sys, packcall
        from tests.support import on_link
        client = on_link(packcall.connect(sys.argv[1]), sys.argv[2])
        items = client.call("count")
        next(items)
        if os.fork() == 0:
            signal.alarm(30)
            for attempt in (lambda: client.call("echo", "called"), lambda: sum(items)):
                try:
                    print(attempt(), flush=True)
                except packcall.PackcallError as error:
                    print(error, flush=True)
            os._exit(0)
        print(os.wait()[1], sum(items))
    """
    done = run_python(source, server.address, link, cwd=ROOT, env={**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "0"})
    call, iteration, parent = done.stdout.splitlines()
    assert ("called" if link == "direct" else "'spawn' method") in call
    assert "begun before the fork" in iteration and parent == "0 499500"


@needs_fork
@pytest.mark.slow
def test_forked_dataloader_workers_call_in_every_epoch(server, ran, link):
    pytest.importorskip("torch")
    source = """
        import sys, torch, packcall
        client = packcall.connect(sys.argv[1], timeout=30)
        offset = client.put(100)

        class Items(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return sum(client.call("echo", [index, offset]))

        loader = torch.utils.data.DataLoader(Items(), None, num_workers=2, multiprocessing_context="fork", timeout=40)
        print({tuple(loader) for _ in range(10)} == {tuple(range(100, 108))}, offset.fetch())
    """
    done = run_python(source, server.address)
    assert done.stdout == "True 100\n", done.stderr


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers that send signals")
@pytest.mark.parametrize(
    ("presses", "memory"),
    [(150, "apart"), *(pytest.param(3000, each, marks=pytest.mark.slow) for each in ("apart", "shared"))],
)
def test_ctrl_c_at_any_moment_leaves_the_client_usable(app, server, ran, link, presses, memory):
    app.function("count")(lambda stop: iter(range(stop)))
    app.function("apply")(lambda callback: callback())
    command = [sys.executable, "-m", "tests.safety.interrupts", server.address, link, str(presses), memory]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert done.stdout == "usable\n", done.stderr[-5000:]


def test_a_map_on_an_object_runs_after_the_calls_submitted_to_it(log_class, client):
    log = client.call("Log")
    for entry in range(50):
        log.add.submit(entry)
    list(log.add.map([50]))
    assert log.read() == list(range(51))


def test_a_map_that_is_closed_while_it_waits_for_its_source_sends_nothing(client, ran):
    is_asked, may_go_on = threading.Event(), threading.Event()

    def source():
        is_asked.set()
        may_go_on.wait(30)
        yield 1

    results = client.function("note").map(source())
    with concurrent.futures.ThreadPoolExecutor(1) as reader:
        reading = reader.submit(next, results)
        assert is_asked.wait(30)
        results.close()
        may_go_on.set()
        assert isinstance(reading.exception(30), packcall.Cancelled)
    assert client.call("echo", 1) == 1 and not ran


def test_an_observer_that_raises_costs_a_map_no_result(client, ran):
    def fail(stats):
        raise ValueError("observer")

    results, seen = client.function("echo").options(on_stats=fail).map(range(200)), []
    for _ in range(400):
        with contextlib.suppress(ValueError, StopIteration):
            seen.append(next(results))
    assert seen == list(range(200))


def test_a_map_runs_no_call_twice_when_the_client_refuses_a_result(app, client, monkeypatch):
    runs = []

    @app.function
    def item(index):
        runs.append(index)
        return ["y" * 200] * 40 if 500 <= index < 600 else index

    monkeypatch.setattr(packcall._resources, "memory_bytes", lambda: 200 << 10)
    results, failed = client.function("item").map(range(1000)), 0
    for index in range(1000):
        try:
            assert next(results) in (index, ["y" * 200] * 40)
        except packcall.PackcallError:
            failed += 1
    assert failed and len(runs) == len(set(runs))


def test_callbacks_side_by_side_may_return_the_same_array(app, client):
    @app.function
    def fan_out(callback):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return [np.unique(array).tolist() for array in pool.map(callback, range(4))]

    reused = np.zeros(8 * MIB, np.uint8)

    def fill(value):
        reused[:] = value
        return reused

    assert client.call("fan_out", fill) == [[0], [1], [2], [3]]


def test_an_interrupt_while_a_failed_call_is_closed_leaks_no_link(client, ran, monkeypatch):
    def interrupt(call):
        raise KeyboardInterrupt

    monkeypatch.setattr(packcall._calls.call.Call, "_stats", interrupt)
    with pytest.raises(KeyboardInterrupt):
        client.call("no such function")
    assert not client._core.session.cluster.up[0].calls


@needs_fork
@pytest.mark.one_link
def test_a_forked_child_waits_for_none_of_its_parents_submitted_calls(log_class, server, gate):
    source = """
        import os, sys, packcall
        from tests.support import on_link
        client = on_link(packcall.connect(sys.argv[1], timeout=30), "direct")
        log, held = client.call("Log"), client.function("hold").submit()
        for entry in range(300):
            log.add.submit(entry)
        if os.fork() == 0:
            print(type(log.read()).__name__, held.exception(30), flush=True)
            os._exit(0)
        os.wait()
        print(held.done())
    """
    child, parent = run_python(source, server.address, cwd=ROOT).stdout.splitlines()
    assert child.startswith("list this call was begun before the fork") and parent == "False"
