"""The public registry, which can serve files too."""

from __future__ import annotations

import hashlib
from os import PathLike
from pathlib import Path

from packcall.v1.service_pb2 import ArtifactInfo
from packcall_server._hosting import sources
from packcall_server._loaders import native
from packcall_server._registry.registry import BaseRegistry


class Registry(BaseRegistry):
    """A set of functions, classes and init hooks to serve. It may grow while it is being served."""

    def load_library(
        self, path: str | PathLike[str], *, name: str | None = None, isolate: bool = False, override: bool = False
    ) -> list[str]:
        """Serve a tvm-ffi library's functions as FILE.FUNCTION, and return those names.

        name: use this in place of the file's.
        isolate: run them in a worker process.
        """
        functions = native.load(Path(path), isolate=isolate, prefix=name)
        for each, function in functions.items():
            self.function(each, process=isolate, override=override)(function)
        self._record_artifact(name or Path(path).name, "library", path)
        return list(functions)

    def _record_artifact(self, name: str, kind: str, path: str | PathLike[str]) -> None:
        sources.announce(path)
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        self._artifacts[name] = ArtifactInfo(name=name, kind=kind, sha256=digest.hexdigest())
