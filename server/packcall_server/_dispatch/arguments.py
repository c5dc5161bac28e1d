"""Resolving the refs and callbacks in a call's arguments."""

from __future__ import annotations

import asyncio
import concurrent.futures
import secrets
from typing import Any

from packcall._errors import BadArgument, Cancelled, PackcallError, StaleRef, copy_error
from packcall._protocol.sink import Sink
from packcall._values.decode import Importer
from packcall._values.fields import Fields
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import needs_exchange
from packcall_server._dispatch.resources import Resources
from packcall_server._refs.table import STALE
from packcall_server._runners.pool import wait_for_client
from packcall_server._workers.handles import WorkerFunction, WorkerHandle


class ArgumentImporter(Importer):
    def __init__(self, resources: Resources, call: Call, claim: Claim) -> None:
        self.limits = resources.limits
        self._resources = resources
        self._call = call
        self._claim = claim
        # By id, the dicts that were instances at the caller.
        self.instances: dict[int, object] = {}

    def import_ref(self, ref: pb.Ref) -> Any:
        call = self._call
        if ref.HasField("named"):
            return self._resources.named.argument(call, ref.named)
        entry = self._resources.refs.borrow(call.request.identity, call.request.lease, ref.id, call.borrowed)
        if entry is None:
            raise ValueProblem(STALE, error_class=StaleRef)
        if isinstance(entry.value, WorkerHandle) and not (call.callee.placement.is_remote or call.callee.is_builtin):
            raise ValueProblem(
                f"a {entry.value.type_name} that lives in a worker process", "only calls there can use it", BadArgument
            )
        if isinstance(entry.value, WorkerFunction):
            raise ValueProblem("a function of an uploaded library", "it can only be called", BadArgument)
        call.makers |= entry.makers
        call._in_place.update((id(entry.value), *entry.tensor_ids))
        return entry.value

    def import_callback(self, callback: pb.Callback) -> Callback:
        call = self._call
        if not call.conversation.is_duplex:
            raise needs_exchange("a callback")
        if not call.token:
            call._has_callbacks = True
            call.token = secrets.token_urlsafe(16)
            self._resources.waiting_calls[call.token] = call
        return Callback(self._resources, call, callback.id)

    def import_fields(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        if self._call.callee.is_builtin or self._call.callee.placement.is_remote:
            return Fields(fields)  # It is bound later or elsewhere, so it must carry the mark itself.
        self.instances[id(fields)] = fields
        return fields

    def reserve(self, size: int) -> None:
        self._claim.add(size)


class Callback:
    """A function of the client's. On an event loop, calling it returns an awaitable."""

    def __init__(self, resources: Resources, call: Call, callback_id: int) -> None:
        self._resources = resources
        self._call = call
        self._id = callback_id

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if call.is_over:
            raise Cancelled("this callback's call has ended; a callback is valid only until then")
        if call._error is not None:
            raise copy_error(call._error)
        answer = call.conversation.call_back(self._id, args, kwargs, self._resources.exporter_for(call), call.token)
        if asyncio._get_running_loop() is not None:
            return self._await(answer)
        return self._read(wait_for_client(answer))

    async def _await(self, answer: concurrent.futures.Future[Sink | PackcallError]) -> Any:
        return self._read(await asyncio.wrap_future(answer))

    def _read(self, answer: Sink | PackcallError) -> Any:
        if isinstance(answer, PackcallError):
            raise copy_error(answer)
        claim = Claim(self._resources.budget)
        try:
            return answer.decoder(ArgumentImporter(self._resources, self._call, claim)).only_value("result")
        finally:
            claim.close()

    def __repr__(self) -> str:
        return "<packcall callback>"
