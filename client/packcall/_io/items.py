"""What the blocking and the asyncio iterator share."""

from __future__ import annotations

import collections
import sys
import threading
from typing import Any

from packcall._calls.core import ClientCore, Feed


class Items:
    def __init__(self, feed: Feed, core: ClientCore) -> None:
        self._feed = feed
        self._core = core
        self._ready: collections.deque[Any] = collections.deque()
        # Held by whoever is using the feed. Nobody ever waits for it.
        self._in_use = threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        """Stop early, from any thread or task. A generator's `finally` runs on the server."""
        self._is_closed = True
        self._ready.clear()
        if not self._in_use.acquire(blocking=False):
            self._feed.interrupt()
            return
        try:
            self._feed.close()
        finally:
            self._in_use.release()

    async def _refill(self) -> None:
        if self._is_closed:
            return
        if not self._in_use.acquire(blocking=False):
            raise ValueError("this iterator is already being read; like a generator, it takes one reader at a time")
        try:
            self._ready.extend(await self._feed.more())
        finally:
            self._in_use.release()
            if self._is_closed:
                self.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._core.session.later(self._feed.close)
