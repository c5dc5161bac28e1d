"""What survives when a server or a worker is stopped or hangs."""

import contextlib
import gzip
import os
import signal
import sys

import psutil
import pytest

import packcall
from packcall_server._loaders import targets
from packcall_server._workers import process
from tests.support import wait_until

APP = """
import gzip, os, pathlib, time
from packcall_server import Registry

app = Registry()
folder, files = pathlib.Path(__file__).parent, {}
if (folder / "hang").exists():
    (folder / "hang").unlink()
    time.sleep(1000)

def write(name):
    files[name] = open(folder / name, "w"), gzip.open(folder / f"{name}.gz", "wt")
    for file in files[name]:
        file.write("written")

def wait(name):
    (folder / f"{name} began").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)

def run(function, *args):
    return {"write": write, "wait": wait, "crash": os._exit, "pid": os.getpid}[function](*args)

app.function("server")(run)
app.function("worker", process=True, concurrency=1)(run)

@app.on_publish("policy")
def load(hangs_unless, version):
    while hangs_unless not in (None, os.getpid()):
        time.sleep(1)
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "endings.py").write_text(APP)
    return tmp_path / "endings.py"


@pytest.mark.parametrize("stuck", [(), pytest.param(("server", "worker"), marks=pytest.mark.slow)])
def test_what_finished_calls_wrote_survives_the_exit(serve_process, path, tmp_path, stuck):
    server = serve_process(path, "--grace", "0.1")
    with packcall.connect(server.address, timeout=60) as client:
        for place in ("server", "worker"):
            client.call(place, "write", place)
        for place in stuck:
            client.function(place).submit("wait", place)
            wait_until((tmp_path / f"{place} began").exists)
        assert server.stop() == 0
    for place in ("server", "worker"):
        assert (tmp_path / place).read_bytes() == gzip.decompress((tmp_path / f"{place}.gz").read_bytes()) == b"written"


def test_sigterm_to_every_process_drains(serve_process, path, tmp_path):
    server = serve_process(path, "--health-listen", "127.0.0.1:0")
    with packcall.connect(server.address, timeout=60) as client:
        running = client.function("worker").submit("wait", "worker")
        wait_until((tmp_path / "worker began").exists)
        for each in psutil.Process(server.pid).children(recursive=True):
            each.terminate()
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "stopping on" in server.log)
        (tmp_path / "go").touch()
        assert running.result() is None
    assert server.process.wait(60) == 0
    assert "WARNING" not in server.log and "ERROR" not in server.log


@pytest.fixture
def client(serve, path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    sys.modules.pop(path.stem, None)
    with packcall.connect(serve(targets.load(str(path), isolate=False)).address, timeout=100) as client:
        yield client


@pytest.mark.slow
def test_a_worker_that_hangs_at_its_start_is_replaced(client, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(process, "_SPARE_SECONDS", 3.0)
    (tmp_path / "hang").touch()
    with pytest.raises(packcall.WorkerCrashed):
        client.call("worker", "crash", 1)
    wait_until(lambda: " s in its start" in caplog.text, 100)
    (tmp_path / "hang").unlink(missing_ok=True)  # One that started slowly was killed before it got that far.
    monkeypatch.setattr(process, "_SPARE_SECONDS", 60.0)
    assert client.call("worker", "pid") != os.getpid()


@pytest.mark.slow
def test_a_worker_whose_hook_hangs_is_replaced(client, monkeypatch):
    client.named("policy").publish(os.getpid())
    with monkeypatch.context() as briefly, pytest.raises(packcall.WorkerCrashed, match=" s in a hook"):
        briefly.setattr(process, "_SPARE_SECONDS", 3.0)
        client.call("worker", "pid")
    client.named("policy").publish(None)
    with contextlib.suppress(packcall.Unavailable):  # The replacement's start was held to the short limit too.
        client.call("worker", "pid")
    assert client.call("worker", "pid") != os.getpid()
