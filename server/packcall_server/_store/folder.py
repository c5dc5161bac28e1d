"""Blobs as files in a folder, which several servers may share.

A file is written in scratch/, synced, and only then given its name. Its writer holds a lock on it, which the kernel
drops when the writer dies: that is how another server tells a scrap from work in progress.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import secrets
import weakref
from collections.abc import Iterator
from pathlib import Path

from packcall_server._store.blobs import Blob, Blobs, File

logger = logging.getLogger("packcall.store")

# The folder may have been in use before it became a store, so a scrap is known by its name.
_SCRAP_NAME = re.compile(r"[0-9a-f]{32}")


class FolderBlobs(Blobs):
    def __init__(self, root: Path) -> None:
        self.location = f"the store {root}"
        self._root = root
        self._scratch = root / "scratch"

    def clear_scraps(self) -> None:
        with self.explaining():
            for path in self._scratch.glob("*"):
                if _SCRAP_NAME.fullmatch(path.name) and path.is_file():
                    with self._locked():
                        if self.is_abandoned(f"scratch/{path.name}", 0):
                            logger.info("removing %s, which a server left unfinished", path)
                            path.unlink(missing_ok=True)

    def get(self, key: str) -> Blob | None:
        with self.explaining(), contextlib.suppress(FileNotFoundError):
            data = (self._root / key).read_bytes()
            return Blob(data, hashlib.sha256(data).hexdigest())
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._staged(data) as staged, self._locked():
            self._name(staged, key)

    def replace(self, key: str, data: bytes, tag: str | None) -> bool:
        with self._staged(data) as staged, self._locked():
            current = self.get(key)
            if (current and current.tag) != tag:
                return False
            self._name(staged, key)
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
        path = self._scratch / secrets.token_hex(16)
        with self.explaining():
            _make_folder(self._scratch)
            # Until the file is locked it looks like a scrap, so it is made under the lock that clearing takes.
            with self._locked():
                file = open(path, "x+b", buffering=0)  # noqa: SIM115
                fcntl.flock(file, fcntl.LOCK_EX)
        weakref.finalize(file, _discard, path, os.getpid())
        return file

    def put_file(self, key: str, file: File) -> None:
        with self.explaining():
            os.fsync(file.fileno())
            self._name(file, key)

    def open_file(self, key: str) -> File | None:
        with self.explaining(), contextlib.suppress(FileNotFoundError):
            return open(self._root / key, "rb", buffering=0)
        return None

    def is_abandoned(self, key: str, written_at: float) -> bool:
        try:
            with open(self._root / key, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def _staged(self, data: bytes) -> Iterator[File]:
        with self.explaining(), self.new_file() as file:
            left = memoryview(data)
            while left:
                left = left[file.write(left) :]
            os.fsync(file.fileno())
            yield file

    def _name(self, file: File, key: str) -> None:
        path = self._root / key
        _make_folder(path.parent)
        os.replace(file.name, path)
        _sync_folder(path.parent)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Excludes other threads as well as other servers, since each opens the file anew."""
        with open(self._root / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if a child was forked meanwhile.


def _discard(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            path.unlink()


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
