"""What stands in for the connection of a job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from packcall._errors import LimitExceeded, UnsupportedValue, undeliverable
from packcall._values.decode import Importer
from packcall._values.encode import Encoder, Exporter
from packcall.v1.exchange_pb2 import Payload, Timings
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import Conversation
from packcall_server._jobs.arguments import JobImporter, own_part
from packcall_server._jobs.results import Result, memory_of


class JobConversation(Conversation):
    # Called just before the function, which does not run if this raises.
    on_begin: Callable[[], None]

    def __init__(self, most_result_bytes: int, *, begin_blocks: bool) -> None:
        self.is_large = begin_blocks
        self._most_result_bytes = most_result_bytes
        self._arguments: list[tuple[list[Any], dict[str, Any]]] = []

    def take_arguments(self, source: Conversation, call: Call, wants_digest: bool) -> list[str]:
        """Return the digests that equal arguments may have, first the one to record."""
        importer = JobImporter(call)
        marked = source.read_arguments(importer)
        self._arguments = [arguments := importer.unmark(marked)]
        if not wants_digest:
            return [""]
        # A store may have keys whose named scalars counted by value.
        forms = [marked] if arguments is marked else [marked, arguments]
        return [importer.digest([*each, own_part(call.request.ref), call.request.keep]).hex() for each in forms]

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        self.on_begin()
        return self._arguments.pop()

    def new_reply(self, exporter: Exporter) -> Encoder:
        return Encoder(Payload(), exporter)

    def seal(self, reply: Encoder, timings: Timings) -> Result:
        size, most = reply.payload.ByteSize() + memory_of(reply.parts), self._most_result_bytes
        if size > most:
            advice = "raise that, or pass keep=True"
            raise undeliverable(LimitExceeded(f"a result of {size} bytes does not fit --max-job-bytes; {advice}"))
        return Result.of_reply(reply, timings, self.versions)

    def begin_iteration(self) -> None:
        raise no_generators()


def no_generators() -> UnsupportedValue:
    return UnsupportedValue(
        "a job or a keyed call has one result, so it cannot be a generator; return a list, or make a plain call"
    )
