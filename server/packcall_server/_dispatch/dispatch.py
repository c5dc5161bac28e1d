"""The path of every call, whichever service it came by. All of this runs on the server's loop.

call = dispatcher.admit(request)                  # refuses before any memory is taken
try:
    ...                                           # receive the arguments
    reply = await dispatcher.run(call, conversation)
    ...                                           # send the reply
finally:
    dispatcher.finish(call, error)

In place of `run`, a service may set `call.on_outcome` and `start` the call, which takes no task or future.
"""

from __future__ import annotations

import asyncio
import enum
import functools
import secrets
import time
import types
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from packcall._errors import BadArgument, Cancelled, LimitExceeded, PackcallError, Unavailable, copy_error, refused
from packcall._io.waiter import timed_out
from packcall._protocol import names
from packcall._protocol.metadata import metadata_problem
from packcall._values.decode import ValueLimits
from packcall_server._access.identity import Identity, revoked
from packcall_server._dispatch.budget import Budget, Claim
from packcall_server._dispatch.call import GONE, Call, Outcome, Request
from packcall_server._dispatch.callees import Callees
from packcall_server._dispatch.closing import Closer
from packcall_server._dispatch.conversation import Conversation, needs_exchange
from packcall_server._dispatch.deadlocks import refuse_deadlocked
from packcall_server._dispatch.execution import Execution
from packcall_server._dispatch.resources import Resources
from packcall_server._dispatch.vitals import Vitals
from packcall_server._dispatch.waiting import TIMER_RESOLUTION, LatestCalls, Shedder, take_older_place
from packcall_server._jobs.requests import JobRequests
from packcall_server._named.in_calls import NamedValues
from packcall_server._refs.exporter import RefMaker, ResultExporter
from packcall_server._refs.table import LeaseKey, RefTable
from packcall_server._registry.catalog import Catalog
from packcall_server._runners.gates import Gate
from packcall_server._runners.placements import Placements
from packcall_server._settings import Settings
from packcall_server._store.opening import open_blobs

_MOST_TIMED_RUNS = 1_000_000
_LEAST_CLOSE_SECONDS = 5.0
_WATCH_SECONDS = 0.25


class State(enum.Enum):
    STARTING = "starting"
    SERVING = "serving"
    DRAINING = "draining"


# An enum's members are slow to look up.
STARTING, SERVING, DRAINING = State


class Observer(Protocol):
    def call_ended(self, call: Call, label: str | None, error: BaseException | None) -> None:
        """`label` is None if the call named nothing that exists."""

    def rpc_refused(self, reason: str) -> None:
        """An RPC was turned away before anything of it was read, so it has no call."""


