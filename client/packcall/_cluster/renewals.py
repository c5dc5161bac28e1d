"""Keeps leases open. All of a process's clients that are one caller to one server share an RPC. Runs on the keeper."""

from __future__ import annotations

import asyncio
import time
import weakref

from packcall._cluster.lease import RPC_SECONDS
from packcall._cluster.replica import Replica
from packcall._errors import PackcallError, StaleRef
from packcall._io import forks
from packcall._io.keeper import KEEPER
from packcall.v1.service_pb2 import RenewLeaseRequest, RenewLeaseResponse

_RETRY_SECONDS = 0.5

# By the server's id and the caller, each client's Replica of it.
_groups: dict[object, weakref.WeakSet[Replica]] = {}
forks.in_child(_groups.clear)


def keep_renewed(replica: Replica) -> None:
    key = replica.id, replica.endpoint.caller
    if key not in _groups:
        _groups[key] = weakref.WeakSet()
        KEEPER.spawn(_renew_in_turn(key, replica.lease.seconds / 4))
    _groups[key].add(replica)


async def _renew_in_turn(key: object, seconds: float) -> None:
    try:
        while _groups[key]:
            await asyncio.sleep(seconds)
            while not await _renew(_groups[key]):
                await asyncio.sleep(min(seconds, _RETRY_SECONDS))
    finally:
        _groups.pop(key, None)


async def _renew(group: weakref.WeakSet[Replica]) -> bool:
    """Return whether the server has answered, or had no need to."""
    group -= {replica for replica in group if replica.endpoint.is_closed}
    replicas = [replica for replica in group if replica.may_have_refs]
    if not replicas:
        return True
    replicas.sort(key=lambda replica: replica.heard_at, reverse=True)
    latest_refs = {replica.lease: replica.lease.latest_ref for replica in replicas}
    first, *more = (lease.id for lease in latest_refs)
    request = RenewLeaseRequest(lease=first, more_leases=more, replica=replicas[0].id)
    try:
        response = await replicas[0].ask("RenewLease", request, RenewLeaseResponse, RPC_SECONDS)
        closed = {*response.closed_leases, *(() if response.lease_seconds > 0 else (first,))}
    except StaleRef:
        closed = {first, *more}
    except PackcallError:
        return False
    for lease, latest_ref in latest_refs.items():
        if lease.id in closed:
            lease.latest_when_closed = latest_ref
        else:
            lease.renewed_at = time.monotonic()
    return True
