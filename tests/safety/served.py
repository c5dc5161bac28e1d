"""What the tests' server processes serve."""

import collections
import ctypes
import os
import time
from pathlib import Path

from packcall_server import Registry, current_call

app = Registry()
_runs = collections.Counter()


@app.function
def echo(value=None):
    return value


@app.function
def pid(*anything, seconds=0):
    time.sleep(seconds)
    return os.getpid()


@app.function
def hold_the_global_lock(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return "finished"


@app.function
def record(name, payload=None):
    _runs[name] += 1
    return _runs[name]


@app.function
def runs(name):
    return _runs[name]


@app.function
def hold(gate):
    """Create GATE.entered, and return once GATE exists."""
    _runs[gate] += 1
    Path(f"{gate}.entered").touch()
    while not Path(gate).exists() and not current_call().cancelled:
        time.sleep(0.01)
    return "finished"


@app.function
def count(stop):
    yield from range(stop)
