"""The RPCs of packcall.v1.PackcallService that run no function. They are answered while starting and draining too."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import Message

from packcall._errors import LimitExceeded, PackcallError, ProtocolError, StaleRef, copy_error
from packcall._protocol import framing
from packcall._values.problems import quoted
from packcall._version import PROTOCOL_VERSION, __version__
from packcall.v1 import service_pb2 as pb
from packcall_server._access.identity import Identity
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._hosting import engines
from packcall_server._transports.message_size import MOST_REPLY_BYTES, fitted, listing
from packcall_server._transports.operator import Operator

Answer = Callable[[Any, Identity], Awaitable[Message]]


class Queries:
    def __init__(self, dispatcher: Dispatcher, count_streams: Callable[[], tuple[int, int]]) -> None:
        """`count_streams` gives all of them, and the direct ones."""
        self._dispatcher = dispatcher
        self._count_streams = count_streams
        operator = Operator(dispatcher)
        # Those that clients have uploaded.
        self.more_artifacts: Callable[[], list[pb.ArtifactInfo]] = list
        self.methods: dict[str, tuple[type[Message], Answer]] = {
            "ListFunctions": (pb.ListFunctionsRequest, self._list_functions),
            "GetInfo": (pb.GetInfoRequest, self._get_info),
            "GetStatus": (pb.GetStatusRequest, self._get_status),
            "RenewLease": (pb.RenewLeaseRequest, self._renew_lease),
            "Release": (pb.ReleaseRequest, self._release),
            "CloseLease": (pb.CloseLeaseRequest, self._close_lease),
            "ListCalls": (pb.ListCallsRequest, operator.list_calls),
            "CancelCall": (pb.CancelCallRequest, operator.cancel_call),
            "ListHolders": (pb.ListHoldersRequest, operator.list_holders),
        }

    async def answer_frame(self, method: str, request: bytes, identity: Identity) -> bytes | PackcallError:
        try:
            identity.check_valid()
            if method not in self.methods:
                raise ProtocolError(f"a query for the unknown method {quoted(method)}")
            request_class, answer = self.methods[method]
            response = (await answer(framing.parse(request_class, request), identity)).SerializeToString()
            if len(response) > MOST_REPLY_BYTES:
                raise LimitExceeded(f"the answer to {method} takes {len(response)} bytes, more than a message holds")
        except PackcallError as error:
            return copy_error(error)
        return response

    def status(self) -> pb.GetStatusResponse:
        dispatcher, refs = self._dispatcher, self._dispatcher.refs
        calls, (streams, direct_streams) = dispatcher.calls.copy(), self._count_streams()
        return pb.GetStatusResponse(
            state=dispatcher.state.value,
            leases=refs.lease_count,
            refs=refs.ref_count,
            stored_bytes=refs.stored_bytes,
            running_calls=sum(call.has_run and call.execution is not None for call in calls),
            queued_calls=sum(bool(call.received_at and not call.has_run) for call in calls),
            streams=streams,
            direct_streams=direct_streams,
            inflight_bytes=dispatcher.budget.used,
        )

    async def _list_functions(self, request: pb.ListFunctionsRequest, identity: Identity) -> pb.ListFunctionsResponse:
        # Describing a default or an annotation runs the user's code.
        describe = self._dispatcher.callees.describe
        functions = await asyncio.to_thread(describe, identity, request.function, request.ref, request.lease)
        return listing(functions, request)

    async def _get_info(self, request: pb.GetInfoRequest, identity: Identity) -> pb.GetInfoResponse:
        info = pb.GetInfoResponse(
            runtime="packcall",
            version=__version__,
            protocol_version=PROTOCOL_VERSION,
            limits=self._dispatcher.settings.limits(),
            job_scope=self._dispatcher.jobs.scope,
            engines=await asyncio.to_thread(engines.list_engines),
        )
        if identity.rights.admin:
            info.hooks.extend(self._dispatcher.catalog.hooks())
            info.artifacts.extend(self._dispatcher.catalog.artifacts() + self.more_artifacts())
        return fitted(info)

    async def _get_status(self, request: pb.GetStatusRequest, identity: Identity) -> pb.GetStatusResponse:
        return self.status()

    async def _renew_lease(self, request: pb.RenewLeaseRequest, identity: Identity) -> pb.RenewLeaseResponse:
        self._check_replica(request.replica)
        response = pb.RenewLeaseResponse()
        for lease in request.more_leases:
            try:
                self._dispatcher.refs.renew(identity, lease)
            except StaleRef:
                response.closed_leases.append(lease)
        try:
            self._dispatcher.refs.renew(identity, request.lease)
            response.lease_seconds = self._dispatcher.settings.lease_seconds
        except StaleRef:
            if not request.replica:
                raise
        return response

    async def _release(self, request: pb.ReleaseRequest, identity: Identity) -> pb.ReleaseResponse:
        self._check_replica(request.replica)
        self._dispatcher.refs.release(identity, request.lease, request.refs)
        if request.abandoned and request.lease:
            received = {call.number: call.payloads_received for call in request.abandoned}
            self._dispatcher.abandon(identity, request.lease, received)
        return pb.ReleaseResponse()

    async def _close_lease(self, request: pb.CloseLeaseRequest, identity: Identity) -> pb.CloseLeaseResponse:
        self._check_replica(request.replica)
        self._dispatcher.refs.close_lease(identity, request.lease)
        return pb.CloseLeaseResponse()

    def _check_replica(self, wanted: str) -> None:
        if wanted and wanted != self._dispatcher.replica:
            raise StaleRef("the lease is with another server, or predates a restart")
