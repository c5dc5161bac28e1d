"""Blobs as objects in S3. The endpoint, region and credentials come from the usual AWS_* variables."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import timedelta

from obstore import exceptions
from obstore.store import S3Store

from packcall._errors import Unavailable
from packcall_server._store.blobs import Blob, Blobs, File

_ABANDONED_SECONDS = 24 * 3600
_SMALLEST_PART_BYTES = 8 << 20
_MOST_PARTS = 9000


class S3Blobs(Blobs):
    is_local = False

    def __init__(self, url: str) -> None:
        self.location = f"the store {url}"
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        with self.explaining():
            self._store = S3Store.from_url(
                url.rstrip("/"),
                # A large object takes as long as it takes, so only silence is limited.
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(days=1),
                    "read_timeout": timedelta(seconds=60),
                },
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=10)},
            )

    def get(self, key: str) -> Blob | None:
        with self.explaining(), contextlib.suppress(FileNotFoundError, exceptions.NotFoundError):
            answer = self._store.get(key)
            tag = answer.meta["e_tag"] or ""
            return Blob(bytes(answer.bytes()), tag)
        return None

    def put(self, key: str, data: bytes) -> None:
        with self.explaining():
            self._store.put(key, data)

    def replace(self, key: str, data: bytes, tag: str | None) -> bool:
        with self.explaining(), contextlib.suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
            self._store.put(key, data, mode="create" if tag is None else {"e_tag": tag})
            return True
        return False

    def list(self, folder: str) -> dict[str, float]:
        with self.explaining():
            found = self._store.list(folder).collect()
        # The key `folder/`, which some tools write to stand for a folder, is listed as `folder`.
        return {each["path"]: each["last_modified"].timestamp() for each in found if each["path"] != folder}

    def delete(self, key: str) -> None:
        with self.explaining(), contextlib.suppress(FileNotFoundError, exceptions.NotFoundError):
            self._store.delete(key)

    def put_file(self, key: str, file: File) -> None:
        with self.explaining():
            part_bytes = max(_SMALLEST_PART_BYTES, os.fstat(file.fileno()).st_size // _MOST_PARTS)
            with open(file.fileno(), "rb", closefd=False) as reader:
                reader.seek(0)
                self._store.put(key, reader, chunk_size=part_bytes, max_concurrency=4)

    def open_file(self, key: str) -> File | None:
        with self.explaining(), contextlib.suppress(FileNotFoundError, exceptions.NotFoundError):
            chunks = self._store.get(key).stream(_SMALLEST_PART_BYTES)
            file = self.new_file()
            with open(file.fileno(), "wb", closefd=False) as writer:
                writer.writelines(chunks)
            return file
        return None

    def is_abandoned(self, key: str, written_at: float) -> bool:
        return time.time() - written_at > _ABANDONED_SECONDS

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            with super().explaining():
                yield
        except exceptions.BaseError as error:
            cause = str(error).partition("\n\nDebug source")[0]
            raise Unavailable(f"cannot use {self.location}: {cause}") from None
