"""Which replica takes a call.

Replicas are found, not configured: each link's Hello names the server that answered. So a list of addresses, a DNS
name and a hashing proxy all work one way. Open a link with a new routing key, and file it under whoever says Hello.

An idle client asks its servers nothing. One that waits for a silent replica, or has to choose among such, checks on it.

Only the keeper changes anything here. Other threads read `up`, and call `choose` and `replica_named`.
"""

from __future__ import annotations

import asyncio
import collections
import functools
import itertools
import time
import weakref
from collections.abc import Collection

from packcall._cluster import renewals
from packcall._cluster.config import Config
from packcall._cluster.directory import Directory
from packcall._cluster.endpoint import Endpoint
from packcall._cluster.pool import Usage
from packcall._cluster.replica import Replica, new_route
from packcall._errors import Cancelled, PackcallError, ProtocolError, StaleRef, Unavailable, copy_error, refused
from packcall._io.keeper import KEEPER
from packcall._io.link import Link, Refusal
from packcall._protocol import names

# Behind a proxy, another key may lead past a server that is draining.
_KEYS_TO_TRY = 8
_PROBE_SECONDS = 0.5
# After this many probes in a row that found nobody new, only every tenth is sent.
_EAGER_PROBES = 16
# A lane on this host opens or fails within a millisecond or so, unless its server is too busy to answer anyway.
_LOCAL_LANE_SECONDS = 0.2


def closed_error() -> Cancelled:
    return Cancelled("the client is closed")


