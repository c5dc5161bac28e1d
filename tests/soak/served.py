"""What the soak test's servers serve."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator

import numpy as np

import packcall
from packcall_server import Registry, current_call

app = Registry()
_clients, _connecting = [], threading.Lock()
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
def invert_each(arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for array in arrays:
        yield ~array


@app.function
async def total(numbers: AsyncIterator[int]) -> int:
    return sum([number async for number in numbers])


@app.function
def first(items):
    return next(items)


@app.function
def endless(items, name):
    """Its source never ends, so to get past the loop is to have taken a fault for the end."""
    for _ in items:
        pass
    once(name)


def _client_of(addresses):
    with _connecting:
        if not _clients:
            _clients.append(packcall.connect(addresses))
    return _clients[0]


@app.function
def hang_up():
    while _clients:
        _clients.pop().close()


@app.function
def forward(addresses, hops, name, *args):
    """Call either server, through the relays. Return the result, or what the innermost call that failed raised."""
    client = _client_of(addresses)
    try:
        if hops:
            return client.call("forward", addresses, hops - 1, name, *args)
        return client.call(name, *args), None
    except packcall.PackcallError as error:
        return None, (type(error).__name__, str(error))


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
