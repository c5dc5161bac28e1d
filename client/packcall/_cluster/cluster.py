"""Which replica takes a call, and on which stream.

Replicas are found, not configured: each stream's Hello names the server that answered. So a list of addresses, a DNS
name and a hashing proxy all work one way. Open a stream with a new routing key, and file it under whoever says Hello.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Collection, Iterable

from packcall._cluster.directory import Directory
from packcall._cluster.replica import KEYS_TO_FIND_OWNER, Replica, new_route
from packcall._errors import Cancelled, PackcallError, StaleRef, Unavailable, fresh
from packcall._io.endpoint import Endpoint
from packcall._io.stream import Stream
from packcall._io.waiter import Mailbox, Wait
from packcall.v1.exchange_pb2 import Hello

Route = tuple[Endpoint, str]

# Behind a proxy, another key may lead past a server that is draining.
_KEYS_TO_TRY = 8
_PROBE_SECONDS = 0.5
# After this many probes in a row that found nobody new, only every tenth is sent.
_EAGER_PROBES = 16


def closed_error() -> Cancelled:
    return Cancelled("the client is closed")


class _Claim:
    """A caller's wait for the first of some new streams. It takes one; the rest are kept warm."""

    def __init__(self, mailbox: Mailbox, avoid: Collection[Replica]) -> None:
        self.mailbox = mailbox
        self.avoid = avoid
        self.is_waiting = True
        self.won: tuple[Replica, Stream] | None = None


class _Opening:
    """Follows one stream from its start to its end."""

    def __init__(self, cluster: Cluster, claim: _Claim | None) -> None:
        self._cluster = cluster
        self._claim = claim
        self._replica: Replica | None = None

    def stream_opened(self, stream: Stream, hello: Hello) -> None:
        claim, self._claim = self._claim, None
        self._replica = self._cluster._file(stream, hello, claim)

    def heartbeat_came(self) -> None:
        if self._replica is not None:
            self._replica.heard_at = time.monotonic()

    def stream_ended(self, stream: Stream, error: PackcallError, answered: bool) -> None:
        self._cluster._probing.discard(stream.endpoint)
        if self._replica is not None:
            self._cluster.mark_down(self._replica)
        elif self._claim is not None:
            self._claim.mailbox.put((error, answered))


