"""Whether a server can still run calls. One that is merely busy can: somebody waits for what it is doing."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable

from packcall_server._dispatch.call import Call
from packcall_server._registry.catalog import Catalog
from packcall_server._registry.served import Served
from packcall_server._runners.placements import Placements
from packcall_server._runners.queue import Gate

logger = logging.getLogger("packcall.calls")

# How long a function may go on after its caller has left, before it counts as stuck.
STUCK_SECONDS = 10.0


class StuckCheck:
    def __init__(self, catalog: Catalog, placements: Placements) -> None:
        self.is_stuck = False
        self._catalog = catalog
        self._placements = placements
        self._deserted_at: dict[Call, float] = {}
        self._stuck: set[Call] = set()

    def check(self, calls: Iterable[Call]) -> bool:
        """Call this several times a second. It returns whether `is_stuck` has changed."""
        culprits, was_stuck = self._culprits(calls), self.is_stuck
        self.is_stuck = bool(culprits)
        if self.is_stuck and not was_stuck:
            why = "no call can run, since calls of %s go on long after their callers left; health says NOT_SERVING"
            logger.error(why, ", ".join(culprits))
        elif was_stuck and not self.is_stuck:
            logger.warning("calls can run again")
        return self.is_stuck != was_stuck

    def _culprits(self, calls: Iterable[Call]) -> list[str]:
        """The functions whose deserted calls hold every shared thread, or keep every function from running."""
        now = time.monotonic()
        self._deserted_at = {
            call: self._deserted_at.get(call, now) for call in calls if call.execution and call.error is not None
        }
        stuck = [call for call, moment in self._deserted_at.items() if now - moment >= STUCK_SECONDS]
        self._stuck = set(stuck)
        if stuck and (
            self._is_blocked(self._placements.shared.threads)
            or all(map(self._cannot_run, self._catalog.all().values()))
        ):
            return sorted({call.label for call in stuck})
        return []

    def _cannot_run(self, served: Served) -> bool:
        placement = self._placements.of(served)
        runner, loop = placement.runner_for(served.routine), self._placements.loop
        if runner is loop and any(map(loop.is_blocked_by, self._stuck)):
            return True
        return any(map(self._is_blocked, (*placement.gates_for(served.routine), runner.batch_gate)))

    def _is_blocked(self, gate: Gate | None) -> bool:
        return gate is not None and gate.is_full() and self._stuck.issuperset(gate.inside.copy())
