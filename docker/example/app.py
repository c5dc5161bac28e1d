"""Something to serve while you try the image. Put your own functions in its place."""

import socket

import numpy as np

from packcall_server import Registry

app = Registry()


@app.function
def scale(array: np.ndarray, factor: float = 2.0) -> np.ndarray:
    """Multiply an array by a number."""
    return array * factor


@app.function
def hostname() -> str:
    """Name the replica that ran this call."""
    return socket.gethostname()
