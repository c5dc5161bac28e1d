"""What an admin can see and do. It runs on the server's loop, so it answers while every thread is busy."""

from __future__ import annotations

import hashlib
import heapq
import logging
import secrets
import time

from packcall._errors import Cancelled, NotFound
from packcall._values.problems import quoted
from packcall.v1 import service_pb2 as pb
from packcall_server._access.identity import Identity
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._transports.stacks import stack_of

logger = logging.getLogger("packcall.calls")

# So that an answer fits a message.
_MOST_ROWS = 5000
_LABEL_CHARACTERS = 200


class Operator:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def list_calls(self, request: pb.ListCallsRequest, identity: Identity) -> pb.ListCallsResponse:
        identity.check_admin()
        if request.id:
            call = self._find(request.id)
            described = _describe(call)
            described.stack.extend(await stack_of(call))
            return pb.ListCallsResponse(calls=[described])
        calls = self._dispatcher.calls.copy()
        oldest = heapq.nsmallest(_MOST_ROWS, calls, key=lambda call: call.admitted_at)
        return pb.ListCallsResponse(calls=map(_describe, oldest), left_out=len(calls) - len(oldest))

    async def cancel_call(self, request: pb.CancelCallRequest, identity: Identity) -> pb.CancelCallResponse:
        identity.check_admin()
        call = self._find(request.id)
        if call.error is None and call.is_over and call.on_outcome is None:
            raise NotFound(f"the call {call.id} has finished, and its result is on its way")
        who = identity.name or "an operator"
        logger.warning("%s cancelled the call %s, of %s", who, call.id, call.label)
        call.abort(Cancelled(f"{who} cancelled the call"))
        return pb.CancelCallResponse(call=_describe(call))

    async def list_holders(self, request: pb.ListHoldersRequest, identity: Identity) -> pb.ListHoldersResponse:
        identity.check_admin()
        leases = self._dispatcher.refs.leases()
        holders = [
            pb.HolderInfo(
                caller=caller,
                client=_client_tag(lease_id),
                refs=len(lease.entries),
                bytes=lease.ledger.total,
                silent_seconds=lease.silent_seconds,
            )
            for (caller, lease_id), lease in heapq.nlargest(
                _MOST_ROWS, leases.items(), key=lambda item: item[1].ledger.total
            )
        ]
        return pb.ListHoldersResponse(holders=holders, left_out=len(leases) - len(holders))

    def _find(self, call_id: str) -> Call:
        for call in self._dispatcher.calls.copy():
            if call_id and call.id == call_id:
                return call
        raise NotFound(f"no waiting or running call has the id {quoted(call_id)}")


def _describe(call: Call) -> pb.CallInfo:
    # A call that nobody looks at needs no id.
    call.id = call.id or secrets.token_hex(6)
    request = call.request
    return pb.CallInfo(
        id=call.id,
        function=call.label[:_LABEL_CHARACTERS],
        caller=request.identity.name,
        client=_client_tag(request.lease),
        state=_state(call),
        age_seconds=time.perf_counter() - call.admitted_at,
        bytes=request.wire_size,
        is_job=call.is_detached,
        transport=request.transport,
    )


def _state(call: Call) -> str:
    if call.error is not None:
        return "cancelled"
    if call.is_over:
        return "sending"
    return "running" if call.has_run else "waiting" if call.received_at else "receiving"


def _client_tag(lease: str) -> str:
    """A lease is a secret."""
    return hashlib.sha256(lease.encode()).hexdigest()[:8] if lease else ""
