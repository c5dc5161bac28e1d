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
from packcall._io.socket_link import SocketLink
from packcall._protocol import names

_IDLE_SECONDS = 20.0
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 60.0


class Pool:
    def __init__(self) -> None:
        self.links: set[Link] = set()
        # Until it is, no call waits for a lane to open.
        self.is_lane_proven = False
        self.has_had_lane = False
        # Not while its replica is down.
        self.keeps_links = False
        self._lanes: list[Link] = []
        self._streams: list[Link] = []
        self._dialler: Dialler | None = None
        self._proving: asyncio.Task[None] | None = None
        self._backoff = Backoff(_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)
        self._next_proof = 0.0

    def take(self) -> Link | None:
        """None means that a link must be opened. It may have ended, which `begin` will tell."""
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

    @property
    def has_stream(self) -> bool:
        return any(link.is_open and link.transport is names.GRPC for link in self.links)

    def consider(self, dialler: Dialler | None, on_lost: Callable[[Link, bool], None]) -> asyncio.Task[None] | None:
        """Take up the offer in a Hello. Return the trial of a lane on this host, which is over at once either way."""
        if not self.is_lane_proven:
            self._dialler = dialler
        self.try_lane(on_lost)
        return self._proving if dialler is not None and dialler.is_local else None

    def try_lane(self, on_lost: Callable[[Link, bool], None]) -> None:
        is_due = self._proving is None and time.monotonic() >= self._next_proof
        if self._dialler is not None and self.keeps_links and is_due and not self.is_lane_proven:
            self._proving = KEEPER.spawn(self._prove(self._dialler, on_lost))

    async def open_lane(self, on_lost: Callable[[Link, bool], None]) -> Link | None:
        """A new lane if they are known to work, and otherwise whatever is idle."""
        if self.is_lane_proven and self._dialler is not None and (link := await self._dial(self._dialler, on_lost)):
            return link
        return self.take()

    def doubt_lane(self) -> None:
        """One has broken, so the idle ones may have too."""
        self.is_lane_proven = False
        for link in self._lanes.copy():
            link.close_if_idle()

    def sever_lanes(self) -> None:
        for link in self.links:
            if isinstance(link, SocketLink):
                link.sever()

    def close_idle(self) -> None:
        for link in self.links:
            link.close_if_idle()
        self.is_lane_proven = False

    def look_after(self, now: float) -> None:
        """Give up the links that a burst left behind. One lane stays warm, and one stream, for its heartbeats."""
        for idle in (self._lanes, self._streams):
            for link in idle.copy():
                if not link.is_open:
                    with contextlib.suppress(ValueError):
                        idle.remove(link)
        warm = (*self._lanes[-1:], *self._streams[-1:])
        spare_streams = self._streams[:-1] if self.is_lane_proven else ()
        for link in self.links:
            link.look_after(now)
            if link not in warm or not self.keeps_links:
                link.close_if_idle(0 if link in spare_streams else _IDLE_SECONDS)
        self.links = {link for link in self.links if link.is_open}

    async def _prove(self, dialler: Dialler, on_lost: Callable[[Link, bool], None]) -> None:
        try:
            if (link := await self._dial(dialler, on_lost)) is not None:
                self.keep(link)
                self.is_lane_proven, self.has_had_lane = self.keeps_links, True
        finally:
            self._proving = None

    async def _dial(self, dialler: Dialler, on_lost: Callable[[Link, bool], None]) -> Link | None:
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
        return link
