"""Resolving the refs, callbacks and streams in a call's arguments."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
from typing import Any

from packcall._errors import BadArgument, Cancelled, PackcallError, StaleRef, UnsupportedValue, copy_error
from packcall._protocol.sink import Sink
from packcall._values.decode import Importer
from packcall._values.problems import ValueProblem
from packcall._values.scalars import read_scalars
from packcall.v1 import value_pb2 as pb
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import needs_exchange
from packcall_server._dispatch.streams import StreamArgument
from packcall_server._refs.remote import RemoteFunction, RemoteValue
from packcall_server._refs.table import STALE


class ArgumentImporter(Importer):
    """With a `claim`, it reads what comes later: a callback's result or a stream's items."""

    def __init__(self, call: Call, claim: Claim | None = None) -> None:
        self.limits = call.admission.resources.limits
        self._call = call
        self._claim = claim
        self.in_place = call.in_place

    def import_ref(self, ref: pb.Ref) -> Any:
        call, resources = self._call, self._call.admission.resources
        if ref.HasField("named"):
            return resources.named.argument(call, ref.named, self.reserve, self._claim is not None)
        entry = resources.refs.borrow(call.identity, call.request.lease, ref.id, call.borrowed)
        if entry is None:
            raise ValueProblem(STALE, error_class=StaleRef)
        if isinstance(entry.value, RemoteValue) and not (call.callee.placement.is_remote or call.callee.is_builtin):
            raise ValueProblem(
                f"a {entry.value.type_name} that lives in a worker process", "only calls there can use it", BadArgument
            )
        if isinstance(entry.value, RemoteFunction):
            raise ValueProblem("a function of an uploaded library", "it can only be called", BadArgument)
        call.makers |= entry.makers
        self.in_place.update((id(entry.value), *entry.tensor_ids))
        return entry.value

    def import_callback(self, callback: pb.Callback) -> Callback:
        if not self._call.conversation.is_duplex:
            raise needs_exchange("a callback")
        self._call.has_callbacks = True
        return Callback(self._call, callback.id)

    def import_stream(self, stream: pb.Stream) -> StreamArgument:
        call = self._call
        if self._claim is not None:
            raise ValueProblem("a stream", "only a call's own arguments may hold one", UnsupportedValue)
        if call.request.is_map or call.request.time_repeat or call.callee.is_builtin:
            raise ValueProblem("a stream", "it is read once, so it does not go with map, timer or put", BadArgument)
        if call.callee.runner.batch_gate is not None:
            raise ValueProblem("a stream", f"{call.label} is batched, and a stream cannot be joined", BadArgument)
        return StreamArgument(call, call.conversation.open_stream(stream.id), functools.partial(_read_items, call))

    def reserve(self, size: int) -> None:
        (self._claim or self._call.claim).add(size)


def _read_items(call: Call, sink: Sink, claim: Claim, stream: StreamArgument) -> list[Any]:
    importer = ArgumentImporter(call, claim)
    # An item's refs may be released while the call goes on, and other values then get their ids.
    stream.in_place = importer.in_place = set()
    return read_scalars(sink.payload.values, importer.limits.max_values) or sink.decoder(importer).values(
        sink.payload.values, "item"
    )


class Callback:
    """A function of the client's. On an event loop, calling it returns an awaitable."""

    def __init__(self, call: Call, callback_id: int) -> None:
        self._call = call
        self._id = callback_id

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if call.is_over:
            raise Cancelled("this callback's call has ended; a callback is valid only until then")
        if call.error is not None:
            raise copy_error(call.error)
        answer = call.conversation.call_back(self._id, args, kwargs, call.new_exporter(), call.own_token())
        if asyncio._get_running_loop() is not None:
            return self._await(answer)
        return self._read(call.wait_for_client(answer))

    async def _await(self, answer: concurrent.futures.Future[Sink | PackcallError]) -> Any:
        return self._read(await self._call.await_client(answer))

    def _read(self, answer: Sink | PackcallError | None) -> Any:
        if isinstance(answer, PackcallError):
            raise copy_error(answer)
        assert answer is not None
        if (values := read_scalars(answer.payload.values, 1)) and not answer.size:
            return values[0]
        claim = Claim(self._call.admission.resources.budget)
        try:
            return answer.decoder(ArgumentImporter(self._call, claim)).only_value("result")
        finally:
            claim.close()

    def __repr__(self) -> str:
        return "<packcall callback>"
