"""What the tests of named values serve from other processes."""

import os
import time

import numpy as np

from packcall_server import Registry, current_call
from tests.named.values import save

app = Registry()
model = {"step": None}
SERVER_PID = int(os.environ.setdefault("NAMED_TEST_SERVER", str(os.getpid())))


@app.on_publish("policy")
def load(value, version):
    if value.get("refuse") == ("server" if os.getpid() == SERVER_PID else "worker"):
        raise ValueError("not this one")
    return lambda: model.update(value)


@app.function(process=True, concurrency=1)
def save_in_worker(name, size):
    return save(name, size)


@app.function
def step():
    return model["step"]


@app.function(process=True, concurrency=1)
def step_in_worker(crash=False):
    if crash:
        os._exit(1)
    return model["step"]


@app.function(process=True, concurrency=1)
def look_in_worker(nested):
    """What is behind the tensor's address: a file's mapping, or for a copy the heap."""
    tensor: np.ndarray = nested[0]["w"]
    with open("/proc/self/maps") as maps:
        rows = [row.split(maxsplit=5) for row in maps]
    (row,) = (
        row for row in rows if int(row[0].split("-")[0], 16) <= tensor.ctypes.data < int(row[0].split("-")[1], 16)
    )
    yield int(tensor[0]), tensor.flags.writeable, row[-1].strip()
    yield int(tensor[-1])


@app.function(process=True)
def save_when_cancelled(name):
    call = current_call()
    call.named(name).publish("begun")
    while not call.cancelled:
        time.sleep(0.005)
    call.named(name).publish("checkpoint")
