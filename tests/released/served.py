"""Served by one release, and called by the client of another. It uses only what the first release had."""

import numpy as np

from packcall_server import Registry

app = Registry()
app.function("echo")(lambda value: value)
app.function("apply")(lambda callback, value: callback(value))
app.function("multiplier")(lambda factor: lambda x: factor * x)


@app.function
def fail(text: str):
    raise KeyError(text)


@app.function
def arrays(count: int, size: int):
    for number in range(count):
        yield np.full(size, number, np.uint8)


@app.function
def tied():
    return dict.fromkeys("ab", np.arange(200_000))


@app.function(batch=8)
def double(rows: np.ndarray) -> np.ndarray:
    return 2 * rows


@app.object
class Log:
    def __init__(self):
        self.entries = []

    def add(self, entry):
        self.entries.append(entry)
        return self.entries
