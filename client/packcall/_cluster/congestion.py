"""Tells that a server, or this process, is overloaded. Silence then means little, and probes would add to the load."""

from __future__ import annotations

import weakref

_SLOW_SECONDS = 1.0
# A slow Hello counts for this many times as long as it took, up to a limit, or until the next.
_LASTING_FACTOR, _LONGEST_SECONDS = 5, 60.0


class Congestion:
    """One slow Hello may be a gap in the network. It takes another, asked for after that one came."""

    def __init__(self) -> None:
        self._since = self._until = self._remembered_until = 0.0
        self._is_confirmed = False

    def note_hello(self, asked_at: float, now: float) -> None:
        seconds = now - asked_at
        if asked_at > self._until:
            self._since = now
        self._until = now + min(_LASTING_FACTOR * seconds, _LONGEST_SECONDS) if seconds >= _SLOW_SECONDS else 0.0
        self._is_confirmed = asked_at > self._since
        self._remembered_until = now + _LONGEST_SECONDS if self._until else self._remembered_until

    def lasts_at(self, now: float) -> bool:
        return self._is_confirmed and now < self._until

    def is_possible_at(self, now: float) -> bool:
        """Load comes in waves, so a quick Hello does not show that the next will be."""
        return now < self._remembered_until


_by_address: weakref.WeakValueDictionary[str, Congestion] = weakref.WeakValueDictionary()


def congestion_of(address: str) -> Congestion:
    """All of a process's clients share it."""
    return _by_address.setdefault(address, Congestion())
