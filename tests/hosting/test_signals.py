"""Signals that come at awkward times."""

import os
import signal
import subprocess

import pytest

import packcall
from tests.cli.harness import PACKCALL, PATIENCE, serving
from tests.support import wait_until

APP = """
import pathlib, signal, time
from packcall_server import Registry, Server
app = Registry()
signal.signal(signal.SIGHUP, lambda *_: print("the app's handler ran"))
Server.reload_credentials = lambda server: print("the action ran") or 1 / 0

@app.function
def work():
    pathlib.Path("began").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    print("into the void")
    return "finished"
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "stubborn",
    [
        "while True:\n  try: time.sleep(1000)\n  except BaseException: pass",
        "signal.signal(signal.SIGTERM, lambda *_: None); print('importing'); time.sleep(1000)",
        "hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)",
    ],
    ids=["catches everything", "takes the signal", "in native code"],
)
def test_sigterm_ends_any_import(tmp_path, stubborn):
    announce = "" if "importing" in stubborn else "print('importing')"
    (tmp_path / "app.py").write_text(f"import hashlib, signal, time\n{announce}\n{stubborn}")
    with serving(tmp_path, "app.py") as server:
        server.wait_for("importing")
        server.process.terminate()
        assert server.exit_code() == 0


def test_sigterm_is_handled_before_packcall_imports_anything_slow(tmp_path):
    (tmp_path / "numpy.py").write_text("import time\nprint('importing', flush=True)\ntime.sleep(1000)")
    with serving(tmp_path, "app.py") as server:
        server.wait_for("importing")
        server.process.terminate()
        assert server.exit_code() == 0


def test_sighup_runs_the_actions_and_the_apps_handler_during_a_call(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with serving(tmp_path, "app.py") as server, packcall.connect(server.address) as client:
        running = client.function("work").submit()
        wait_until((tmp_path / "began").exists, PATIENCE)
        server.process.send_signal(signal.SIGHUP)
        for text in ("the app's handler ran", "on SIGHUP: division by zero", "the action ran"):
            server.wait_for(text)
        (tmp_path / "go").touch()
        assert running.result(PATIENCE) == client.call("work") == "finished"


@pytest.mark.slow
def test_when_its_terminal_closes_it_drains(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    address, (terminal, its_end) = f"unix:{tmp_path}/s", os.openpty()
    server = subprocess.Popen(
        [*PACKCALL, "serve", "app.py", "--listen", address],
        cwd=tmp_path,
        stdout=its_end,
        stderr=its_end,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(its_end)
    try:
        with open(terminal) as screen, packcall.connect(address) as client:
            next(line for line in screen if "listening on" in line)
            running = client.function("work").submit()
            wait_until((tmp_path / "began").exists, PATIENCE)
            screen.close()
            server.send_signal(signal.SIGHUP)
            wait_until(lambda: os.readlink(f"/proc/{server.pid}/fd/1") == os.devnull)
            (tmp_path / "go").touch()
            assert running.result(PATIENCE) == "finished"
        assert server.wait(PATIENCE) == 0
    finally:
        server.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    "hangs", ["@app.init\ndef hook(): yield; hang()", "threading.Thread(target=hang).start()"], ids=["hook", "thread"]
)
def test_a_shutdown_that_hangs_says_where(tmp_path, hangs):
    (tmp_path / "app.py").write_text(f"""{APP}
import threading
from packcall_server._cli import signals
signals._SECONDS_PAST_GRACE = 5
def hang():
    time.sleep(1000)
{hangs}""")
    with serving(tmp_path, "app.py", "--grace", "0") as server:
        assert server.address
        server.process.terminate()
        server.wait_for("in hang")
        server.process.kill()
