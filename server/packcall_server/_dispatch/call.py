"""One call's state on the server."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packcall._errors import BadArgument, PackcallError
from packcall._protocol import names
from packcall.v1.exchange_pb2 import JobRequest, OpenIteration, Payload, Timings
from packcall_server._access.identity import ANYONE, Identity
from packcall_server._context import CallContext
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.conversation import Conversation
from packcall_server._named.content import Pinned
from packcall_server._refs.exporter import ResultExporter
from packcall_server._refs.objects import HeldObject
from packcall_server._registry.served import Routine
from packcall_server._runners.gates import Gate, Visitor
from packcall_server._runners.runner import Placement

# An error, or the sealed reply with the exporter to pass to `mark_sent` when it goes out.
Outcome = PackcallError | tuple[Any, ResultExporter]

GONE = "the caller cancelled the call, or is gone"


@dataclass(slots=True)
class Request:
    """What a service knows of a call before its arguments are read."""

    function: str
    # The memory that the arguments take, their size as sent, and how many of their bytes are still to arrive.
    size: int = 0
    wire_size: int = 0
    streamed: int = 0
    identity: Identity = ANYONE
    transport: str = names.GRPC
    # It has the key of an earlier call, so it will run nothing, and needs no place in a quota or a queue.
    is_repeat: bool = False

    # The rest are the fields of packcall.v1.Call.
    ref: str = ""
    lease: str = ""
    timeout: float | None = None
    keep: bool = False
    number: int = 0
    is_map: bool = False
    time_repeat: int = 0
    caller: str = ""
    trace_context: Mapping[str, str] | None = None
    features: Container[str] = ()
    floors: Mapping[str, int] | None = None
    metadata: Mapping[str, str] | None = None
    latest: int = 0
    job: JobRequest | None = None
    reading: Sequence[OpenIteration] = ()
    arguments: Payload | None = None
    shared_memory: str = ""
    release: Sequence[str] = ()
    wants_receipt: bool = False
    logs: bool = False
    on_behalf_of: str = ""

    def check_lease(self) -> None:
        if self.lease and not 16 <= len(self.lease) <= 128:
            raise BadArgument("a lease must be a random secret of 16 to 128 characters")


@dataclass(slots=True)
class Callee:
    # For metrics and traces: never a name that a caller made up.
    label: str
    function: Callable[..., Any]
    routine: Routine
    placement: Placement
    # The object whose turn the call takes.
    owner: HeldObject | None = None
    makes_ref: bool = False
    # Storing or fetching has no effect until its result is out, so a failure to marshal is still a refusal.
    is_builtin: bool = False
    # The names by whose rights it is called, if not by its label.
    makers: frozenset[str] = frozenset()


class Call(CallContext):
    """Lives on the server's loop. Its function's thread reads it, and sets the times."""

    callee: Callee
    conversation: Conversation
    callers: tuple[Visitor, ...] = ()
    # Names this call to the calls that its callbacks make.
    token = ""
    timer: asyncio.TimerHandle | None = None
    is_running = False
    # Set once the function has returned, after which its callbacks are void.
    is_over = False
    bytes_sent = 0
    received_at = started_at = finished_at = 0.0
    # The service's, which is called once.
    on_outcome: Callable[[Call, Outcome], None] | None = None
    # While it may still be waiting for a thread.
    execution: Any = None
    # The versions that it was passed, by name and by the number that it asked for.
    pins: Mapping[tuple[str, int], Pinned] = {}
    # Given when an operator first sees it, unless it is a job's.
    id = ""
    # Whether it goes on without its connection, and without its token.
    is_detached = False
    # The functions that the refs in its arguments came from.
    makers: frozenset[str] = frozenset()
    has_waited = False
    # If it waits in the place of older calls, when the first of those arrived.
    waits_since = 0.0

    def __init__(self, request: Request, claim: Claim) -> None:
        super().__init__(None if request.timeout is None else time.monotonic() + request.timeout)
        self.request = request
        self.claim = claim
        self.admitted_at = time.perf_counter()
        self.blocked_at: list[Gate] = []
        self.gates: list[Gate] = []
        self.borrowed: list[HeldObject] = []
        # Those whose refs are not yet on their way to the caller.
        self.exporters: list[ResultExporter] = []
        self._in_place: set[int] = set()
        # The service and, while it runs, the function. What the call holds is freed when both are done.
        self.users = 1

    @property
    def _timeout(self) -> float | None:
        """That by which it may be dropped. The calls of a map each have their own."""
        return None if self.request.is_map else self.request.timeout

    @property
    def _identity(self) -> Identity:
        return self.request.identity

    def abort(self, error: PackcallError) -> None:
        """Tell the function, and then the service."""
        self._cancel(error)
        if self.on_outcome is not None:
            asyncio.get_running_loop().call_soon(self.settle, error)

    def settle(self, outcome: Outcome) -> None:
        on_outcome, self.on_outcome = self.on_outcome, None
        if on_outcome is not None:
            on_outcome(self, self._error or outcome)

    def write_timings(self, timings: Timings) -> None:
        """Of a call that has failed, as far as it got."""
        moments = self.admitted_at, self.received_at, self.started_at, self.finished_at
        now = time.perf_counter()
        spans = (begin and (end or now) - begin for begin, end in itertools.pairwise(moments))
        timings.receive_seconds, timings.queue_seconds, timings.run_seconds = spans

    def mark_sent(self, exporter: ResultExporter, payload_index: int) -> None:
        """The refs are now the caller's, unless it reports that this payload never arrived."""
        for _, entry in exporter.minted:
            entry.origin = self.request.number, payload_index
            entry.makers = self.makers | (self.callee.makers or {self.callee.label})
        exporter.minted.clear()
        if exporter in self.exporters:
            self.exporters.remove(exporter)