class Dispatcher:
    def __init__(self, catalog: Catalog, placements: Placements, settings: Settings, observer: Observer) -> None:
        self.state = State.STARTING
        self.catalog = catalog
        self.settings = settings
        self.calls: set[Call] = set()
        self.budget = Budget(settings)
        self._closer = Closer()
        self.refs = RefTable(settings, self._closer.schedule)
        self.callees = Callees(catalog, placements, self.refs, settings.allow_upload)
        self.limits = ValueLimits(settings.max_depth, settings.max_values, settings.max_rank)
        self.blobs = open_blobs(settings.store)
        self.named = NamedValues(catalog, placements, self.blobs, self.refs, settings.keep_versions, self.limits)
        self._resources = Resources(
            self.budget, self.refs, RefMaker(catalog, placements, self.refs), self.limits, self.named
        )
        self.placements = placements
        self.observer = observer
        self._loop = asyncio.get_running_loop()
        self._at_gates: set[Call] = set()
        self._shedder, self._latest = Shedder(), LatestCalls()
        self.vitals = Vitals(catalog, placements)
        self._on_executed = functools.partial(placements.baton.post, self._executed)
        # Names this run of this server.
        self.replica = secrets.token_hex(8)
        self.jobs = JobRequests(self, self._resources)

    @property
    def is_ready(self) -> bool:
        return self.state is SERVING and not self.vitals.is_stuck

    @property
    def is_draining(self) -> bool:
        return self.state is DRAINING

    def check_serving(self) -> None:
        if self.state is not SERVING:
            raise refused(Unavailable(f"the server is {self.state.value}; the function did not run"), self.state.value)

    def admit(self, request: Request) -> Call:
        if request.job is not None:
            return self.jobs.admit(request, request.job)
        call = Call(request, Claim(self.budget))
        self.calls.add(call)
        try:
            self.check_serving()
            identity = request.identity
            call.callee = self.callees.find(identity, request.function, request.ref, request.lease, call.borrowed)
            if identity.is_limited and not request.is_repeat:
                identity.count_call(call)
            self._check_request(call)
            if request.floors and not call.callee.is_builtin:
                self.named.shelf.check_floors(request.floors)
            call.claim.add(request.size, streamed=request.streamed)
            if request.latest:
                self._latest.add(call)
            elif request.streamed and not request.is_repeat:
                self.check_queue(call)
        except PackcallError as error:
            self.finish(call, error)
            raise
        if request.timeout is not None:
            call.timer = self._loop.call_later(request.timeout + TIMER_RESOLUTION, call.abort, timed_out())
        if request.caller and (caller := self._resources.waiting_calls.get(request.caller)):
            call.callers = (*caller.callers, caller)
        return call

    async def run(self, call: Call, conversation: Conversation) -> tuple[Any, ResultExporter]:
        """Return the sealed reply, and the exporter to pass to `call.mark_sent` when it goes out."""
        done: asyncio.Future[Outcome] = self._loop.create_future()
        call.on_outcome = lambda call, outcome: None if done.done() else done.set_result(outcome)
        self.start(call, conversation)
        outcome = await done
        if isinstance(outcome, PackcallError):
            raise copy_error(outcome)
        return outcome

    def start(self, call: Call, conversation: Conversation) -> None:
        """The arguments have arrived. `call.on_outcome` may be called before this returns."""
        if call.request.job is not None:
            return self.jobs.start(call, conversation)
        try:
            if call._error is not None:
                raise copy_error(call._error)
            if call.callee.routine.is_generator and not conversation.is_duplex:
                raise needs_exchange("a generator's items")
            call.conversation = conversation
            call.received_at = time.perf_counter()
            if call.request.streamed:
                call.claim.end_streaming()
            if call.request.latest:
                self._latest.arrive(call)
            must_wait = self.check_queue(call)
        except PackcallError as error:
            call.settle(copy_error(error))
        else:
            if must_wait:
                self._shedder.add(call)
            self._advance(call)

    def finish(self, call: Call, error: BaseException | None) -> None:
        """The service is done with the call. If its function is still running, it is told to stop."""
        if call.request.job is not None:
            return self.jobs.finish(call, error)
        call.on_outcome = None
        if call.timer is not None:
            call.timer.cancel()
        if call.has_waited:
            self._shedder.remove(call)
        if call.request.latest:
            self._latest.remove(call)
        if self._at_gates:
            self._at_gates.discard(call)
        if (execution := call.execution) is not None and execution.runner.withdraw(execution):
            call.users -= 1
        call.execution = None
        if call.users > 1:
            call.abort(Cancelled(GONE))
        self.observer.call_ended(call, call.callee.label if hasattr(call, "callee") else None, error)
        self._leave(call)

    def abandon(self, caller: Identity, lease: str, payloads_received: Mapping[int, int]) -> None:
        for call in list(self.calls):
            if _lease_of(call) == (caller.name, lease) and call.request.number in payloads_received:
                call.abort(Cancelled("the caller gave the call up"))
        self.refs.release_undelivered(caller, lease, payloads_received)

    def end_revoked_calls(self) -> None:
        for call in [*self.calls, *self.jobs.visits]:
            if call.request.identity.is_revoked and not call.is_detached:
                call.abort(Cancelled(str(revoked())) if call.received_at else revoked())

    async def expire_leases(self) -> None:
        tick = min(1.0, self.settings.lease_seconds / 20)
        while True:
            await asyncio.sleep(tick)
            self.refs.age(tick, {_lease_of(call) for call in self.calls if not call.cancelled})

    async def watch(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Look for what can never end. `on_change` is told when `vitals.is_stuck` changes."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            refuse_deadlocked(self._at_gates, self.calls)
            if self.vitals.check(self.calls):
                await on_change()

    async def close(self, grace_left: float) -> None:
        await self.jobs.table.close(max(grace_left, _LEAST_CLOSE_SECONDS))
        self.named.shelf.close()
        self.refs.close_all()
        deadline = time.monotonic() + max(grace_left, _LEAST_CLOSE_SECONDS)
        await self._closer.finish(deadline - time.monotonic())
        await self.refs.disposer.finish(deadline - time.monotonic())

    def _check_request(self, call: Call) -> None:
        request, callee = call.request, call.callee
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
            self.refs.check_quota(request.identity, size)
            self.refs.check_room(size)

    def check_queue(self, call: Call) -> bool:
        """Return whether it must wait."""
        callee = call.callee
        gate = callee.placement.gate
        must_wait = (
            callee.placement.runner_for(callee.routine).is_full()
            or (gate is not None and gate.is_full())
            or (callee.owner is not None and callee.owner.turn.is_full())
        )
        limit = self.settings.max_queued_calls
        if must_wait and not call.waits_since and len(self._at_gates) + self.placements.backlog() >= limit:
            why = f"the server is busy: {limit} calls are waiting, its --max-queued-calls; try again"
            raise refused(Unavailable(why), names.BUSY)
        return must_wait

    def _advance(self, call: Call) -> None:
        """Through its object's turn and its function's gate, as far as it can go, and then to its runner."""
        callee = call.callee
        for gate in (callee.owner.turn if callee.owner else None, callee.placement.gate):
            if gate is not None and gate not in call.gates and not self._enter(call, gate):
                return
        execution = Execution(self._resources, call, self._on_executed)
        try:
            execution.runner.start_from_loop(execution, callee.routine.forecast.is_quick)
        except RuntimeError as error:
            return call.settle(Unavailable(f"the server cannot start a thread ({error}); lower --threads"))
        call.execution = execution
        call.users += 1
        if call.waits_since:
            take_older_place(call, None)

    def _enter(self, call: Call, gate: Gate) -> bool:
        call.gates.append(gate)
        if gate.try_enter(call):
            return True
        if (entry := gate.join_queue(call)) is None:
            why = "it is busy with a call that is waiting for this very callback"
            call.settle(BadArgument(f"{call.callee.label} would deadlock: {why}"))
        else:
            self._at_gates.add(call)
            entry.add_done_callback(lambda _: self._entered(call))
            if call.waits_since:
                take_older_place(call, gate)
        return False

    def _entered(self, call: Call) -> None:
        if call in self._at_gates and call._error is None:
            self._at_gates.remove(call)
            self._advance(call)

    def _executed(self, call: Call, outcome: Outcome) -> None:
        call.is_running, call.execution = False, None
        # If its service is done with it, this is its end. Otherwise the reply goes first, and the tidying after.
        if call.users == 1:
            return self._leave(call)
        call.users -= 1
        # The caller may have its reply, and call again on another link, before we hear that it was sent.
        call.request.identity.calls.discard(call)
        if call.callee.owner is None and call.gates and not isinstance(outcome, PackcallError):
            call.gates.pop().leave(call)
        call.settle(outcome)

    def _leave(self, call: Call) -> None:
        call.users -= 1
        if call.users:
            return
        call.is_over = True
        self.calls.discard(call)
        call.request.identity.calls.discard(call)
        self._resources.waiting_calls.pop(call.token, None)
        call.claim.close()
        while call.gates:
            call.gates.pop().leave(call)
        while call.exporters:
            call.exporters.pop().take_back()
        self.refs.give_back(call.borrowed)
        # A callback that the function stored keeps the call alive, but must not keep these.
        vars(call).pop("conversation", None)
        vars(call).pop("callee", None)
        if call.pins:
            del call.pins
        call.timer = None


def _lease_of(call: Call) -> LeaseKey:
    return call.request.identity.name, call.request.lease
