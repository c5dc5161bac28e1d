"""Blobs as files in a folder, which several servers may share.

A file is written in scratch/, synced, and only then given its name. Its writer holds a lock on it, which the kernel
drops when the writer dies: that is how another server tells a scrap from work in progress. No lock is waited
for without a limit, since its holder may be frozen.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import secrets
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from packcall._errors import Unavailable, refused
from packcall._io.backoff import Backoff
from packcall._protocol import names
from packcall_server._store.blobs import MARKER, Blob, Blobs, File

logger = logging.getLogger("packcall.store")

# The folder may have been in use before it became a store, so a scrap is known by its name.
_SCRAP_NAME = re.compile(r"packcall-[0-9a-f]{32}\.part")
_KEY_LOCKS = 256
_LOCK_SECONDS = 3.0


class FolderBlobs(Blobs):
    def __init__(self, root: Path) -> None:
        self.location = f"the store {root}"
        self._root = root
        self._scratch = root / "scratch"
        with self.explaining():
            # Whoever may use the marker may use what is written later, and a new marker is its owner's alone.
            self._mode = (root / MARKER).stat().st_mode & 0o666 | 0o600 if (root / MARKER).exists() else 0o600
            self._make_folder(root)

    def clear_scraps(self) -> None:
        for path in self._scratch.glob("*"):
            if _SCRAP_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    if _try_lock(file, fcntl.LOCK_SH):
                        path.unlink()
                        logger.info("removed %s, which a server left unfinished", path)

    def get(self, key: str) -> Blob | None:
        with self.explaining(), contextlib.suppress(FileNotFoundError):
            data = (self._root / key).read_bytes()
            return Blob(data, hashlib.sha256(data).hexdigest())
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            os.replace(staged.name, self._root / key)

    def replace(self, key: str, data: bytes, tag: str | None) -> bool:
        # Servers that know only the first of these locks take it exclusively.
        with (
            self._staged(key, data) as staged,
            self._locked("lock", fcntl.LOCK_SH),
            self._locked(f"locks/{zlib.crc32(key.encode()) % _KEY_LOCKS:02x}", fcntl.LOCK_EX),
        ):
            current = self.get(key)
            if (current and current.tag) != tag:
                return False
            os.replace(staged.name, self._root / key)
            return True

    def list(self, folder: str) -> dict[str, float]:
        found = {}
        with self.explaining():
            for path in (self._root / folder).rglob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if path.is_file():
                        found[path.relative_to(self._root).as_posix()] = path.stat().st_mtime
        return found

    def delete(self, key: str) -> None:
        path = self._root / key
        with self.explaining(), contextlib.suppress(FileNotFoundError):
            path.unlink()
            _sync_folder(path.parent)

    def new_file(self) -> File:
        with self.explaining():
            while True:
                file = self._open(path := self._scratch / f"packcall-{secrets.token_hex(16)}.part", "x+b")
                weakref.finalize(file, _discard, path, os.getpid())
                # Until it is locked it looks like a scrap, and a server that is starting may clear it.
                if _try_lock(file, fcntl.LOCK_EX) and path.exists():
                    return file
                file.close()

    def put_file(self, key: str, file: File) -> None:
        with self._synced(key, file):
            os.replace(file.name, self._root / key)

    def open_file(self, key: str) -> File | None:
        with self.explaining(), contextlib.suppress(FileNotFoundError):
            return open(self._root / key, "rb", buffering=0)
        return None

    def is_abandoned(self, key: str, written_at: float) -> bool:
        with contextlib.suppress(OSError), open(self._root / key, "rb") as file:
            return _try_lock(file, fcntl.LOCK_SH)
        return False

    @contextlib.contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[File]:
        with self.explaining(), self.new_file() as file:
            left = memoryview(data)
            while left:
                left = left[file.write(left) :]
            with self._synced(key, file):
                yield file

    @contextlib.contextmanager
    def _synced(self, key: str, file: File) -> Iterator[None]:
        """Around the renaming of `file` to `key`."""
        folder = (self._root / key).parent
        with self.explaining():
            os.fsync(file.fileno())
            self._make_folder(folder)
            yield
            _sync_folder(folder)

    @contextlib.contextmanager
    def _locked(self, name: str, kind: int) -> Iterator[None]:
        """Excludes other threads as well as other servers, since each opens the file anew."""
        backoff = Backoff(0.0002, 0.02, _LOCK_SECONDS)
        with self._open(self._root / name, "a+b") as lock:
            while not _try_lock(lock, kind):
                if backoff.is_spent:
                    why = f"{self.location} is busy: another server, which may be frozen, holds its {name}"
                    raise refused(Unavailable(why), names.BUSY)
                time.sleep(backoff.next_seconds())
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if a child was forked meanwhile.

    def _open(self, path: Path, mode: str) -> File:
        self._make_folder(path.parent)
        return open(path, mode, buffering=0, opener=lambda name, flags: os.open(name, flags, self._mode))

    def _make_folder(self, path: Path) -> None:
        if not path.is_dir():
            self._make_folder(path.parent)
            is_inside = path.is_relative_to(self._root)
            path.mkdir(self._mode | (self._mode & 0o444) >> 2 if is_inside else 0o777, exist_ok=True)
            _sync_folder(path.parent)


def _try_lock(file: File, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            path.unlink()


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
