"""Functions for servers that the tests kill. Each run leaves a line in a file, which outlives them."""

import os
import time
from pathlib import Path

import numpy as np

from packcall_server import Registry

app = Registry()


@app.function
def note(ledger: str, label: str, seconds: float = 0.0, size: int = 0):
    line = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(line, f"{label}\n".encode())
    os.close(line)
    time.sleep(seconds)
    return {"label": label, "pid": os.getpid(), "data": np.arange(size)}


@app.function
def note_with_pid(ledger: str, label: str, seconds: float, size: int):
    return note(ledger, f"{label} {os.getpid()}", seconds, size)


@app.function(concurrency=1)
def one_at_a_time(ledger: str, label: str, seconds: float = 0.0):
    return note(ledger, label, seconds)


@app.function(process=True)
def in_a_worker(x):
    return x * 2


def lines(ledger):
    return Path(ledger).read_text().splitlines() if Path(ledger).exists() else []
