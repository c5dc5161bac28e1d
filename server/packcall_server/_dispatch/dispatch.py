"""What every way in uses, and the one sweep that looks after the calls. On the server's loop, a call goes so:

    call = dispatcher.admit(request)                  # refuses before any memory is taken
    try:
        ...                                           # receive the arguments
        reply = await dispatcher.run(call, conversation)
        ...                                           # send the reply
    finally:
        dispatcher.finish(call, error)

A stream takes no task or future: it sets `call.on_outcome`, and uses `call.admission` from any thread.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from packcall._errors import Cancelled, PackcallError, copy_error
from packcall._io.loop import call_soon
from packcall._io.waiter import timed_out
from packcall._values.decode import ValueLimits
from packcall_server._access.identity import Identity, revoked
from packcall_server._dispatch.admission import DRAINING, SERVING, Admission, Observer, State
from packcall_server._dispatch.budget import Budget
from packcall_server._dispatch.call import Call, Outcome, Request
from packcall_server._dispatch.callees import Callees
from packcall_server._dispatch.closing import Closer
from packcall_server._dispatch.conversation import Conversation
from packcall_server._dispatch.health import StuckCheck
from packcall_server._dispatch.resources import Resources
from packcall_server._refs.exporter import RefMaker, ResultExporter
from packcall_server._refs.table import LeaseKey, RefTable
from packcall_server._registry.catalog import Catalog
from packcall_server._runners.placements import Placements
from packcall_server._runners.queue import Entrant
from packcall_server._settings import Settings

__all__ = ["DRAINING", "Dispatcher", "State"]

_SWEEP_SECONDS, _IDLE_SWEEP_SECONDS = 0.02, 0.1
# Credit may be on its way, or another thread about to read.
_LEAST_PAUSE_SECONDS = 0.25


class Jobs(Protocol):
    """Admits the requests that have a `job`. What it returns has it as its `admission`, and only waits."""

    scope: str
    waiting: set[Call]

    def admit(self, request: Request) -> Call: ...


class Dispatcher:
    jobs: Jobs

    def __init__(self, catalog: Catalog, placements: Placements, settings: Settings, observer: Observer) -> None:
        self.catalog = catalog
        self.settings = settings
        self.placements = placements
        self.observer = observer
        # Names this run of this server.
        self.replica = secrets.token_hex(8)
        self.budget = Budget(settings)
        self.limits = ValueLimits(settings.max_depth, settings.max_values, settings.max_rank)
        self._queue = placements.queue
        self._closer = Closer(self._queue)
        self.refs = RefTable(settings, self._closer.schedule)
        self.callees = Callees(catalog, placements, self.refs)
        maker = RefMaker(catalog, placements, self.refs)
        self.resources = Resources(self._queue, self.budget, self.refs, maker, self.limits, settings)
        self.admission = Admission(self.resources, self.callees, settings, observer)
        self.calls = self.admission.calls
        self.check_serving = self.admission.check_serving
        self.stuck_check = StuckCheck(catalog, placements)
        self._loop = asyncio.get_running_loop()

    @property
    def state(self) -> State:
        return self.admission.state

    @property
    def is_stuck(self) -> bool:
        return self.stuck_check.is_stuck

    @property
    def is_ready(self) -> bool:
        return self.state is SERVING and not self.is_stuck

    @property
    def is_draining(self) -> bool:
        return self.state is DRAINING

    def admit(self, request: Request) -> Call:
        return (self.admission if request.job is None else self.jobs).admit(request)

    async def run(self, call: Call, conversation: Conversation) -> tuple[Any, ResultExporter]:
        """Return the sealed reply, and the exporter to pass to `call.mark_sent` when it goes out."""
        done: asyncio.Future[Outcome] = self._loop.create_future()
        call.on_outcome = lambda call, outcome: call_soon(self._loop, _resolve, done, outcome)
        call.admission.start(call, conversation)
        outcome = await done
        if isinstance(outcome, PackcallError):
            raise copy_error(outcome)
        return outcome

    def finish(self, call: Call, error: BaseException | None) -> None:
        call.admission.finish(call, error)

    def abandon(self, caller: Identity, lease: str, payloads_received: Mapping[int, int]) -> None:
        for call in self.calls.copy():
            if _lease_of(call) == (caller.name, lease) and call.request.number in payloads_received:
                call.is_abandoned = True
                call.abort(Cancelled("the caller gave the call up"))
        self.refs.release_undelivered(caller, lease, payloads_received)

    def end_revoked_calls(self) -> None:
        for call in self.calls | self.jobs.waiting:
            if call.identity.is_revoked and not call.is_detached:
                call.abort(revoked())

    def age_leases(self, seconds: float) -> None:
        self.refs.age(seconds, {_lease_of(call) for call in self.calls.copy() if not call.cancelled})

    async def sweep(self) -> None:
        """End the calls that are past their deadlines, would be late, or can never begin."""
        await asyncio.sleep(_SWEEP_SECONDS if self.calls or self.jobs.waiting else _IDLE_SWEEP_SECONDS)
        queue = self._queue
        with queue.lock:
            for gate in {call.waits_at for call in queue.waiting if call.timeout is not None and call.waits_at}:
                queue.shed(gate)
            long_ago = time.perf_counter() - _LEAST_PAUSE_SECONDS
            held_up = (call for call in queue.waiting if call.waits_at and not call.waits_at.is_for_threads)
            if suspects := [call for call in held_up if (call.reading or call.callers) and call.received_at < long_ago]:
                by_number = {(call.request.lease, call.request.number): call for call in self.calls.copy()}
                queue.refuse_deadlocked(suspects, lambda call: _paused_for(call, by_number, long_ago))
        now = time.monotonic()
        for call in self.calls | self.jobs.waiting:
            if call.deadline is not None and call.deadline <= now and call.error is None:
                call.abort(timed_out())

    async def close(self, seconds: float) -> None:
        self.refs.close_all()
        deadline = time.monotonic() + seconds
        await self._closer.finish(deadline - time.monotonic())
        await self.refs.disposer.finish(deadline - time.monotonic())


def _resolve(done: asyncio.Future[Outcome], outcome: Outcome) -> None:
    if not done.done():
        done.set_result(outcome)


def _paused_for(reader: Entrant, calls: Mapping[tuple[str, int], Call], since: float) -> Iterator[Entrant]:
    """The generators that wait for credit which this call's caller will give only once it has ended."""
    if isinstance(reader, Call) and reader.received_at < since:
        for number, credit in {each.number: each.credit for each in reader.reading}.items():
            generator = calls.get((reader.request.lease, number))
            if generator is not None and (execution := generator.execution) and execution.is_paused(since, credit):
                yield generator


def _lease_of(call: Call) -> LeaseKey:
    return call.identity.name, call.request.lease
