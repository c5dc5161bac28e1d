"""Letting calls in and out, from any thread: rights, quotas and the budget, and then the queue."""

from __future__ import annotations

import asyncio
import enum
import functools
import time
import types
from typing import Protocol

from packcall._errors import BadArgument, Cancelled, LimitExceeded, PackcallError, Unavailable, copy_error, refused
from packcall._protocol import names
from packcall._protocol.metadata import metadata_problem
from packcall_server._dispatch.call import GONE, Call, Outcome, Request
from packcall_server._dispatch.callees import Callees
from packcall_server._dispatch.conversation import Conversation, needs_exchange
from packcall_server._dispatch.execution import Execution
from packcall_server._dispatch.latest import LatestCalls
from packcall_server._dispatch.resources import Resources
from packcall_server._settings import Settings

_MOST_TIMED_RUNS = 1_000_000
# A stream has one call at a time, so --max-streams bounds what calls this small take.
_UNCOUNTED_BYTES = 256


class State(enum.Enum):
    STARTING = "starting"
    SERVING = "serving"
    DRAINING = "draining"


# An enum's members are slow to look up.
STARTING, SERVING, DRAINING = State


class Observer(Protocol):
    """It is called on any thread."""

    wants_every_call: bool

    def call_ended(self, call: Call, label: str | None, error: BaseException | None) -> None:
        """`label` is None if the call named nothing that exists."""

    def rpc_refused(self, reason: str) -> None:
        """An RPC was turned away before anything of it was read, so it has no call."""


