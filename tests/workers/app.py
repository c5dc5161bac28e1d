import ctypes
import enum
import os
import time
from pathlib import Path

import numpy as np

import packcall
from packcall_server import Registry, current_call

app = Registry()
state = {}


class Mode(enum.Enum):
    FAST = "fast"


class Pose:
    def __init__(self, position):
        self.position = position


packcall.register_type("tests.workers.Pose", Pose, lambda pose: pose.position, Pose)


@app.init
def configure(argv):
    state["words"] = list(argv)
    argv.clear()


def segfault():
    ctypes.string_at(0)


@app.function(process=True, concurrency=2)
def act(what: str, value=None, mode: Mode = Mode.FAST):
    if what == "crash":
        segfault()
    elif what == "hold the GIL":
        Path(value).write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)
    elif what == "wait for cancellation":
        while not current_call().cancelled:
            time.sleep(0.01)
    elif what == "meet":
        Path(value, str(os.getpid())).touch()
        while len(os.listdir(value)) < 2:
            time.sleep(0.01)
    elif what == "write":
        value["out"][value["at"]] = 7
        if value.get("then") == "raise":
            raise KeyError("after writing")
        if value.get("then") == "crash":
            segfault()
    elif what == "move":
        value["pose"].position += 1
    elif what == "fill the answer":
        value()[:] = 7
    elif what == "call back":
        return value(np.arange(100_000)).sum()
    elif what == "closure":
        return lambda x: (x + value, os.getpid())
    elif what == "echo":
        return value, mode.name, state["words"]
    return os.getpid()


@app.function(process=True, concurrency=1)
def count(limit, marker=None, crash_at=None, gate=None):
    try:
        for number in range(limit):
            if number == crash_at:
                while not os.path.exists(gate):
                    time.sleep(0.01)
                segfault()
            yield number
    finally:
        if marker:
            Path(marker).write_text(str(os.getpid()))


@app.function(process=True, concurrency=1, batch=8)
def double(rows):
    return rows * 2


@app.object(process=True, concurrency=2)
class Counter:
    def __init__(self, marker=None):
        self.total = 0
        self.marker = marker

    def add(self, amount: int):
        self.total += amount
        return self.total

    def add_other(self, other: "Counter"):
        return self.total + other.total

    def visit(self, callback):
        return callback()

    def pid(self):
        return os.getpid()

    def crash(self):
        segfault()

    def close(self):
        if self.marker:
            with open(self.marker, "a") as file:
                file.write("closed")


@app.function
def front_pid(ignored=None):
    return os.getpid()
