"""What the tests serve from a process of its own, to watch its memory, its threads and its log."""

import gc
import os
import threading
import time

import numpy as np

from packcall_server import Registry, current_call

app = Registry()


@app.function
def echo(value):
    return value


@app.function
def fail(value):
    raise ValueError("as asked")


@app.function
def linger(value, started):
    started()
    while not current_call().cancelled:
        time.sleep(0.001)
    return value


@app.function
def zeros(size):
    return np.zeros(size, np.uint8)


@app.function
def stop_collecting():
    gc.disable()


@app.function
def crash():
    os._exit(1)


@app.object
class Box:
    def __init__(self, value=None):
        self._value = value

    def get(self):
        return self._value


app.function("threads")(threading.active_count)
