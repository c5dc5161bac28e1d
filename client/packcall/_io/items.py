"""What the blocking and the asyncio iterator share."""

from __future__ import annotations

import collections
import sys
from typing import Any

from packcall._io.keeper import KEEPER
from packcall._io.waiter import Feed


class Items:
    _is_exhausted = True

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._ready: collections.deque[Any] = collections.deque()
        # Whoever is first here is using the feed. Unlike a lock's owner, it can always tell, interrupted or not.
        self._users: list[object] = []
        self._is_closed = self._is_exhausted = False

    def close(self) -> None:
        """Stop early, from any thread or task. A generator's `finally` runs on the server."""
        self._is_closed = True
        self._ready.clear()
        user = object()
        try:
            self._users.append(user)
            if self._users[0] is user:
                self._feed.close()
                self._is_exhausted = True
            else:
                self._feed.interrupt()
        finally:
            if user in self._users:
                self._users.remove(user)

    async def _refill(self) -> None:
        if self._is_closed:
            return
        user = object()
        try:
            self._users.append(user)
            if self._users[0] is not user:
                raise ValueError("this iterator is already being read; like a generator, it takes one reader at a time")
            self._ready.extend(await self._feed.more())
            self._is_exhausted = not self._ready
        except BaseException as error:
            # Items may have been lost on their way here, so it must not go on as if none were.
            self._is_closed |= not isinstance(error, Exception)
            raise
        finally:
            if user in self._users:
                self._users.remove(user)
            if self._is_closed:
                self.close()

    def __del__(self) -> None:
        # Closing takes locks that this very thread may hold, and ends a map's source, which is the user's code.
        if not (sys.is_finalizing() or self._is_exhausted):
            KEEPER.aside(self._feed.close)
