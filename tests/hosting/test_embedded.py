"""A Server in someone else's program."""

import gc
import subprocess
import sys
import weakref

import pytest

import packcall
from packcall_server import Server
from tests.support import wait_until

SCRIPT = """
import sys, threading, packcall
from packcall_server import Registry, Server
app, began = Registry(), threading.Event()

@app.init
def resource():
    yield
    print("closed")

@app.function
def spin():
    import numpy, onnxruntime, onnxruntime.datasets
    session = onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
    began.set()
    while True:
        session.run(None, {"x": numpy.zeros((3, 4, 5), "float32")})

server = Server(app, listen="127.0.0.1:0", grace=0).start()
call = packcall.connect(server.address).function("spin").submit()
began.wait()
if sys.argv[1] == "stopped":
    server.stop()
sys.exit(7)
"""


def test_a_started_server_lives_until_it_is_stopped_and_no_longer(app):
    app.function("one")(lambda: 1)
    server = weakref.ref(Server(app, listen="127.0.0.1:0").start())
    gc.collect()
    with packcall.connect(server().address) as client:
        assert client.call("one") == 1
    server().stop()
    wait_until(lambda: (gc.collect(), server())[1] is None)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stopped", "left running"])
def test_the_exit_status_is_the_programs_own_while_native_code_runs(how):
    pytest.importorskip("onnxruntime")
    outcome = subprocess.run([sys.executable, "-c", SCRIPT, how], capture_output=True, text=True, timeout=120)
    assert (outcome.returncode, outcome.stdout) == (7, "closed\n"), outcome.stderr
