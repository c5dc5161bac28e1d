"""One replica's warm links, and the choice between the lane and gRPC.

`take` and `keep` are for any thread. They have no lock: each changes the pool in one step, so that an interrupt can at
worst drop a link, which `look_after` then closes. All else runs on the keeper.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from packcall._io.backoff import Backoff
from packcall._io.dialler import Dialler
from packcall._io.keeper import KEEPER
from packcall._io.link import Link, Refusal
from packcall._protocol import names

# An idle stream costs two threads, and an idle lane nothing.
_IDLE_STREAM_SECONDS, _IDLE_LANE_SECONDS = 5.0, 20.0
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 60.0


class Usage:
    """What a client's callers leave for the keeper, which passes over a client that has neither."""

    has_called = needs_care = False


class Pool:
    def __init__(self, usage: Usage) -> None:
        self.links: set[Link] = set()
        # Until it is, no call waits for a lane to open.
        self.is_lane_proven = False
        self.has_had_lane = False
        # Not while its replica is down.
        self.keeps_links = False
        self._usage = usage
        self._lanes: list[Link] = []
        self._streams: list[Link] = []
        self._dialler: Dialler | None = None
        self._proving: asyncio.Task[None] | None = None
        self._backoff = Backoff(_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)
        self._next_proof = 0.0

    def take(self) -> Link | None:
        """None means that a link must be opened. It may have ended, which `begin` will tell."""
        self._usage.has_called = True
        while idle := self._lanes or (None if self.is_lane_proven else self._streams):
            try:
                link = idle.pop()
            except IndexError:
                continue
            if link.is_open:
                return link
        return None

    def keep(self, link: Link) -> None:
        if self.keeps_links:
            (self._lanes if link.transport is names.DIRECT else self._streams).append(link)
        else:
            link.close()

    def consider(self, dialler: Dialler | None, on_lost: Callable[[], None]) -> asyncio.Task[None] | None:
        """Take up the offer in a Hello. Return the trial of a lane on this host, which is over at once either way."""
        if not self.is_lane_proven:
            self._dialler = dialler
        self.try_lane(on_lost)
        return self._proving if dialler is not None and dialler.is_local else None

    def try_lane(self, on_lost: Callable[[], None]) -> None:
        is_due = self._proving is None and time.monotonic() >= self._next_proof
        if self._dialler is not None and self.keeps_links and is_due and not self.is_lane_proven:
            self._proving = KEEPER.spawn(self._prove(self._dialler, on_lost))

    async def open_lane(self, on_lost: Callable[[], None]) -> Link | None:
        """A new lane if they are known to work, and otherwise whatever is idle."""
        if self.is_lane_proven and self._dialler is not None and (link := await self._dial(self._dialler, on_lost)):
            return link
        return self.take()

    def sever(self, opened_before: float) -> None:
        for link in self.links:
            if link.opened_at < opened_before:
                link.sever()

    def close_idle(self) -> None:
        for link in self.links:
            link.close_if_idle()
        self.is_lane_proven = False

    def look_after(self, now: float, has_calls: bool) -> bool:
        """Give up idle links, but for one lane, and one stream for its heartbeats while calls wait.

        Return whether there is nothing more to do until it is used again.
        """
        for idle in (self._lanes, self._streams):
            for link in idle.copy():
                if not link.is_open:
                    with contextlib.suppress(ValueError):
                        idle.remove(link)
        warm = (*self._lanes[-1:], *(self._streams[-1:] if has_calls else ())) if self.keeps_links else ()
        is_at_rest = True
        for link in self.links:
            is_at_rest &= link.look_after(now) and link in warm
            if link in warm:
                continue
            if link.transport is names.DIRECT:
                link.close_if_idle(_IDLE_LANE_SECONDS)
            else:
                link.close_if_idle(0 if self.is_lane_proven and link in self._streams else _IDLE_STREAM_SECONDS)
        self.links = {link for link in self.links if link.is_open}
        return is_at_rest

    async def _prove(self, dialler: Dialler, on_lost: Callable[[], None]) -> None:
        try:
            if (link := await self._dial(dialler, on_lost)) is not None:
                self.keep(link)
                self.is_lane_proven, self.has_had_lane = self.keeps_links, True
        finally:
            self._proving = None

    async def _dial(self, dialler: Dialler, on_lost: Callable[[], None]) -> Link | None:
        opened = await dialler.dial()
        if isinstance(opened, Refusal):
            if self.is_lane_proven or time.monotonic() >= self._next_proof:
                self._next_proof = time.monotonic() + self._backoff.next_seconds()
            self.is_lane_proven = False
            return None
        self._backoff.reset()
        link = opened[0]
        link.on_lost = on_lost
        self.links.add(link)
        self._usage.needs_care = True
        return link
