import concurrent.futures
import inspect
import signal
import sys

import numpy as np
import psutil
import pytest

import packcall
from tests.support import ServerProcess, wait_until

APP = "tests/workers/app.py"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    server = ServerProcess([APP, "--", "--size", "3"], tmp_path_factory.mktemp("workers") / "log")
    yield server.wait_until_ready()
    assert server.stop() == 0


@pytest.fixture
def client(shared_server):
    with packcall.connect(shared_server.address, timeout=60) as client:
        yield client


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_calls_run_side_by_side_in_other_processes(client, tmp_path):
    futures = [client.function("act").submit("meet", str(tmp_path)) for _ in range(2)]
    assert len({client.call("front_pid"), *(future.result() for future in futures)}) == 3


def test_a_worker_checks_the_signature_and_has_run_the_hooks(client):
    array = np.arange(1_000_000.0)
    value, mode, words = client.call("act", "echo", array, mode="fast")
    assert np.array_equal(value, array)
    assert (mode, words) == ("FAST", ["--size", "3"])
    with pytest.raises(packcall.BadArgument, match=r"expected str, got int at args\[0\]"):
        client.call("act", 1)
    assert list(inspect.signature(client.function("act")).parameters) == ["what", "value", "mode"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker listens on loopback")
def test_a_worker_has_no_port_and_no_grpc(client):
    worker = psutil.Process(client.call("act", "pid"))
    assert worker.net_connections("inet") == []
    assert [mapping.path for mapping in worker.memory_maps() if "cygrpc" in mapping.path] == []


def test_a_segfault_costs_only_its_own_call(client, tmp_path):
    bystander = client.function("act").submit("meet", str(tmp_path))
    wait_until(lambda: list(tmp_path.iterdir()))
    with pytest.raises(packcall.WorkerCrashed, match="SIGSEGV"):
        client.call("act", "crash")
    assert client.call("act", "meet", str(tmp_path)) != bystander.result()


def test_a_call_past_its_deadline_is_killed(client, tmp_path):
    marker = tmp_path / "pid"
    client.call("act", "pid")

    def pid_of_overdue_call():
        """On a loaded machine, it may expire before it starts."""
        with pytest.raises(packcall.DeadlineExceeded):
            client.function("act").options(timeout=0.5)("hold the GIL", str(marker))
        return marker.exists() and marker.read_text()

    pid = int(wait_until(pid_of_overdue_call, 60))
    wait_until(lambda: is_gone(pid))
    assert client.call("act", "pid") != pid


def test_a_function_that_heeds_cancellation_keeps_its_worker(client):
    before = client.call("act", "pid")
    future = client.function("act").submit("wait for cancellation")
    wait_until(lambda: client.status().running_calls)
    future.cancel()
    wait_until(lambda: not client.status().running_calls)
    assert not is_gone(before)


def test_writes_reach_the_stored_tensor(client):
    out = client.put(np.full(4, np.nan))
    act = client.function("act")
    concurrent.futures.wait([act.submit("write", {"out": out, "at": at}) for at in (0, 1)])
    with pytest.raises(KeyError, match="after writing"):
        act("write", {"out": out, "at": 2, "then": "raise"})
    with pytest.raises(packcall.WorkerCrashed):
        act("write", {"out": out, "at": 3, "then": "crash"})
    np.testing.assert_array_equal(out.fetch(), [7, 7, 7, np.nan])


def test_writes_reach_a_tensor_in_an_extension_type_or_in_a_callbacks_result(client):
    def pose(position):
        return packcall.Extension("tests.workers.Pose", position)

    stored, position = client.put({"pose": pose(np.zeros(1000))}), client.put(np.zeros(2))
    assert client.status().stored_bytes > 8000
    client.call("act", "move", stored)
    client.call("act", "move", {"pose": pose(position)})
    assert stored.fetch()["pose"].value.min() == position.fetch().min() == 1
    client.call("act", "fill the answer", lambda: position)
    assert position.fetch().tolist() == [7, 7]


def test_what_lives_in_a_worker_is_refused_by_the_servers_own_functions(client):
    for ref in (client.call("act", "closure", 1), client.call("Counter")):
        with ref, pytest.raises(packcall.BadArgument, match=r"lives in a worker process at args\[0\]"):
            client.call("front_pid", ref)


def test_callbacks_closures_timers_and_maps_pass_through(client):
    act = client.function("act")
    assert act("call back", lambda x: x * 2) == 99_999 * 100_000
    total, pid = act("closure", 2)(3)
    assert total == 5
    assert pid != client.call("front_pid")
    assert len(act.timer(repeat=3)("pid").results) == 3
    assert [value for value, _, _ in act.map(["echo"] * 20, range(20))] == list(range(20))


def test_a_batch_can_run_in_a_worker(client):
    futures = [client.function("double").submit(np.full(2, number)) for number in range(10)]
    assert [future.result().tolist() for future in futures] == [[2 * number] * 2 for number in range(10)]


def test_generators_end_early_and_crash_at_their_place(client, tmp_path):
    marker = tmp_path / "finally"
    assert list(client.call("count", 3)) == [0, 1, 2]
    with client.call("count", 10**9, str(marker)) as items:
        assert next(items) == 0
    pid = int(wait_until(lambda: marker.exists() and marker.read_text()))
    assert list(client.call("count", 1)) == [0]
    assert not is_gone(pid)
    items = client.call("count", 5, crash_at=2, gate=str(tmp_path / "go"))
    assert [next(items), next(items)] == [0, 1]
    (tmp_path / "go").touch()
    with pytest.raises(packcall.WorkerCrashed):
        next(items)


def test_objects_spread_over_workers_and_go_stale_with_theirs(client, tmp_path):
    marker = tmp_path / "closed"
    doomed, survivor = client.call("Counter"), client.call("Counter", str(marker))
    assert doomed.pid() != survivor.pid()
    assert (survivor.add(2), survivor.add(3), survivor.add_other(survivor)) == (2, 5, 10)
    with pytest.raises(packcall.BadArgument, match="another worker process"):
        survivor.add_other(doomed)
    with pytest.raises(packcall.RemoteError, match="would deadlock"):
        survivor.visit(lambda: survivor.add(1))
    with pytest.raises(packcall.WorkerCrashed):
        doomed.crash()
    with pytest.raises(packcall.StaleRef, match="SIGSEGV"):
        doomed.add(1)
    assert survivor.add(1) == 6
    survivor.close()
    assert wait_until(lambda: marker.exists() and marker.read_text()) == "closed"


def test_workers_end_with_a_killed_server_even_while_stuck(serve_process, tmp_path):
    server, marker = serve_process(APP), tmp_path / "pid"
    workers = [child.pid for child in psutil.Process(server.pid).children()]
    assert len(workers) == 6
    with packcall.connect(server.address) as client:
        client.function("act").submit("hold the GIL", str(marker))
        wait_until(marker.exists)
        server.stop(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, workers)))


def test_what_a_worker_cannot_import_is_refused_at_registration(app):
    with pytest.raises(ValueError, match="top level of a module"):

        @app.function(process=True)
        def local(): ...
