"""packcall.v1.PackcallService/Call: one message each way."""

from __future__ import annotations

import secrets
from typing import Any

from packcall._errors import LimitExceeded, undeliverable
from packcall._protocol import framing
from packcall._protocol.framing import MAX_FRAME_BYTES
from packcall._protocol.source import LARGE_TREE_BYTES
from packcall._protocol.tree_size import growth_of
from packcall._values.decode import Decoder, Importer
from packcall._values.encode import Encoder, Exporter
from packcall.v1.exchange_pb2 import JobRequest, Payload, Timings
from packcall.v1.service_pb2 import CallRequest, CallResponse
from packcall_server._dispatch.call import Request
from packcall_server._dispatch.conversation import Conversation, needs_exchange
from packcall_server._refs.exporter import ResultExporter


class UnaryCall(Conversation):
    def __init__(self, message: CallRequest, size: int, lease: str, lease_seconds: float) -> None:
        self.is_large = size > LARGE_TREE_BYTES
        self._message = message
        self._lease = lease
        self._lease_seconds = lease_seconds
        self._exporter: Exporter | None = None

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        payload = Payload(values=self._message.args, keywords=self._message.kwargs)
        del self._message  # It takes far more than the values do.
        return Decoder(payload, {}, importer).arguments()

    def new_reply(self, exporter: Exporter) -> Encoder:
        self._exporter = exporter
        return Encoder(Payload(), exporter, inline_bytes=MAX_FRAME_BYTES)

    def seal(self, reply: Encoder, timings: Timings) -> bytes:
        response = CallResponse(result=reply.payload.values[0], versions=self.versions)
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
    request = Request(message.function, len(data), len(data), ref=message.ref, lease=lease, keep=message.keep)
    request.size += growth_of(message.args, message.kwargs, len(data))
    request.metadata = dict(message.metadata)
    if message.HasField("job"):
        request.job = JobRequest.FromString(message.job.SerializeToString())  # A copy, which lets the message go.
        request.logs = message.logs
    request.floors = message.floors
    return request, UnaryCall(message, len(data), lease, lease_seconds)
