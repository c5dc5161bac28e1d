"""Which runner and gate each served function gets."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from packcall_server._registry.served import Routine, Served
from packcall_server._runners.batch import BatchRunner
from packcall_server._runners.gates import Gate
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.pool import ThreadPool
from packcall_server._runners.runner import Runner
from packcall_server._runners.threads import PinnedRunner, ThreadRunner


@dataclass(frozen=True)
class Placement:
    runner: Runner
    # Where its `async def` code runs.
    async_runner: Runner
    gate: Gate | None = None

    def runner_for(self, routine: Routine) -> Runner:
        return self.async_runner if routine.is_async else self.runner


class Placements:
    """Made and used on the server's loop, except that `of` may be called from any thread."""

    def __init__(self, threads: int, on_batch: Callable[[str, int], None], in_worker: bool) -> None:
        self.pool = ThreadPool(threads, "packcall-call")
        self.loop = LoopRunner()
        self.shared = Placement(ThreadRunner(self.pool, self.loop), self.loop)
        self._on_batch = on_batch
        self._in_worker = in_worker
        self._by_served: weakref.WeakKeyDictionary[Served, Placement] = weakref.WeakKeyDictionary()
        self._own_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
        self._lock = threading.Lock()

    def of(self, served: Served) -> Placement:
        placement = self._by_served.get(served)
        if placement is None:
            with self._lock:
                placement = self._by_served.get(served) or self._by_served.setdefault(served, self._place(served))
        return placement

    def backlog(self) -> int:
        with self._lock:
            return len(self.pool.backlog) + sum(runner.backlog() for runner in self._own_runners)

    def close(self) -> None:
        for runner in list(self._own_runners):
            runner.close()
        self.pool.close()
        self.loop.close()

    def _place(self, served: Served) -> Placement:
        policy = served.policy
        if policy.batch:
            batcher = BatchRunner(
                self.pool,
                self.loop,
                self.shared.runner,
                served.name,
                policy.batch,
                policy.concurrency or 1,
                self._on_batch,
            )
            return self._own(Placement(batcher, batcher))
        if policy.concurrency == 1:
            return self._own(Placement(PinnedRunner(served.name, self.loop), self.loop, Gate(1)))
        return Placement(self.shared.runner, self.loop, Gate(policy.concurrency)) if policy.concurrency else self.shared

    def _own(self, placement: Placement) -> Placement:
        self._own_runners.add(placement.runner)
        # A function that was replaced takes its threads with it, once its last call and object are gone.
        weakref.finalize(placement, placement.runner.close).atexit = False
        return placement
