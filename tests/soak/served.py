"""What the soak test's servers serve."""

import asyncio
import os
import time

import numpy as np

from packcall_server import Registry, current_call

app = Registry()
_journal = os.open(os.environ["SOAK_JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@app.function
def echo(value):
    return value


@app.function
async def add(a: int, b: int) -> int:
    await asyncio.sleep(0)
    return a + b


@app.function
def invert(array: np.ndarray) -> np.ndarray:
    return ~array


@app.function(batch=16)
def negate(rows: np.ndarray) -> np.ndarray:
    return -rows


@app.function
def shifts(array, count):
    for shift in range(count):
        yield array + np.uint8(shift)


@app.function
def apply(callback, array):
    return ~callback(array)


@app.function
def linger(payload):
    while not current_call().cancelled:
        time.sleep(0.02)


@app.function
def fail(text):
    raise KeyError(text)


@app.function
def once(name):
    os.write(_journal, f"{name}\n".encode())


@app.function
def marks(weights):
    return np.unique(np.concatenate(list(weights.values()))).tolist()


@app.object
class Total:
    def __init__(self):
        self._total = 0

    def add(self, amount):
        self._total += amount
        return self._total
