"""The blobs of a server that has no --store."""

from __future__ import annotations

import os
import secrets
import sys
import threading

from packcall._io import memfd
from packcall_server._store.blobs import Blob, Blobs, File

# A file takes a descriptor, so one of up to this size is kept as bytes while nobody has it open.
_SMALL_FILE_BYTES = 1 << 20


class MemoryBlobs(Blobs):
    location = "the server's memory"
    is_durable = False

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blobs: dict[str, Blob | File] = {}

    def get(self, key: str) -> Blob | None:
        blob = self._blobs.get(key)
        return blob if isinstance(blob, Blob) else None

    def put(self, key: str, data: bytes) -> None:
        with self._lock:
            self._blobs[key] = Blob(data, secrets.token_hex(8))

    def replace(self, key: str, data: bytes, tag: str | None) -> bool:
        with self._lock:
            current = self.get(key)
            if (current and current.tag) != tag:
                return False
            self.put(key, data)
            return True

    def list(self, folder: str) -> dict[str, float]:
        """Nothing here is abandoned or expires, so no time is kept."""
        return {key: 0.0 for key in self._blobs.copy() if key.startswith(f"{folder}/")}

    def delete(self, key: str) -> None:
        with self._lock:
            blob = self._blobs.pop(key, None)
        if not (blob is None or isinstance(blob, Blob)):
            # Freeing a large file's pages takes a while, which a publish need not wait for.
            threading.Thread(target=blob.close, name="packcall-free", daemon=True).start()

    def new_file(self) -> File:
        if sys.platform != "linux":
            return super().new_file()
        with self.explaining():
            return open(memfd.create("packcall-named"), "r+b", buffering=0)

    def put_file(self, key: str, file: File) -> None:
        if (size := os.fstat(file.fileno()).st_size) <= _SMALL_FILE_BYTES:
            self.put(key, os.pread(file.fileno(), size, 0))
        else:
            self._blobs[key] = self._duplicate(file)

    def open_file(self, key: str) -> File | None:
        with self._lock:
            if not isinstance(blob := self._blobs.get(key), Blob):
                return blob and self._duplicate(blob)
        file = self.new_file()
        with self.explaining():
            os.pwrite(file.fileno(), blob.data, 0)
        return file

    def _duplicate(self, file: File) -> File:
        with self.explaining():
            return open(os.dup(file.fileno()), "rb", buffering=0)