class Cluster:
    def __init__(self, directory: Directory, shares_memory: bool) -> None:
        self.directory = directory
        self.is_closed = False
        self._shares_memory = shares_memory
        self._lock = threading.Lock()
        self._up: list[Replica] = []
        # A replica that is down is remembered for as long as a ref points at it.
        self._known: weakref.WeakValueDictionary[str, Replica] = weakref.WeakValueDictionary()
        # Or as long as it may hold the refs of an abandoned call.
        self._unsettled: set[Replica] = set()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._turns = itertools.count(1)
        self._probing: set[Endpoint] = set()
        self._fruitless_probes: collections.Counter[str] = collections.Counter()
        self._probed_at = 0.0
        self._was_used = False

    def replicas(self) -> list[Replica]:
        with self._lock:
            return list(self._known.values())

    def up(self) -> list[Replica]:
        return list(self._up)

    def take_warm(
        self, owner: Replica | None, avoid: Collection[Replica] = (), home: bool = False
    ) -> tuple[Replica | None, Stream | None]:
        """Choose a replica and count a call against it. If it has no warm stream, `open` must follow."""
        with self._lock:
            self._was_used = True
            replica = owner
            if replica is None:
                candidates = [up for up in self._up if up not in avoid] if avoid else self._up
                if not candidates:
                    return None, None
                replica = candidates[0] if home or len(candidates) == 1 else min(candidates, key=_load)
            replica.calls_in_flight += 1
            replica.last_chosen = next(self._turns)
            return replica, replica.take_idle()

    async def open(
        self,
        chosen: Replica | None,
        is_owner: bool,
        avoid: Collection[Replica],
        wait: Wait,
        deadline: float | None,
    ) -> tuple[Replica, Stream]:
        """Open a stream to the chosen replica. Unless the call's refs are there, any other will do instead."""
        if chosen is not None:
            try:
                found, stream = await self._race([(chosen.endpoint, chosen.route)], (), wait, deadline)
            except Unavailable as error:
                self.mark_down(chosen)
                if is_owner:
                    raise _owner_unreachable(chosen, error) from None
            else:
                if found is not chosen:
                    self.mark_down(chosen)
                if found is chosen or not is_owner:
                    return found, stream
                self.give_back(found, stream)
                if (rerouted := await self._seek(chosen, wait, deadline)) is not None:
                    return chosen, rerouted
                raise StaleRef(
                    f"the server that held this ref is gone: another now answers at {found.endpoint.address}"
                )
            finally:
                self.give_back(chosen, None)
        endpoints = await self.directory.refreshed(wait, deadline)
        return await self._race(
            [(endpoint, new_route()) for endpoint in endpoints], avoid, wait, deadline, _KEYS_TO_TRY
        )

    def give_back(self, replica: Replica, stream: Stream | None) -> None:
        """End a call's use of a replica, and of a stream that can carry another call."""
        with self._lock:
            replica.calls_in_flight -= 1
            if stream is None and not replica.lease.is_open and replica.lease.may_hold_refs:
                self._unsettled.add(replica)
            if stream is None or (not self.is_closed and replica.keep_idle(stream)):
                return
        stream.close()

    def mark_down(self, replica: Replica) -> None:
        with self._lock:
            if replica.down_since is None:
                replica.down_since = time.monotonic()
                self._up.remove(replica)
            self._fruitless_probes.pop(replica.endpoint.address, None)
            surplus = replica.surplus_streams()
        for stream in surplus:
            stream.close()

    def maintain(self) -> None:
        """Drop surplus streams and, while the client is in use, look for replicas that it does not know."""
        replicas = self.replicas()
        with self._lock:
            self._unsettled = {each for each in self._unsettled if each.lease.may_hold_refs and not each.lease.is_open}
            surplus = [stream for replica in replicas for stream in replica.surplus_streams()]
        for stream in surplus:
            stream.close()
        if not self._was_used or time.monotonic() - self._probed_at < _PROBE_SECONDS:
            return
        self._was_used, self._probed_at = False, time.monotonic()
        self.directory.maintain({replica.endpoint for replica in replicas})
        endpoints = self.directory.current()
        for replica in replicas:
            if replica.endpoint not in endpoints:
                self.mark_down(replica)
        up = self.up()
        reached = {replica.endpoint for replica in up} - {replica.endpoint for replica in up if replica.is_silent}
        for endpoint in set(endpoints) - self._probing:
            self._fruitless_probes[endpoint.address] += 1
            count = self._fruitless_probes[endpoint.address]
            if endpoint not in reached or count <= _EAGER_PROBES or count % 10 == 0:
                self._probing.add(endpoint)
                self._start((endpoint, new_route()), None)

    def close_streams(self) -> None:
        with self._lock:
            self.is_closed = True
            streams = list(self._streams)
        for stream in streams:
            stream.close(closed_error())

    def disown(self, reason: PackcallError) -> None:
        """In a forked child, where a thread that is not there may hold any lock."""
        self._lock = threading.Lock()
        for stream in self._streams:
            stream.disown(reason)

    async def _seek(self, owner: Replica, wait: Wait, deadline: float | None) -> Stream | None:
        """Its key leads to another server. Either it is gone, or a proxy has moved the key."""
        for _ in range(0 if owner.is_replaced else KEYS_TO_FIND_OWNER):
            with contextlib.suppress(Unavailable):
                found, stream = await self._race([(owner.endpoint, new_route())], (), wait, deadline)
                if found is owner:
                    return stream
                self.give_back(found, None)
                stream.close()
        owner.is_replaced = True
        return None

    async def _race(
        self, routes: Iterable[Route], avoid: Collection[Replica], wait: Wait, deadline: float | None, tries: int = 1
    ) -> tuple[Replica, Stream]:
        mailbox = Mailbox()
        claim = _Claim(mailbox, avoid)
        try:
            while True:
                routes = list(routes)
                for route in routes:
                    self._start(route, claim)
                refusals: list[tuple[PackcallError, bool]] = []
                while len(refusals) < len(routes):
                    refusal = await wait(mailbox, deadline)
                    if refusal is None and claim.won is not None:
                        won, claim.won = claim.won, None
                        return won
                    refusals.append(refusal)
                tries -= 1
                # What a server said tells more than a failure to reach one.
                error, answered = max(refusals, key=lambda refusal: refusal[1])
                if not (tries and answered and isinstance(error, Unavailable)):
                    raise closed_error() if self.is_closed else fresh(error)
                routes = [(endpoint, new_route()) for endpoint, _ in routes]
        finally:
            with self._lock:
                claim.is_waiting = False
            if claim.won is not None:
                self.give_back(*claim.won)

    def _start(self, route: Route, claim: _Claim | None) -> None:
        with self._lock:
            if self.is_closed:
                raise closed_error()
            stream = Stream(*route, _Opening(self, claim))
        stream.start()

    def _file(self, stream: Stream, hello: Hello, claim: _Claim | None) -> Replica:
        with self._lock:
            replica = self._known.get(hello.replica)
            if replica is None:
                replica = self._known[hello.replica] = Replica(hello, stream.endpoint, stream.route)
                replica.down_since = time.monotonic()
        if self._shares_memory:
            replica.share_memory(hello.shared_memory)
        is_listed = stream.endpoint in self.directory.current()
        with self._lock:
            replica.heard_at = time.monotonic()
            self._streams.add(stream)
            self._probing.discard(stream.endpoint)
            if stream.endpoint is replica.endpoint:
                replica.route, replica.is_replaced = stream.route, False
            is_new = replica.down_since is not None and is_listed
            if is_new:
                replica.down_since, replica.endpoint, replica.route = None, stream.endpoint, stream.route
                self._up.append(replica)
                self._fruitless_probes.pop(stream.endpoint.address, None)
            if claim is not None and self.is_closed:
                claim.mailbox.put((closed_error(), False))
            elif claim is not None and replica in claim.avoid:
                claim.mailbox.put((Unavailable("no other replica answers"), False))
            elif claim is not None and claim.is_waiting:
                claim.is_waiting, claim.won = False, (replica, stream)
                replica.calls_in_flight += 1
                replica.last_chosen = next(self._turns)
                claim.mailbox.put(None)
                return replica
            if (is_new or claim is not None) and not self.is_closed and replica.keep_idle(stream):
                return replica
        stream.close()
        return replica


def _load(replica: Replica) -> tuple[bool, int, int]:
    return replica.is_silent, replica.calls_in_flight, replica.last_chosen


def _owner_unreachable(owner: Replica, error: Unavailable) -> PackcallError:
    # A replica may give no stream, being full or draining, and yet renew the lease.
    lease = owner.lease
    if owner.down_since is not None and time.monotonic() - max(owner.down_since, lease.renewed_at) > lease.seconds:
        return StaleRef(f"the server that held this ref is gone: {error}")
    return Unavailable(f"the server that holds this ref does not answer, and may be gone: {error}")
