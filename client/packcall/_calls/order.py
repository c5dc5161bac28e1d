"""The order of one client's calls to one object. Each is sent once the one before has its place on the server."""

from __future__ import annotations

import collections
import contextlib

from packcall._calls.handles import Handle
from packcall._io.waiter import Mailbox, Waiter


class Ticket:
    """Each step changes the line in one go, so there is no lock."""

    def __init__(self, handle: Handle) -> None:
        # A forked child has a session of its own, and must not wait behind its parent's calls.
        if handle.line is None or handle.line_session is not handle.core.session:
            handle.line, handle.line_session = collections.deque(), handle.core.session
        self._line = handle.line
        self._mailbox = Mailbox()

    def join(self) -> None:
        self._line.append(self._mailbox)

    async def wait(self, waiter: Waiter, deadline: float | None) -> None:
        with contextlib.suppress(IndexError):
            if self._line[0] is not self._mailbox:
                await waiter.next_event(self._mailbox, deadline)

    def leave(self) -> None:
        with contextlib.suppress(ValueError):
            self._line.remove(self._mailbox)
        with contextlib.suppress(IndexError):
            self._line[0].put(None)
        self._mailbox.put(None)
