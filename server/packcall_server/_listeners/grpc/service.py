"""packcall.v1.PackcallService: its table of methods, and those that run no function."""

from __future__ import annotations

import asyncio
import functools

import grpc

from packcall._protocol import names
from packcall._protocol.framing import MAX_FRAME_BYTES
from packcall._version import PROTOCOL_VERSION, __version__
from packcall.v1 import service_pb2 as pb
from packcall_server import _engines
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._listeners.grpc.streams import Streams
from packcall_server._listeners.grpc.unary import call_handler, prepare_call, query_handler


class PackcallService:
    def __init__(self, dispatcher: Dispatcher, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._streams = streams

    def handler(self) -> grpc.GenericRpcHandler:
        dispatcher, streams = self._dispatcher, self._streams
        prepare = functools.partial(prepare_call, dispatcher.settings.lease_seconds)
        return grpc.method_handlers_generic_handler(
            names.SERVICE,
            {
                "Call": call_handler(prepare, MAX_FRAME_BYTES, dispatcher, streams),
                "Exchange": grpc.stream_stream_rpc_method_handler(streams.exchange),
                "ListFunctions": query_handler(pb.ListFunctionsRequest, self._list_functions, dispatcher),
                "GetInfo": query_handler(pb.GetInfoRequest, self._get_info, dispatcher),
                "GetStatus": query_handler(pb.GetStatusRequest, self._get_status, dispatcher),
                "RenewLease": query_handler(pb.RenewLeaseRequest, self._renew_lease, dispatcher),
                "Release": query_handler(pb.ReleaseRequest, self._release, dispatcher),
                "CloseLease": query_handler(pb.CloseLeaseRequest, self._close_lease, dispatcher),
            },
        )

    def status(self) -> pb.GetStatusResponse:
        dispatcher, refs = self._dispatcher, self._dispatcher.refs
        calls = dispatcher.calls.copy()
        return pb.GetStatusResponse(
            state=dispatcher.state.value,
            leases=refs.lease_count,
            refs=refs.ref_count,
            stored_bytes=refs.stored_bytes,
            running_calls=sum(call.is_running for call in calls),
            queued_calls=sum(bool(call.received_at and not call.started_at) for call in calls),
            streams=self._streams.count,
            inflight_bytes=dispatcher.budget.used,
        )

    async def _list_functions(self, request: pb.ListFunctionsRequest) -> pb.ListFunctionsResponse:
        functions = self._dispatcher.callees.describe(request.function, request.ref, request.lease)
        return pb.ListFunctionsResponse(functions=functions)

    async def _get_info(self, request: pb.GetInfoRequest) -> pb.GetInfoResponse:
        return pb.GetInfoResponse(
            runtime="packcall",
            version=__version__,
            protocol_version=PROTOCOL_VERSION,
            limits=self._dispatcher.settings.limits(),
            engines=await asyncio.to_thread(_engines.list_engines),
            hooks=self._dispatcher.catalog.hooks(),
            artifacts=self._dispatcher.catalog.artifacts() + self._dispatcher.callees.uploads.artifacts(),
        )

    async def _get_status(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return self.status()

    async def _renew_lease(self, request: pb.RenewLeaseRequest) -> pb.RenewLeaseResponse:
        self._dispatcher.refs.renew(request.lease)
        return pb.RenewLeaseResponse(lease_seconds=self._dispatcher.settings.lease_seconds)

    async def _release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        self._dispatcher.refs.release(request.lease, request.refs)
        if request.abandoned and request.lease:
            self._dispatcher.abandon(request.lease, {call.number: call.payloads_received for call in request.abandoned})
        return pb.ReleaseResponse()

    async def _close_lease(self, request: pb.CloseLeaseRequest) -> pb.CloseLeaseResponse:
        self._dispatcher.refs.close_lease(request.lease)
        return pb.CloseLeaseResponse()
