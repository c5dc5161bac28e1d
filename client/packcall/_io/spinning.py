"""Waiting for a quick answer without sleeping. A thread that sleeps wakes late, and with cold caches."""

from __future__ import annotations

import time
from collections.abc import Callable

_SPIN_SECONDS = 0.0006
_MOST_WAITS_SKIPPED = 1024


class Spinner:
    """Each spin in vain doubles the waits that do without, so slow calls and crowded cores lose next to nothing."""

    def __init__(self) -> None:
        self._waits_to_skip = self._penalty = 1

    def wait(self, poll: Callable[[int], object]) -> bool:
        """Return whether `poll(0)` has found something."""
        if self._waits_to_skip:
            self._waits_to_skip -= 1
            return False
        clock = time.perf_counter
        end = clock() + _SPIN_SECONDS
        while True:
            is_ready = poll(0)
            # Also if it is ready: then this thread lost its core, or the global lock, to another that needed it.
            if clock() > end:
                self._waits_to_skip = self._penalty
                self._penalty = min(2 * self._penalty, _MOST_WAITS_SKIPPED)
                return bool(is_ready)
            if is_ready:
                self._penalty = self._penalty // 2 or 1
                return True
