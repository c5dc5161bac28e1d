"""Which runner and gate each served function gets."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

from packcall_server._registry.catalog import Catalog
from packcall_server._registry.served import Served
from packcall_server._runners.batch import BatchRunner
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import StartThread, ThreadPool
from packcall_server._runners.queue import Gate, Queue
from packcall_server._runners.runner import Placement, Runner
from packcall_server._runners.threads import PinnedRunner, ThreadRunner
from packcall_server._settings import Settings

_OWN_THREADS = 64


class Placements:
    # For `process=True`.
    place_in_process: Callable[[Served], Placement]

    def __init__(
        self,
        catalog: Catalog,
        settings: Settings,
        on_batch: Callable[[str, int], None],
        loop: LoopRunner,
        worker_thread: StartThread | None,
    ) -> None:
        self.is_in_worker = worker_thread is not None
        self.queue = Queue(settings.max_queued_calls)
        self.pool = ThreadPool(settings.threads, "packcall-call", is_elastic=True)
        self.loop = loop
        runner = ThreadRunner(self.pool, loop)
        self.shared = Placement(runner, loop, None, Gate(settings.threads, is_for_threads=True))
        # A publish or a fetch never waits for a place that users' functions hold.
        self.built_in = Placement(runner, loop, None, Gate(_OWN_THREADS, is_for_threads=True))
        self._catalog = catalog
        self._on_batch = on_batch
        self._by_served: weakref.WeakKeyDictionary[Served, Placement] = weakref.WeakKeyDictionary()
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

    def own(self, placement: Placement) -> Placement:
        with self._lock:
            self._own_runners.add(placement.runner)
        # A function that was replaced takes its threads and processes with it, once its last call and object are gone.
        weakref.finalize(placement, placement.runner.close).atexit = False
        return placement

    def close(self) -> None:
        with self._lock:
            runners = list(self._own_runners)
        for runner in runners:
            runner.close()
        for runner in runners:
            runner.join()
        self.pool.close()

    def _place(self, served: Served) -> Placement:
        policy, shared = served.policy, self.shared
        if self._worker_thread is not None:
            return self._worker_thread
        if policy.batch:
            inner = self.place_in_process(served) if policy.process else shared
            at_once = inner.gate.places if inner.gate else policy.concurrency or 1
            batcher = BatchRunner(
                self.pool, self.loop, self.queue, inner.runner, served, at_once, self._on_batch, self._catalog.is_object
            )
            return self.own(Placement(batcher, batcher, None, shared.threads, inner))
        if policy.process:
            return self.place_in_process(served)
        if policy.concurrency == 1:
            return self._pinned(served.name)
        return (
            Placement(shared.runner, self.loop, Gate(policy.concurrency), shared.threads)
            if policy.concurrency
            else shared
        )

    def _pinned(self, name: str, start_thread: StartThread | None = None) -> Placement:
        return self.own(Placement(PinnedRunner(name, self.loop, start_thread), self.loop, Gate(1)))
