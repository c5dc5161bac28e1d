"""One call's state on the server."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from packcall._errors import BadArgument, Cancelled, DeadlineExceeded, LimitExceeded, PackcallError
from packcall._io.loop import call_soon
from packcall._protocol import names
from packcall._values.encode import Encoder
from packcall.v1.exchange_pb2 import JobRequest, OpenIteration, Payload, Timings
from packcall.v1.value_pb2 import Value
from packcall_server._access.identity import ANYONE, Identity
from packcall_server._context import current_output
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.conversation import Conversation
from packcall_server._hosting import taps
from packcall_server._hosting.output import CallOutput, Send
from packcall_server._refs.exporter import ResultExporter
from packcall_server._refs.objects import HeldObject
from packcall_server._registry.served import Routine
from packcall_server._runners.queue import Entrant, Gate
from packcall_server._runners.runner import Placement, Runner, T

if TYPE_CHECKING:
    from packcall_server._dispatch.execution import Execution
    from packcall_server._dispatch.resources import Resources

# An error, or the sealed reply with the exporter to pass to `mark_sent` when it goes out.
Outcome = PackcallError | tuple[Any, ResultExporter]

GONE = "the caller cancelled the call, or is gone"

_MOST_REPORT_BYTES = 16 << 10
# A thread keeps its place through a brief wait for its client, but once in each slice it lets the line move.
_BRIEF_SECONDS = 0.02
_SLICE_SECONDS = 1.0
_MOST_CALLERS_NAMED = 16


@dataclass(slots=True)
class Request:
    """What a way in knows of a call before its arguments are read."""

    function: str
    # The memory that the arguments take, their size as sent, and how many of their bytes are still to arrive.
    size: int = 0
    wire_size: int = 0
    streamed: int = 0
    identity: Identity = ANYONE
    transport: str = names.GRPC
    # It has the key of an earlier call, so it will run nothing, and needs no place in a quota or a queue.
    is_repeat: bool = False

    # Whether it is known to have none of the fields from `ref` on.
    is_plain: bool = False
    # The rest are the fields of packcall.v1.Call.
    lease: str = ""
    number: int = 0
    features: Container[str] = ()
    shared_memory: str = ""
    timeout: float | None = None
    ref: str = ""
    keep: bool = False
    is_map: bool = False
    time_repeat: int = 0
    caller: str = ""
    trace_context: Mapping[str, str] | None = None
    floors: Mapping[str, int] | None = None
    metadata: Mapping[str, str] | None = None
    latest: int = 0
    job: JobRequest | None = None
    reading: Sequence[OpenIteration] = ()
    release: Sequence[str] = ()
    wants_receipt: bool = False
    logs: bool = False
    reports: bool = False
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
    runner: Runner = field(init=False)
    # Those that its calls pass, in order.
    gates: tuple[Gate, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.runner = self.placement.runner_for(self.routine)
        self.gates = (*([self.owner.turn] if self.owner else ()), *self.placement.gates_for(self.routine))


class Admitter(Protocol):
    """What has admitted a call, and is told of its start and its end. Any thread may tell it."""

    resources: Resources
    loop: asyncio.AbstractEventLoop

    def start(self, call: Call, conversation: Conversation, runs_here: bool = False) -> Execution | None: ...
    def finish(self, call: Call, error: BaseException | None) -> None: ...


class Call(Entrant):
    """What it holds is freed once both its way in and its function are done with it."""

    callee: Callee
    conversation: Conversation
    # Until its way in is done with it.
    is_wanted = True
    # From when it is through the queue until its function has returned.
    execution: Execution | None = None
    # The way in's. It may be called on any thread, and for a second outcome, which is to be ignored.
    on_outcome: Callable[[Call, Outcome], None] | None = None
    # The thread that holds its place.
    thread = 0
    # Names this call to those that it waits for.
    token = ""
    bytes_sent = nested_calls = 0
    finished_at = 0.0
    last_report: Value | None = None
    # What keeps the versions that it was passed.
    pins: Mapping[Any, Any] = {}
    # Given when an operator first sees it, unless it is a job's.
    id = ""
    # Whether it goes on without its connection, and without its token.
    is_detached = False
    # The functions that the refs in its arguments came from.
    makers: frozenset[str] = frozenset()
    has_claim = is_abandoned = False
    _slice_ends = 0.0

    def __init__(self, request: Request, admission: Admitter) -> None:
        self.request, self.admission, self.identity = request, admission, request.identity
        self.admitted_at = time.perf_counter()
        self.on_cancel, self.gates = [], []
        self.borrowed: list[HeldObject] = []
        # Those whose refs are not yet on their way to the caller.
        self.exporters: list[ResultExporter] = []
        self.in_place: set[int] = set()
        self.reading = request.reading
        if request.timeout is not None:
            self.deadline = time.monotonic() + request.timeout
            # The calls of a map each have their own.
            self.timeout = None if request.is_map else request.timeout

    @property
    def claim(self) -> Claim:
        if not self.has_claim:
            self._claim, self.has_claim = Claim(self.admission.resources.budget), True
            if self.is_over:  # Nobody else would close it.
                self._claim.close()
        return self._claim

    def reserve(self, size: int) -> None:
        self.claim.add(size)

    def abort(self, error: PackcallError) -> None:
        """Tell the function, and then the way in. One that has not begun looks for this first, and never will.

        To one that may have, a refusal becomes Cancelled.
        """
        with self.admission.resources.queue.lock:
            if self.error is not None:
                return
            self.error = Cancelled(str(error)) if error.ran is False else error
            if not (self.has_run and self.received_at):
                self.error = error
            if not self.has_run and isinstance(error, Cancelled | DeadlineExceeded):
                error.ran = False
        for action in self.on_cancel.copy():
            action()
        call_soon(self.admission.loop, self.settle, error)

    def settle(self, outcome: Outcome) -> None:
        if (on_outcome := self.on_outcome) is not None:
            on_outcome(self, self.error or outcome)

    def new_exporter(self) -> ResultExporter:
        callee, maker = self.callee, self.admission.resources.ref_maker
        exporter = ResultExporter(maker, self.identity, self.request.lease, callee.placement, callee.owner)
        self.exporters.append(exporter)
        return exporter

    def own_token(self) -> str:
        if not self.token:
            self.token = token = secrets.token_urlsafe(16)
            self.admission.resources.waiting_calls[token] = self
        return self.token

    def add_callers(self, tokens: str) -> None:
        for token in tokens.split():
            if (caller := self.admission.resources.waiting_calls.get(token)) is not None:
                self.callers = tuple({*self.callers, *caller.callers, caller})

    def tokens(self) -> list[str]:
        """Only a call that holds a turn or a slot can be in another's way."""
        holds_gate = self.runs_in is not None or any(not gate.is_for_threads for gate in self.gates)
        return [*self.request.caller.split()[-_MOST_CALLERS_NAMED:], *([self.own_token()] if holds_gate else [])]

    def report(self, fields: dict[str, Any]) -> None:
        encoder = Encoder(Payload())
        encoder.add(fields, "report")
        if encoder.body_size or encoder.payload.ByteSize() > _MOST_REPORT_BYTES:
            raise LimitExceeded(f"a report takes at most {_MOST_REPORT_BYTES} bytes")
        if not self.is_over and (conversation := self.conversation) is not None:
            self.last_report = encoder.payload.values[0]
            conversation.report(fields)

    def capture_output(self, send: Send) -> None:
        settings = self.admission.resources.settings
        self.output = CallOutput(send, has_tracebacks=settings.tracebacks, is_on=settings.call_logs)
        taps.install(current_output)

    def named(self, name: str) -> Any:
        return self.admission.resources.named.for_function(self, name)

    @contextlib.contextmanager
    def stepping_aside(self, is_first: bool = True) -> Iterator[None]:
        is_own = self.thread == threading.get_ident() and not (self.is_over or self.is_in_forked_child)
        if not (is_own and self.gates and (gate := self.gates[-1]).is_for_threads):
            yield
            return
        queue = self.admission.resources.queue
        with queue.lock:
            queue.leave(self, gate)
        try:
            yield
        finally:
            queue.come_back(self, gate, is_first=is_first)
            self._slice_ends = 0.0

    def count_nested(self, change: int) -> None:
        """Its function may wait for calls on a loop in ways that we cannot see. So there is a place more meanwhile."""
        queue = self.admission.resources.queue
        with queue.lock:
            before, self.nested_calls = self.nested_calls, 0 if self.is_over else self.nested_calls + change
            if (
                bool(before) != bool(self.nested_calls)
                and (gate := self.callee.placement.threads)
                and gate in self.callee.gates
            ):
                gate.places += -1 if before else 1
                queue.let_in(gate)

    def wait_for_client(self, signal: concurrent.futures.Future[T] | None) -> T | None:
        """Wait for what a generator, a stream or a callback needs, which may come at once or never, many times."""
        now = time.monotonic()
        self._slice_ends = self._slice_ends or now + _SLICE_SECONDS
        if now < self._slice_ends:
            if signal is None:
                return None
            if signal.done() or self.conversation.attend(signal, _BRIEF_SECONDS):
                return signal.result()
        elif signal is not None:
            self.conversation.attend(signal, 0)
        with self.stepping_aside(is_first=False):
            self._slice_ends = 0.0
            return None if signal is None else signal.result()

    async def await_client(self, signal: concurrent.futures.Future[T] | None) -> T | None:
        if signal is None:
            return None
        self.conversation.attend(signal, 0)
        return await asyncio.wrap_future(signal)

    def write_timings(self, timings: Timings) -> None:
        """As far as it has got."""
        now = time.perf_counter()
        timings.receive_seconds = (self.received_at or now) - self.admitted_at
        timings.queue_seconds = self.received_at and (self.started_at or now) - self.received_at
        timings.run_seconds = self.started_at and (self.finished_at or now) - self.started_at

    def mark_sent(self, exporter: ResultExporter, payload_index: int) -> None:
        """The refs are now the caller's, unless it reports that this payload never arrived."""
        for _, entry in exporter.minted:
            entry.origin = self.request.number, payload_index
            entry.makers = self.makers | (self.callee.makers or {self.label})
        # That report may have come just now, and found no origin.
        if not self.is_abandoned and exporter in self.exporters:
            exporter.minted.clear()
            self.exporters.remove(exporter)
