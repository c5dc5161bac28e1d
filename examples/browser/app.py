"""Functions that read a stream while a page is still sending it."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from packcall_server import Registry, current_call

app = Registry()

SILENCE = 1e-5


@app.function
def loudness(chunks: Iterator[NDArray[np.float32]]) -> Iterator[float]:
    """Yield each chunk's loudness, in decibels below full scale."""
    for samples in chunks:
        yield float(20 * np.log10(max(np.sqrt(np.mean(samples**2)), SILENCE)))


@app.function
def checksum(chunks: Iterator[bytes]) -> str:
    """Return the SHA-256 of a file of any size, and report how much of it has come."""
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        current_call().report(size=size)
    return digest.hexdigest()
