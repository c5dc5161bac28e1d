"""`packcall.load_library`: a client's own native library, in a worker that lasts as long as its functions' refs."""

from __future__ import annotations

import hashlib
import threading
import weakref
from typing import Any

from packcall._errors import BadArgument, LimitExceeded, PackcallError
from packcall._values.problems import quoted
from packcall.v1.service_pb2 import ArtifactInfo
from packcall_server._context import CarriedError, current_state
from packcall_server._refs.kept import Placed
from packcall_server._refs.remote import RemoteFunction
from packcall_server._workers import recipes
from packcall_server._workers.launch import Launcher
from packcall_server._workers.placing import Workers
from packcall_server._workers.pool import WorkerPool

_MOST_LIBRARIES = 32


class Uploads:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._loaded: dict[object, ArtifactInfo] = {}

    def artifacts(self) -> list[ArtifactInfo]:
        return list(self._loaded.copy().values())

    def load_library(self, name: str, data: bytes) -> dict[str, Any]:
        key = object()
        artifact = ArtifactInfo(name=name[:256], kind="library", sha256=hashlib.sha256(data).hexdigest())
        with self._lock:
            if len(self._loaded) >= _MOST_LIBRARIES:
                raise CarriedError(
                    LimitExceeded(f"{_MOST_LIBRARIES} uploaded libraries are loaded; release one's functions")
                )
            self._loaded[key] = artifact
        workers = WorkerPool(recipes.for_upload(data), Launcher(self._workers.orders), 1, 1, spreads_objects=False)
        placement = self._workers.placement_of(workers, 1)
        weakref.finalize(placement, self._loaded.pop, key)
        try:
            slot, process = workers.take(current_state(), [])
            workers.give_back(slot)
            names = process.function_names()
        except PackcallError as error:
            raise CarriedError(BadArgument(f"cannot load {quoted(name)}: {error}")) from None
        prefix = f"{recipes.UPLOAD_STEM}."
        return {
            name.removeprefix(prefix): Placed(RemoteFunction(name), name.removeprefix(prefix), placement)
            for name in names
            if name.startswith(prefix)
        }
