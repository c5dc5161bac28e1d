"""Which runner and gate each served function gets."""

from __future__ import annotations

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from packcall import _resources
from packcall_server._registry.catalog import Catalog
from packcall_server._registry.hooks import Hooks
from packcall_server._registry.served import Served
from packcall_server._runners.batch import BatchRunner
from packcall_server._runners.baton import Baton
from packcall_server._runners.gates import Gate
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import StartThread
from packcall_server._runners.runner import Placement, Runner
from packcall_server._runners.threads import PinnedRunner, SharedRunner
from packcall_server._settings import Settings
from packcall_server._workers import recipes
from packcall_server._workers.launch import Launcher, first_directory
from packcall_server._workers.pool import LoadedVersion, WorkerPool
from packcall_server._workers.runner import ProcessRunner


class Placements:
    def __init__(
        self,
        catalog: Catalog,
        settings: Settings,
        argv: Sequence[str],
        on_batch: Callable[[str, int], None],
        baton: Baton,
        loop: LoopRunner,
        worker_thread: StartThread | None,
    ) -> None:
        self.worker_orders: dict[str, Any] = {
            "limits": settings.limits(),
            "argv": list(argv),
            "tracebacks": settings.tracebacks,
            "first_directory": first_directory(),
            "lending_key": secrets.token_hex(16),
        }
        self.is_in_worker = worker_thread is not None
        self.loaded_versions: Callable[[], list[LoadedVersion]] = list
        self.baton = baton
        self._pool = baton.pool
        self.loop = loop
        self.shared = Placement(SharedRunner(baton, self.loop), self.loop)
        self._catalog = catalog
        self._on_batch = on_batch
        self._by_served: weakref.WeakKeyDictionary[Served, Placement] = weakref.WeakKeyDictionary()
        self._by_artifact: weakref.WeakValueDictionary[str, Placement] = weakref.WeakValueDictionary()
        self._own_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
        self._lock = threading.RLock()
        # A worker runs one call at a time, and keeps all of them to one thread.
        self._worker_thread = self._pinned("worker", worker_thread) if worker_thread else None

    def of(self, served: Served) -> Placement:
        placement = self._by_served.get(served)
        if placement is None:
            with self._lock:
                placement = self._by_served.get(served) or self._by_served.setdefault(served, self._place(served))
        return placement

    def of_local_instance(self, served: Served) -> Placement:
        """An instance that was made in this process stays here, wherever its class's constructor is served."""
        return self.shared if served.policy.process and self._worker_thread is None else self.of(served)

    def in_workers(self, workers: WorkerPool, size: int) -> Placement:
        runner = ProcessRunner(self._pool, self.loop, workers)
        placement = self._own(Placement(runner, runner, Gate(size)))
        workers.placement = weakref.ref(placement)
        return placement

    def start_workers(self) -> None:
        """So that the first call does not wait for one, and one that cannot start stops the server from starting."""
        for placement in [self.of(served) for served in self._catalog.all().values() if served.policy.process]:
            (placement.inner or placement).runner.wait_until_ready()

    def backlog(self) -> int:
        with self._lock:
            return len(self._pool.backlog) + sum(runner.backlog() for runner in self._own_runners)

    def close(self) -> None:
        with self._lock:
            runners = list(self._own_runners)
        for runner in runners:
            runner.close()
        for runner in runners:
            runner.join()
        self._pool.close()

    def _place(self, served: Served) -> Placement:
        policy = served.policy
        if self._worker_thread is not None:
            return self._worker_thread
        if policy.batch:
            inner = self._place_in_workers(served) if policy.process else self.shared
            concurrency = _worker_count(served) if policy.process else policy.concurrency or 1
            batcher = BatchRunner(
                self._pool, self.loop, inner.runner, served, concurrency, self._on_batch, self._catalog.is_object
            )
            return self._own(Placement(batcher, batcher, None, inner))
        if policy.process:
            return self._place_in_workers(served)
        if policy.concurrency == 1:
            return self._pinned(served.name)
        return Placement(self.shared.runner, self.loop, Gate(policy.concurrency)) if policy.concurrency else self.shared

    def _pinned(self, name: str, start_thread: StartThread | None = None) -> Placement:
        return self._own(Placement(PinnedRunner(name, self.loop, start_thread), self.loop, Gate(1)))

    def _place_in_workers(self, served: Served) -> Placement:
        artifact = recipes.artifact_of(served)
        if artifact:
            # A file that was rebuilt and loaded again needs a new worker.
            file = vars(served.function)["_file"]
            artifact = f"{artifact}@{os.stat(file).st_mtime_ns if os.path.exists(file) else 0}"
        placement = self._by_artifact.get(artifact) if artifact else None
        if placement is None:
            size = _worker_count(served)
            hooks = Hooks() if artifact else self._catalog.hooks_of(served)
            recipe, started = recipes.for_served(served, hooks), served.policy.concurrency or 1
            launcher = Launcher(self.worker_orders, [file] if artifact else [])
            workers = WorkerPool(recipe, launcher, size, started, served.is_class)
            workers.hooks, workers.loaded_versions = hooks, self.loaded_versions
            placement = self.in_workers(workers, size)
        if artifact:
            self._by_artifact[artifact] = placement
        return placement

    def _own(self, placement: Placement) -> Placement:
        with self._lock:
            self._own_runners.add(placement.runner)
        # A function that was replaced takes its threads and processes with it, once its last call and object are gone.
        weakref.finalize(placement, placement.runner.close).atexit = False
        return placement


def _worker_count(served: Served) -> int:
    """A library's native objects must all be in one process, and a model has threads of its own."""
    return served.policy.concurrency or (1 if recipes.artifact_of(served) else _resources.cpu_count())
