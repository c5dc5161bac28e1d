"""The store's lowest layer: keyed blobs, each written whole or not at all.

A key is a relative path of lower-case ASCII, never text that a caller chose. Every method blocks. One that fails
raises LimitExceeded if there is no room, and otherwise Unavailable; a write may then still have happened, unless the
reason is BUSY.
"""

from __future__ import annotations

import abc
import contextlib
import errno
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from packcall._errors import LimitExceeded, Unavailable

File = IO[bytes]

# Says that this is a store, and of which format.
MARKER = "packcall-store.json"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class Blob(NamedTuple):
    data: bytes
    # Differs whenever the data does.
    tag: str


class Blobs(abc.ABC):
    # For messages.
    location: str
    # Whether it outlives this process, and other servers may write to it.
    is_durable = True
    # Whether `open_file` gives the stored file itself, not a copy.
    is_local = True

    @abc.abstractmethod
    def get(self, key: str) -> Blob | None: ...

    @abc.abstractmethod
    def put(self, key: str, data: bytes) -> None:
        """For a key that nobody gives to `replace` meanwhile."""

    @abc.abstractmethod
    def replace(self, key: str, data: bytes, tag: str | None) -> bool:
        """Write only if the key still has this tag, or with None is still absent. Return whether it had.

        A write whose answer was lost is tried again, and may then find itself: after False, read what is there.
        """

    def put_if_absent(self, key: str, data: bytes) -> bool:
        return self.replace(key, data, None)

    @abc.abstractmethod
    def list(self, folder: str) -> dict[str, float]:
        """Every key below `folder`, and when it was written, in seconds since the epoch."""

    @abc.abstractmethod
    def delete(self, key: str) -> None:
        """A key that is absent is no error."""

    def new_file(self) -> File:
        """An empty, unbuffered file to fill for `put_file`. Closing it, or dying, discards it."""
        with self.explaining():
            return tempfile.TemporaryFile(buffering=0, prefix="packcall-")

    @abc.abstractmethod
    def put_file(self, key: str, file: File) -> None:
        """Store what `new_file` gave under a key that is new. The file stays open, and must not change."""

    @abc.abstractmethod
    def open_file(self, key: str) -> File | None:
        """It stays readable after the key is deleted."""

    def is_abandoned(self, key: str, written_at: float) -> bool:
        """Whether whoever called `put_file` is surely gone, so that it will never refer to the key."""
        return False

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise LimitExceeded(f"no room in {self.location}: {error.strerror}") from None
            raise Unavailable(f"cannot use {self.location}: {error}") from None