class Cluster:
    def __init__(self, directory: Directory, config: Config) -> None:
        self.directory = directory
        self.is_closed = False
        self.usage = Usage()
        self._config = config
        self._checks: dict[Replica, asyncio.Task[None]] = {}
        self._searches: dict[Replica, asyncio.Task[PackcallError | None]] = {}
        self.up: tuple[Replica, ...] = ()
        # Where stored values go, so that they can be used together.
        self.home: Replica | None = None
        # A replica that is down is remembered for as long as a ref or a call points at it.
        self._known: weakref.WeakValueDictionary[str, Replica] = weakref.WeakValueDictionary()
        # Or as long as it may hold the refs of an abandoned call.
        self.unsettled: set[Replica] = set()
        self._turns = itertools.count(1)
        self._probes: dict[Endpoint, asyncio.Task[Refusal | None]] = {}
        self._fruitless_probes: collections.Counter[str] = collections.Counter()
        self._probed_at = 0.0

    def replicas(self) -> list[Replica]:
        return [replica for reference in self._known.valuerefs() if (replica := reference()) is not None]

    def replica_named(self, replica_id: str, endpoint: Endpoint, route: str) -> Replica:
        known = self._known
        return known.get(replica_id) or known.setdefault(replica_id, Replica(replica_id, endpoint, route, self.usage))

    def choose(self, avoid: Collection[Replica] = (), wants_home: bool = False) -> Replica | None:
        """None means that `discover` must come first."""
        if wants_home and (home := self.home) is not None and home not in avoid:
            return home
        candidates = [replica for replica in self.up if replica not in avoid] if avoid else self.up
        if len(candidates) <= 1:
            return candidates[0] if candidates else None
        replica = min(candidates, key=_load)
        replica.last_chosen = next(self._turns)
        return None if replica.is_silent else replica

    async def discover(self, avoid: Collection[Replica]) -> None:
        """Return once some replica that is not to be avoided is up, and has been heard from if there is a choice."""
        while candidates := [replica for replica in self.up if replica not in avoid]:
            if len(candidates) == 1 or not all(replica.is_silent for replica in candidates):
                return
            self.usage.has_called = True
            checks = map(self._check, candidates)
            await asyncio.wait(set(checks), timeout=_PROBE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        endpoints = await self.directory.refreshed()
        for _ in range(_KEYS_TO_TRY):
            refusals: list[Refusal] = []
            probes = {self._probe(endpoint) for endpoint in endpoints}
            while probes:
                done, probes = await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)
                if any(replica not in avoid for replica in self.up):
                    return
                refusals += [
                    probe.result() or Refusal(Unavailable("no other replica answers"), False) for probe in done
                ]
            # What a server said tells more than a failure to reach one.
            error, is_stated = max(refusals, key=lambda refusal: refusal.is_stated)
            if not (is_stated and isinstance(error, Unavailable)):
                break
        raise closed_error() if self.is_closed else copy_error(error)

    async def find_all(self) -> tuple[tuple[Replica, ...], dict[str, PackcallError]]:
        """Every replica that is up, and by its address why each other is not."""
        endpoints = set(await self.directory.refreshed()) - {replica.endpoint for replica in self.up}
        probes = {endpoint.address: self._probe(endpoint) for endpoint in endpoints}
        refusals = {address: await asyncio.shield(probe) for address, probe in probes.items()}
        return self.up, {address: refusal.error for address, refusal in refusals.items() if refusal is not None}

    async def open(self, replica: Replica, is_owner: bool, wants_home: bool) -> Link | None:
        """Open a link to this replica. None says to try again, with another unless this one has the call's refs."""
        link = await replica.pool.open_lane(functools.partial(self.mark_down, replica))
        opened = (replica, link) if link else await self._open(replica.endpoint, replica.route)
        if self.is_closed:
            replica.pool.close_idle()
            raise closed_error()
        if not isinstance(opened, Refusal) and opened[0] is replica:
            return opened[1]
        if isinstance(opened, Refusal) and not isinstance(opened.error, Unavailable):
            raise copy_error(opened.error)
        self.mark_down(replica)
        if isinstance(opened, Refusal):
            if is_owner:
                raise _owner_unreachable(replica, opened.error)
            if self.stays_home(replica, opened.error):
                if wants_home:
                    raise copy_error(opened.error)
                return None
        else:
            opened[0].pool.keep(opened[1])
            if is_owner:
                if replica not in self._searches:  # Callers who time out and ask again all wait for the same one.
                    self._searches[replica] = KEEPER.spawn(self._seek(replica))
                if (error := await asyncio.shield(self._searches[replica])) is not None:
                    raise copy_error(error)
                return None
        self._leave_home(replica)
        return None

    def stays_home(self, replica: Replica, refusal: PackcallError) -> bool:
        """A replica that holds this client's stored values is not left for being busy."""
        return replica is self.home and replica.lease.is_open and refusal.reason in names.OVERLOADED

    def mark_down(self, replica: Replica) -> None:
        if replica.down_since is None:
            replica.down_since, replica.pool.keeps_links = time.monotonic(), False
            self.up = tuple(other for other in self.up if other is not replica)
        self._fruitless_probes.pop(replica.endpoint.address, None)
        self.usage.needs_care = True
        replica.pool.close_idle()
        if not replica.lease.is_open:
            self._leave_home(replica)

    def maintain(self) -> None:
        """Look after links and leases and, while the client is in use, for replicas that it does not know."""
        replicas, usage, now = self.replicas(), self.usage, time.monotonic()
        usage.needs_care = False
        for replica in replicas:
            if replica.lease.is_open or not replica.lease.may_hold_refs:
                self.unsettled.discard(replica)
            if replica.down_since is not None and now - replica.down_since > replica.lease.seconds:
                self._leave_home(replica)
            is_home_and_down = replica is self.home and replica.down_since is not None
            if not replica.look_after(now) or replica in self.unsettled or is_home_and_down:
                usage.needs_care = True
        if now - self._probed_at >= _PROBE_SECONDS and (usage.has_called or any(each.calls for each in replicas)):
            usage.has_called, self._probed_at = False, now
            self._explore(replicas)

    def close_links(self) -> None:
        self.is_closed = True
        for replica in self.replicas():
            replica.pool.keeps_links = False
            for link in replica.pool.links:
                link.close(closed_error())

    def _explore(self, replicas: list[Replica]) -> None:
        self.directory.maintain({replica.endpoint for replica in replicas})
        endpoints = self.directory.current()
        for replica in replicas:
            replica.pool.try_lane(functools.partial(self.mark_down, replica))
            if replica.endpoint not in endpoints:
                self.mark_down(replica)
                self._leave_home(replica)
            is_needed = (replica.calls and replica.pool.links) or (len(self.up) > 1 and replica in self.up)
            if is_needed and replica.is_silent and not self._config.only_lane:
                self._check(replica)
        reached = {replica.endpoint for replica in self.up}
        # A lane shows that no proxy stands at its address, so nobody else is behind that.
        alone = {replica.endpoint for replica in self.up if replica.pool.has_had_lane}
        congested = {endpoint for endpoint in endpoints if endpoint.is_congested}
        for endpoint in set(endpoints) - alone - congested - self._probes.keys():
            self._fruitless_probes[endpoint.address] += 1
            count = self._fruitless_probes[endpoint.address]
            if endpoint not in reached or count <= _EAGER_PROBES or count % 10 == 0:
                self._probe(endpoint)

    def _probe(self, endpoint: Endpoint) -> asyncio.Task[Refusal | None]:
        if endpoint not in self._probes:
            self._probes[endpoint] = KEEPER.spawn(self._meet(endpoint))
        return self._probes[endpoint]

    async def _meet(self, endpoint: Endpoint) -> Refusal | None:
        try:
            opened = await self._open(endpoint, new_route())
        finally:
            del self._probes[endpoint]
        if isinstance(opened, Refusal):
            return opened
        _keep_if_first(*opened)
        return None

    def _check(self, replica: Replica) -> asyncio.Task[None]:
        if replica not in self._checks:
            self._checks[replica] = KEEPER.spawn(self._await_word_from(replica))
        return self._checks[replica]

    async def _await_word_from(self, replica: Replica) -> None:
        """Open a stream to it. While a function holds the global lock that waits, since gRPC still answers pings."""
        began_at = time.monotonic()
        try:
            opened = await self._open(replica.endpoint, replica.route)
        finally:
            del self._checks[replica]
        if not isinstance(opened, Refusal):
            _keep_if_first(*opened)
            if opened[0] is replica:
                return
        elif opened.is_stated or not isinstance(opened.error, Unavailable):
            return replica.note_heartbeat()
        elif replica.endpoint.uses_grpc:
            # Only gRPC's keepalive can tell a frozen process, whose kernel still answers for its lanes.
            replica.pool.sever(began_at)
        self.mark_down(replica)

    async def _seek(self, owner: Replica) -> PackcallError | None:
        """Its key leads to another server. Either it is gone, or a proxy has moved the key."""
        try:
            keys_tried = 0
            while (keys_tried := keys_tried + 1) <= owner.keys_to_try:
                opened = await self._open(owner.endpoint, new_route())
                if not isinstance(opened, Refusal):
                    if opened[0] is owner:
                        owner.pool.keep(opened[1])
                        return None
                    opened[1].close()
        finally:
            del self._searches[owner]
        if self.is_closed:
            return closed_error()
        owner.is_replaced = True
        return StaleRef(f"the server that held this ref is gone: another now answers at {owner.endpoint.address}")

    async def _open(self, endpoint: Endpoint, route: str) -> tuple[Replica, Link] | Refusal:
        try:
            opened = Refusal(closed_error(), False) if self.is_closed else await endpoint.open(route, self._sever)
        except PackcallError as error:
            return Refusal(copy_error(error), False)
        if isinstance(opened, Refusal):
            return Refusal(closed_error(), False) if self.is_closed else opened
        link, hello = opened
        if not set(hello.features).issuperset(names.SERVER_FEATURES):
            link.close()
            why = f"the server at {endpoint.address} is older than this client; upgrade packcall there"
            return Refusal(refused(ProtocolError(why), ""), True)
        replica = self.replica_named(hello.replica, endpoint, route)
        await replica.take_hello(hello, self._config.shared_memory)
        if self.is_closed:
            link.close()
            return Refusal(closed_error(), False)
        renewals.keep_renewed(replica)
        if endpoint is replica.endpoint:
            replica.route, replica.is_replaced = route, False
        on_lost = functools.partial(self.mark_down, replica)
        if is_listed := endpoint in self.directory.current():
            replica.pool.keeps_links = True
        if trial := replica.pool.consider(endpoint.dialler(hello.lane), on_lost):
            await asyncio.wait([trial], timeout=_LOCAL_LANE_SECONDS)
        link.on_lost, link.on_heartbeat = on_lost, replica.note_heartbeat
        replica.pool.links.add(link)
        self.usage.needs_care = True
        if replica.down_since is not None and is_listed and not self.is_closed:
            replica.down_since, replica.endpoint, replica.route = None, endpoint, route
            replica.pool.keeps_links = True
            self.home = self.home or replica
            self.up += (replica,)
            self._fruitless_probes.pop(endpoint.address, None)
        return replica, link

    def _sever(self, replica_id: str, opened_before: float) -> None:
        if (replica := self._known.get(replica_id)) is not None:
            replica.pool.sever(opened_before)

    def _leave_home(self, replica: Replica) -> None:
        if self.home is replica:
            self.home = self.up[0] if self.up else None


def _keep_if_first(replica: Replica, link: Link) -> None:
    if any(other.is_open and other.transport is link.transport for other in replica.pool.links - {link}):
        link.close()
    else:
        replica.pool.keep(link)


def _load(replica: Replica) -> tuple[bool, int, int]:
    return replica.is_silent, len(replica.calls), replica.last_chosen


def _owner_unreachable(owner: Replica, error: PackcallError) -> PackcallError:
    # A replica may give no stream, being full or draining, and yet renew the lease.
    lease = owner.lease
    if owner.down_since is not None and time.monotonic() - max(owner.down_since, lease.renewed_at) > lease.seconds:
        return StaleRef(f"the server that held this ref is gone: {error}")
    return Unavailable(f"the server that holds this ref does not answer, and may be gone: {error}")
