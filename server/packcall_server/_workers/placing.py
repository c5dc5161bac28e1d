"""The placements of functions and classes that run in worker processes."""

from __future__ import annotations

import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from packcall import _resources
from packcall_server._registry.catalog import Catalog
from packcall_server._registry.hooks import Hooks
from packcall_server._registry.served import Served
from packcall_server._runners.placements import Placements
from packcall_server._runners.queue import Gate
from packcall_server._runners.runner import Placement
from packcall_server._settings import Settings
from packcall_server._workers import recipes
from packcall_server._workers.launch import Launcher, first_directory
from packcall_server._workers.pool import LoadedVersion, WorkerPool
from packcall_server._workers.runner import ProcessRunner


class Workers:
    def __init__(self, placements: Placements, catalog: Catalog, settings: Settings, argv: Sequence[str]) -> None:
        self.orders: dict[str, Any] = {
            "limits": settings.limits(),
            "argv": list(argv),
            "tracebacks": settings.tracebacks,
            "first_directory": first_directory(),
            "lending_key": secrets.token_hex(16),
        }
        self.loaded_versions: Callable[[], list[LoadedVersion]] = list
        self._placements = placements
        self._catalog = catalog
        self._by_artifact: weakref.WeakValueDictionary[str, Placement] = weakref.WeakValueDictionary()
        placements.place_in_process = self._place

    def start(self) -> None:
        """So that the first call does not wait for one, and one that cannot start stops the server from starting."""
        in_processes = [served for served in self._catalog.all().values() if served.policy.process]
        for placement in list(map(self._placements.of, in_processes)):
            (placement.inner or placement).runner.wait_until_ready()

    def placement_of(self, workers: WorkerPool, size: int) -> Placement:
        placements = self._placements
        runner = ProcessRunner(placements.pool, placements.loop, workers)
        placement = placements.own(Placement(runner, runner, Gate(size), placements.shared.threads))
        workers.placement = weakref.ref(placement)
        return placement

    def _place(self, served: Served) -> Placement:
        artifact = recipes.artifact_of(served)
        if artifact:
            # A file that was rebuilt and loaded again needs a new worker.
            file = vars(served.function)["_file"]
            artifact = f"{artifact}@{os.stat(file).st_mtime_ns if os.path.exists(file) else 0}"
        placement = self._by_artifact.get(artifact) if artifact else None
        if placement is None:
            # A library's native objects must all be in one process, and a model has threads of its own.
            size = served.policy.concurrency or (1 if artifact else _resources.cpu_count())
            hooks = Hooks() if artifact else self._catalog.hooks_of(served)
            recipe, started = recipes.for_served(served, hooks), served.policy.concurrency or 1
            launcher = Launcher(self.orders, [file] if artifact else [])
            workers = WorkerPool(recipe, launcher, size, started, served.is_class)
            workers.hooks, workers.loaded_versions = hooks, self.loaded_versions
            placement = self.placement_of(workers, size)
        if artifact:
            self._by_artifact[artifact] = placement
        return placement
