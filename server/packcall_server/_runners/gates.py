"""Gates limit how many calls are inside a function, a class or an object. They live on the server's loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Protocol


class Visitor(Protocol):
    # The calls that wait, through callbacks, for this one.
    callers: tuple[Visitor, ...]
    # The gates at which calls that this one waits for are standing.
    blocked_at: list[Gate]


class Gate:
    def __init__(self, places: int) -> None:
        self._places = places
        self.inside: list[Visitor] = []
        self._queue: dict[Visitor, asyncio.Future[None]] = {}

    def is_full(self) -> bool:
        return len(self.inside) >= self._places

    def try_enter(self, visitor: Visitor) -> bool:
        if self.is_full():
            return False
        self.inside.append(visitor)
        return True

    def join_queue(self, visitor: Visitor) -> asyncio.Future[None] | None:
        """Return a future for the visitor's entry, or None if it could never enter."""
        future = self._queue[visitor] = asyncio.get_running_loop().create_future()
        for waiting in (visitor, *visitor.callers):
            waiting.blocked_at.append(self)
        if visitor.callers and self._is_deadlocked(frozenset()):
            self._leave_queue(visitor)
            return None
        return future

    def leave(self, visitor: Visitor) -> None:
        """Leave the gate or its queue."""
        if visitor in self._queue:
            self._leave_queue(visitor)
        elif visitor in self.inside:
            self.inside.remove(visitor)
            if self._queue:
                following = next(iter(self._queue))
                self.inside.append(following)
                entry = self._leave_queue(following)
                if not entry.done():
                    entry.set_result(None)

    def promote(self, visitor: Visitor, may_pass: Callable[[Any], bool]) -> None:
        """Move the queue's last visitor forward, for as long as it may pass the one before it."""
        if visitor in self._queue:
            queue = list(self._queue.items())
            place = len(queue) - 1
            while place and may_pass(queue[place - 1][0]):
                place -= 1
            queue.insert(place, queue.pop())
            self._queue = dict(queue)

    def _leave_queue(self, visitor: Visitor) -> asyncio.Future[None]:
        for waiting in (visitor, *visitor.callers):
            waiting.blocked_at.remove(self)
        return self._queue.pop(visitor)

    def _is_deadlocked(self, assumed: frozenset[Gate]) -> bool:
        """Whether everyone inside waits for a call that stands at this gate, or at another that is as stuck."""
        assumed |= {self}
        return all(
            any(gate in assumed or gate._is_deadlocked(assumed) for gate in set(visitor.blocked_at))
            for visitor in self.inside
        )
