"""Calls that are one message each way: our own `Call`, and what other protocols build on."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from packcall._errors import LimitExceeded, PackcallError, ProtocolError, undeliverable
from packcall._protocol import framing
from packcall._protocol.framing import MAX_FRAME_BYTES, M
from packcall._protocol.source import LARGE_TREE_BYTES
from packcall._values.decode import Decoder, Importer
from packcall._values.encode import Encoder, Exporter
from packcall.v1.exchange_pb2 import Payload, Timings
from packcall.v1.service_pb2 import CallRequest, CallResponse
from packcall_server._dispatch.call import Request
from packcall_server._dispatch.conversation import Conversation, needs_exchange
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._listeners.grpc.status import Context, set_status
from packcall_server._listeners.grpc.streams import Streams
from packcall_server._refs.exporter import ResultExporter

_READ_GRACE_SECONDS = 3.0


def query_handler(
    request_class: type[M], answer: Callable[[M], Awaitable[Message]], dispatcher: Dispatcher
) -> grpc.RpcMethodHandler[Any, Any]:
    """A handler for an RPC that runs no function, and so is answered while starting and draining too."""

    async def handle(requests: object, context: Context) -> None:
        try:
            data = await _read_message(context, MAX_FRAME_BYTES, dispatcher)
            if len(data) > MAX_FRAME_BYTES:
                raise LimitExceeded(f"a message of {len(data)} bytes; the most is {MAX_FRAME_BYTES}")
            response = await answer(framing.parse(request_class, data))
        except PackcallError as error:
            set_status(context, error)
        else:
            await context.write(response.SerializeToString())

    return grpc.stream_stream_rpc_method_handler(handle)


def call_handler(
    prepare: Callable[[bytes], tuple[Request, Conversation]], most_bytes: int, dispatcher: Dispatcher, streams: Streams
) -> grpc.RpcMethodHandler[Any, Any]:
    """A handler for an RPC that runs a function. The conversation's `seal` returns the response's bytes.

    On the wire a streaming handler is the same as a unary one, but it can refuse before gRPC has read the message.
    """

    async def handle(requests: object, context: Context) -> None:
        try:
            with streams.admitted():
                request, conversation = prepare(await _read_message(context, most_bytes, dispatcher))
                request.timeout = context.time_remaining()
                headers = context.invocation_metadata() or ()
                request.trace_context = {
                    key: str(value) for key, value in headers if key in ("traceparent", "tracestate")
                }
                await _conduct(request, conversation, context, dispatcher)
        except PackcallError as error:
            set_status(context, error, dispatcher.settings.tracebacks)

    return grpc.stream_stream_rpc_method_handler(handle)


async def _read_message(context: Context, most_bytes: int, dispatcher: Dispatcher) -> bytes:
    rate = dispatcher.settings.min_upload_rate
    try:
        data = await asyncio.wait_for(context.read(), _READ_GRACE_SECONDS + most_bytes / rate)
    except asyncio.TimeoutError:
        raise LimitExceeded(f"the request is slower than --min-upload-rate ({rate} bytes a second)") from None
    if not isinstance(data, bytes):
        raise ProtocolError("a request with no message")
    return data


async def _conduct(request: Request, conversation: Conversation, context: Context, dispatcher: Dispatcher) -> None:
    call = dispatcher.admit(request)
    try:
        response, exporter = await dispatcher.run(call, conversation)
        await context.write(response)
    except BaseException as error:
        dispatcher.finish(call, error)
        raise
    call.bytes_sent = len(response)
    call.mark_sent(exporter, 0)
    dispatcher.finish(call, None)


class UnaryCall(Conversation):
    def __init__(self, message: CallRequest, size: int, lease: str, lease_seconds: float) -> None:
        self.is_large = size > LARGE_TREE_BYTES
        self._message = message
        self._lease = lease
        self._lease_seconds = lease_seconds
        self._exporter: Exporter | None = None

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        return Decoder(Payload(values=self._message.args, keywords=self._message.kwargs), {}, importer).arguments()

    def new_reply(self, exporter: Exporter) -> Encoder:
        self._exporter = exporter
        return Encoder(Payload(), exporter, inline_bytes=MAX_FRAME_BYTES)

    def seal(self, reply: Encoder, timings: Timings) -> bytes:
        response = CallResponse(result=reply.payload.values[0])
        if isinstance(self._exporter, ResultExporter) and self._exporter.minted:
            response.lease, response.lease_seconds = self._lease, self._lease_seconds
        data = response.SerializeToString()
        if reply.body_size or len(data) > MAX_FRAME_BYTES:
            raise undeliverable(needs_exchange(f"a result of {reply.body_size + len(data)} bytes, over 4 MiB"))
        return data


def prepare_call(lease_seconds: float, data: bytes) -> tuple[Request, Conversation]:
    if len(data) > MAX_FRAME_BYTES:
        raise LimitExceeded(str(needs_exchange(f"a request of {len(data)} bytes, over 4 MiB")))
    message = framing.parse(CallRequest, data)
    lease = message.lease or secrets.token_urlsafe(16)
    request = Request(message.function, message.ref, lease, keep=message.keep, size=len(data), wire_size=len(data))
    return request, UnaryCall(message, len(data), lease, lease_seconds)
