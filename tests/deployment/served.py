"""The functions that these tests serve, in containers and behind nginx."""

import os
import time

from packcall_server import Registry

app = Registry()


@app.function
def echo(value):
    return value


@app.function
def pid():
    return os.getpid()


@app.function(process=True)
def worker_pid():
    return os.getpid()


@app.function
def nap(seconds):
    time.sleep(seconds)
    return "rested"


@app.function
def wait_for_file(path):
    print("waiting for the file", flush=True)
    while not os.path.exists(path):
        time.sleep(0.05)
    return "finished"


@app.function
def fail(message):
    raise KeyError(message)


@app.object
class Counter:
    def __init__(self):
        self._count = 0

    def increment(self):
        self._count += 1
        return self._count, os.getpid()
