"""Handlers for RPCs that are one message each way: our own, and those of other protocols."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from packcall import _tracing
from packcall._errors import LimitExceeded, PackcallError, ProtocolError
from packcall._protocol import framing
from packcall._protocol.framing import MAX_FRAME_BYTES, M
from packcall_server._access.identity import Identity
from packcall_server._access.tokens import Access
from packcall_server._dispatch.call import Request
from packcall_server._dispatch.conversation import Conversation
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._transports.grpc.auth import header
from packcall_server._transports.grpc.reads import ReadTurns
from packcall_server._transports.grpc.status import Context, rpc_handler, set_status
from packcall_server._transports.streams import Streams

_READ_GRACE_SECONDS = 3.0


def query_handler(
    request_class: type[M], answer: Callable[[M, Identity], Awaitable[Message]], dispatcher: Dispatcher, access: Access
) -> grpc.RpcMethodHandler[Any, Any]:
    """A handler for an RPC that runs no function, and so is answered while starting and draining too."""

    async def handle(context: Context) -> None:
        try:
            identity = access.identify(header(context.invocation_metadata(), "authorization"))
            data = await _read_message(context, MAX_FRAME_BYTES, dispatcher)
            if len(data) > MAX_FRAME_BYTES:
                raise LimitExceeded(f"a message of {len(data)} bytes; the most is {MAX_FRAME_BYTES}")
            response = await answer(framing.parse(request_class, data), identity)
        except PackcallError as error:
            set_status(context, error)
        else:
            await context.write(response.SerializeToString())

    return rpc_handler(handle)


def call_handler(
    prepare: Callable[[bytes], tuple[Request, Conversation]],
    most_bytes: int,
    dispatcher: Dispatcher,
    streams: Streams,
    access: Access,
) -> grpc.RpcMethodHandler[Any, Any]:
    """A handler for an RPC that runs a function. The conversation's `seal` returns the response's bytes."""
    reads = ReadTurns(dispatcher.settings.max_inflight_bytes, most_bytes)

    async def handle(context: Context) -> None:
        headers = context.invocation_metadata() or ()
        try:
            identity = access.identify(header(headers, "authorization"))
            with streams.admitted():
                async with reads.turn():
                    request, conversation = prepare(await _read_message(context, most_bytes, dispatcher))
                request.timeout, request.identity = context.time_remaining(), identity
                request.trace_context = _tracing.context_in(headers)
                await _conduct(request, conversation, context, dispatcher)
        except PackcallError as error:
            set_status(context, error, dispatcher.settings.tracebacks)

    return rpc_handler(handle)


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
