"""What the blocking and the asyncio iterator share."""

from __future__ import annotations

import collections
import sys
from typing import Any

from packcall._calls.caller import Caller, Feed


class Items:
    def __init__(self, feed: Feed, caller: Caller) -> None:
        self._feed = feed
        self._caller = caller
        self._ready: collections.deque[Any] = collections.deque()

    def close(self) -> None:
        """Stop early. A generator's `finally` runs on the server."""
        self._ready.clear()
        self._feed.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._caller.session.later(self._feed.close)
