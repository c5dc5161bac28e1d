"""A client's life in one process: its cluster, the keeper's care for it, and its end."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import itertools
import logging
import time

from packcall._cluster.cluster import Cluster, closed_error
from packcall._cluster.config import Config
from packcall._cluster.directory import Directory
from packcall._errors import DeadlineExceeded, PackcallError
from packcall._io import forks
from packcall._io.blocking import BLOCKING, run_now
from packcall._io.credentials import Credentials
from packcall._io.keeper import KEEPER
from packcall._io.keeper_work import on_keeper
from packcall._io.waiter import Waiter
from packcall._values import buffers

logger = logging.getLogger("packcall.client")

_TICK_SECONDS = 0.25
# In a process that is behind, looking after many clients gives way to renewals and new links this often.
_TURN_SECONDS = 0.01
# Releases that come together, as from one run of the collector, share an RPC.
_GATHER_SECONDS = 0.02
CLOSE_SECONDS = 2.0
_EXIT_SECONDS = 0.3

_running: set[Session] = set()
_ticking: asyncio.Task[None] | None = None


class Session:
    def __init__(self, config: Config, credentials: Credentials) -> None:
        self.config = config
        self.cluster = Cluster(Directory(config, credentials), config)
        self.timeout = config.timeout
        self.wants_torch = config.tensors == "torch"
        self.call_numbers = itertools.count(1)
        # It was open in the parent of this forked process.
        self.is_inherited = False
        self._is_rung = self._is_started = False
        self._closing: asyncio.Task[None] | None = None

    def check_usable(self) -> None:
        if self.cluster.is_closed:
            raise closed_error()
        if not self._is_started:
            _running.add(self)
            KEEPER.later(_start_ticking)
            self._is_started = True

    def maintain_soon(self) -> None:
        """This takes no lock and makes no RPC, so a finalizer may call it."""
        self.cluster.usage.needs_care = True
        if not self._is_rung and self in _running:
            self._is_rung = True
            KEEPER.later(self._gather)

    async def close(self, waiter: Waiter, patience: float = CLOSE_SECONDS) -> None:
        self.cluster.is_closed = True
        if self in _running:
            with contextlib.suppress(DeadlineExceeded):
                await on_keeper(functools.partial(self._await_end, patience), waiter, time.monotonic() + patience + 1)

    def close_soon(self, patience: float = CLOSE_SECONDS) -> None:
        """A finalizer may call this."""
        self.cluster.is_closed = True
        if self in _running:
            KEEPER.later(self._begin_end, patience)

    # The rest runs on the keeper.

    def _gather(self) -> None:
        asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._maintain)

    def _maintain(self) -> None:
        self._is_rung = False
        try:
            if self.cluster.is_closed:  # An interrupt may have come just after `close` began.
                self._begin_end(CLOSE_SECONDS)
            else:
                self.cluster.maintain()
        except Exception:  # The other clients must still be looked after.
            logger.exception("looking after a client's links failed")

    def _begin_end(self, patience: float) -> asyncio.Task[None]:
        self._closing = self._closing or KEEPER.spawn(self._end(patience))
        return self._closing

    async def _await_end(self, patience: float) -> None:
        await asyncio.shield(self._begin_end(patience))

    async def _end(self, patience: float) -> None:
        cluster = self.cluster
        replicas = cluster.replicas()
        leased = [each for each in replicas if each.lease.may_hold_refs or any(c.posted for c in each.calls.copy())]
        cluster.close_links()
        # A call is often abandoned because its server is frozen, so that alone is worth little waiting.
        await asyncio.gather(
            *(each.lease.close(each.ask, patience if each.lease.is_open else _EXIT_SECONDS) for each in leased)
        )
        for replica in replicas:
            replica.stop_sharing()
        cluster.directory.close()
        buffers.drop_all()
        _running.discard(self)


def _start_ticking() -> None:
    global _ticking
    if _ticking is None or _ticking.done() or _ticking.get_loop() is not KEEPER.loop:
        _ticking = KEEPER.spawn(_tick())


async def _tick() -> None:
    while _running:
        await asyncio.sleep(_TICK_SECONDS)
        await _maintain_those_in_use()
        buffers.drop_idle()


async def _maintain_those_in_use() -> None:
    turn_began_at = time.monotonic()
    for session in list(_running):
        cluster = session.cluster
        if cluster.usage.has_called or cluster.usage.needs_care or cluster.is_closed:
            session._maintain()
            if time.monotonic() - turn_began_at > _TURN_SECONDS:
                await asyncio.sleep(0)
                turn_began_at = time.monotonic()


@atexit.register
def _close_all() -> None:
    sessions = list(_running)
    for session in sessions:
        session.close_soon(_EXIT_SECONDS)
    for session in sessions:
        run_now(session.close(BLOCKING, _EXIT_SECONDS))


@forks.in_child
def _disown_all() -> None:
    """The links, the leases and the calls in flight are the parent's."""
    while _running:
        session = _running.pop()
        session.is_inherited, session.cluster.is_closed = not session.cluster.is_closed, True
        for replica in session.cluster.replicas():
            forks.abandon((session, replica))
            for link in replica.pool.links:
                link.disown(PackcallError(forks.BEGUN_IN_PARENT))