class Admission:
    def __init__(self, resources: Resources, callees: Callees, settings: Settings, observer: Observer) -> None:
        self.state = STARTING
        self.calls: set[Call] = set()
        self.resources = resources
        self.queue = resources.queue
        self.loop = asyncio.get_running_loop()
        self._lock = self.queue.lock
        self._callees = callees
        self._observer = observer
        self._latest = LatestCalls(self.queue)
        self._uncounted = min(_UNCOUNTED_BYTES, settings.max_call_bytes, settings.max_inflight_bytes)

    def check_serving(self) -> None:
        if self.state is not SERVING:
            why = f"the server is {self.state.value}; the function did not run"
            raise refused(Unavailable(why), self.state.value)

    def admit(self, request: Request) -> Call:
        """Refuse it, if at all, before its arguments take any memory."""
        call, identity = Call(request, self), request.identity
        # Before the state is read, so that a drain sees each call that has not seen it.
        self.calls.add(call)
        try:
            if self.state is not SERVING:
                self.check_serving()
            call.callee = callee = self._callees.find(
                identity, request.function, request.ref, request.lease, call.borrowed
            )
            call.label = callee.label
            if identity.is_limited and not request.is_repeat:
                with self._lock:
                    identity.count_call(call, self._latest.count_replaced_by(call) if request.latest else 0)
            if not request.is_plain or callee.makes_ref or not 16 <= len(request.lease) <= 128:
                self._check_request(call)
            if request.size > self._uncounted:
                call.claim.add(request.size, streamed=request.streamed)
            if request.latest:
                self._latest.add(call)
            elif request.streamed and not request.is_repeat:
                self.check_queue(call)
        except PackcallError as error:
            self.finish(call, error)
            raise
        return call

    def start(self, call: Call, conversation: Conversation, runs_here: bool = False) -> Execution | None:
        """The arguments have arrived. With `runs_here`, return the execution if it is this thread's to run now."""
        callee = call.callee
        call.conversation, call.run_times = conversation, callee.routine.run_times
        try:
            if callee.routine.is_generator and not conversation.is_duplex:
                raise needs_exchange("a generator's items")
            if call.request.streamed:
                call.claim.end_streaming()
            with self._lock:
                if call.error is not None:
                    raise copy_error(call.error)
                if call.request.latest:
                    self._latest.arrive(call)
                call.received_at = time.perf_counter()
                if not self.queue.enter(call, callee.gates):
                    call.on_entry = functools.partial(self._launch, call)
                elif runs_here and callee.runner.runs_anywhere:
                    return Execution(call, self._executed)
                else:
                    self._launch(call)
        except PackcallError as error:
            call.settle(copy_error(error))
        return None

    def _executed(self, call: Call, outcome: Outcome) -> None:
        with self._lock:
            call.execution = None
            if call.is_wanted:
                # The caller may have its reply, and call again on another link, before we hear that it was sent.
                call.identity.calls.discard(call)
                # A result may borrow its object's memory, so that keeps its turn until it has been sent.
                keeps_turn = call.callee.owner is not None and not isinstance(outcome, PackcallError)
                while call.gates and (call.gates[-1].is_for_threads or not keeps_turn):
                    self.queue.leave(call, call.gates[-1])
            is_wanted = call.is_wanted
        if is_wanted:
            call.settle(outcome)
        else:
            self._release(call)

    def finish(self, call: Call, error: BaseException | None) -> None:
        """The way in is done with the call. If its function is still running, it is told to stop."""
        call.on_outcome = None
        if error is not None or self._observer.wants_every_call:
            self._observer.call_ended(call, call.label or None, error)
        with self._lock:
            call.is_wanted = False
            if call.request.latest:
                self._latest.remove(call)
            if not (is_running := call.execution is not None) and call.waits_at is not None:
                self.queue.step_out(call)
        if is_running:
            call.abort(Cancelled(GONE))
        else:
            self._release(call)

    def check_queue(self, call: Call) -> None:
        self.queue.check_room((*call.callee.gates, call.callee.runner.batch_gate))

    def _check_request(self, call: Call) -> None:
        request, callee, resources = call.request, call.callee, self.resources
        request.check_lease()
        if request.metadata:
            if problem := metadata_problem(request.metadata):
                raise LimitExceeded(problem)
            call.metadata = types.MappingProxyType(dict(request.metadata))
        if request.latest and (request.is_map or not request.lease):
            raise BadArgument("latest needs a lease, and does not go with map")
        if request.is_map or request.time_repeat:
            if callee.routine.is_generator or (request.is_map and request.time_repeat):
                raise BadArgument(f"{callee.label} cannot be {'mapped' if request.is_map else 'timed'} as it streams")
            if request.time_repeat > _MOST_TIMED_RUNS:
                raise LimitExceeded(f"a function can be timed at most {_MOST_TIMED_RUNS} times in one call")
        if request.keep or callee.makes_ref:
            size = request.streamed if callee.label == names.PUT else 0
            resources.refs.check_quota(request.identity, size)
            resources.refs.check_room(size)
        if request.floors and not callee.is_builtin:
            resources.named.check_floors(request.floors, request.identity)
        if request.ref:
            call.order = request.lease, request.ref
        call.add_callers(request.caller)

    def _launch(self, call: Call) -> None:
        execution = Execution(call, self._executed)
        try:
            call.callee.runner.start(execution)
        except RuntimeError as error:
            call.execution = None
            call.abort(Unavailable(f"the server cannot start a thread ({error}); lower --threads"))

    def _release(self, call: Call) -> None:
        """Both its way in and its function are done with it."""
        call.is_over = True
        if call.has_claim:
            call.claim.close()
        if call.gates:
            with self._lock:
                while call.gates:
                    self.queue.leave(call, call.gates[-1])
        for exporter in call.exporters:
            exporter.take_back()
        if call.borrowed:
            self.resources.refs.give_back(call.borrowed)
        call.identity.calls.discard(call)
        self.calls.discard(call)
        # A callback that the function stored keeps the call alive, but must not keep these.
        call.conversation = call.callee = call.on_entry = None  # type: ignore[assignment]
        call.pins = call.named_parts = call.originals = {}
        call.exporters = []
