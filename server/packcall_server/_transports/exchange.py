"""One stream, on either link: turns its connection's events into calls, one after another, and says Goodbye.

Its link has one owner at a time drive it. A call that waits for nothing takes no task and no future.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from packcall._errors import Cancelled, LimitExceeded, PackcallError, ProtocolError, Unavailable, copy_error
from packcall._io.loop import call_soon
from packcall._protocol import failures
from packcall._protocol.connection import UNPLANNED
from packcall._protocol.server import ARRIVED, ServerConnection
from packcall._protocol.sink import Sink
from packcall._protocol.slots import Slots
from packcall._protocol.source import NO_BODY, Source
from packcall.v1 import exchange_pb2 as pb
from packcall_server._access.identity import Identity, revoked
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import GONE, Call, Outcome
from packcall_server._dispatch.dispatch import DRAINING, Dispatcher
from packcall_server._dispatch.execution import Execution
from packcall_server._refs.exporter import NO_REFS
from packcall_server._transports.exchange_call import ExchangeCall, OnSent, read_request
from packcall_server._transports.link import ServerLink
from packcall_server._transports.queries import Queries

# How long a client has to take the Goodbye.
_FAREWELL_SECONDS = 2.0
_RECEIPT = pb.ExchangeResponse(receipt=pb.Receipt()).SerializeToString()


class Exchange:
    def __init__(
        self,
        link: ServerLink,
        hello: pb.Hello,
        identity: Identity,
        dispatcher: Dispatcher,
        mappings: Mapping[str, Slots],
        queries: Queries | None,
    ) -> None:
        """With `queries`, it answers those and refuses calls."""
        self.connection = ServerConnection[OnSent](link.framing, hello, dispatcher.settings.min_upload_rate)
        self.identity = identity
        self.link = link
        self.takes_calls = queries is None
        self.is_in_worker = dispatcher.placements.is_in_worker
        self.loop = asyncio.get_running_loop()
        self.callback_numbers = itertools.count(1)
        # A call that the thread which asked for `runs_here` is to run.
        self.to_run: Execution | None = None
        self._dispatcher = dispatcher
        self._admission = dispatcher.admission
        self._mappings = mappings
        self._queries = queries
        self._current: ExchangeCall | None = None
        # What is done once the body that is due has arrived, and the memory that it has claimed.
        self._on_arrival: Callable[[], object] | None = None
        self._claim: Claim | None = None
        # Nothing is read while a large tree is planned, or a query answered.
        self._is_paused = self._runs_here = False
        self._closes_at: float | None = None

    @property
    def is_idle(self) -> bool:
        return self._current is None

    def on_input(self, runs_here: bool = False) -> None:
        connection, self._runs_here = self.connection, runs_here
        try:
            while not self._is_paused and (event := connection.next_event()) is not None:
                _HANDLERS[event[0]](self, event[1], event[2])
                if connection.sink is None and connection.framing.is_drained:
                    break
        except ProtocolError as error:
            self.end(copy_error(error))
        if connection.has_output:
            self.link.flush()
        if self._admission.state is DRAINING:
            self.end_if_drained()

    def on_output(self) -> None:
        gone = self.connection.gone
        while gone:
            gone.popleft()(True)
        if self._admission.state is DRAINING:
            self.end_if_drained()

    def on_closed(self) -> None:
        self._abandon_call(Cancelled(GONE))
        unsent = self.connection.close()
        self.on_output()
        for on_sent in unsent:
            on_sent(False)

    def tick(self, now: float) -> None:
        if self.identity.is_revoked:  # A lane may have been in its handshake when its token went.
            self.end(revoked())
        if not self.connection.is_open:
            self._closes_at = self._closes_at or now + _FAREWELL_SECONDS
            if now >= self._closes_at:
                self.link.close(False)
        elif not self._is_paused and not self.connection.tick(now):
            rate = self._dispatcher.settings.min_upload_rate
            self.end(LimitExceeded(f"the transfer is slower than --min-upload-rate ({rate} bytes a second)"))
        elif self._admission.state is DRAINING:
            self.end_if_drained()
        if self.connection.has_output:
            self.link.flush()

    def end_if_drained(self) -> None:
        if self.takes_calls and self.connection.is_at_rest:
            self.end(None)

    def end(self, error: PackcallError | None) -> None:
        """Say Goodbye, after `error` if there is one. From here on, no frame is acted on and no call starts."""
        if not self.connection.is_open:
            return
        current = self._current
        if isinstance(error, ProtocolError) and current is not None and not current.call.received_at:
            error.ran = False
        self._abandon_call(error or Cancelled(GONE))
        if error is not None and not isinstance(error, ProtocolError):
            error = current.call.error if current else None
        self.connection.say_goodbye(*(self._failure(error) if error else (b"", NO_BODY)), self.link.close)
        self.link.flush()

    def _start_call(self, header: pb.Call, sink: Sink) -> None:
        request = read_request(header, sink)
        request.identity, request.transport = self.identity, self.link.transport
        slots = self.connection.slots = self._mappings.get(request.shared_memory)
        if request.release:
            self._dispatcher.refs.release(self.identity, request.lease, request.release)
        try:
            if (request.shared_memory and slots is None) or not self.takes_calls:
                why = "the shared mapping is closed" if self.takes_calls else "this lane is for queries"
                raise Unavailable(f"{why}; the function did not run")
            call = (self._admission if request.job is None else self._dispatcher.jobs).admit(request)
        except PackcallError as error:
            sink.discard()
            self._send_failure(error)
            return
        self._current = current = ExchangeCall(call, sink, self)
        call.on_outcome = functools.partial(self.link.post, self._conclude)
        if request.on_behalf_of and self.is_in_worker:
            call.on_behalf_of = request.on_behalf_of
        if request.logs and request.job is None:
            current.send_output()
        if sink.missing:
            if not request.is_map:  # There, a call past a limit fails at its own place.
                sink.limits = self._dispatcher.limits
            self._on_arrival = functools.partial(self._run, current)
        else:
            self._run(current)

    def _run(self, current: ExchangeCall) -> None:
        call = current.call
        if call.request.streamed:
            current.note_planned()
        self.to_run = call.admission.start(call, current, self._runs_here)
        if call.request.wants_receipt and call.request.job is None and self._current is current:
            self.connection.send(_RECEIPT)

    def _conclude(self, call: Call, outcome: Outcome) -> None:
        if (current := self._current) is None or current.call is not call:
            return
        if call.request.reports:
            current.send_report()
        self._let_go_of_call(current)
        if isinstance(outcome, PackcallError):
            call.admission.finish(call, outcome)
            self._send_failure(outcome, call)
            self.link.flush()
        else:
            (frame, source), exporter = outcome
            call.bytes_sent += len(frame) + source.size
            if exporter is not NO_REFS:
                call.mark_sent(exporter, current.payloads_sent)
            # A small reply borrows nothing, so only a drain needs to hear when it has gone.
            waits = source.size or self._admission.state is DRAINING
            self.connection.send(frame, source, functools.partial(_finish, call) if waits else None, is_last=True)
            self.link.flush()
            if not waits:
                call.admission.finish(call, None)

    def _abandon_call(self, error: PackcallError) -> None:
        if (current := self._current) is not None:
            call = current.call
            call.on_outcome = None
            call.abort(error)
            self._let_go_of_call(current)
            call.admission.finish(call, error)

    def _let_go_of_call(self, current: ExchangeCall) -> None:
        self._current = None
        current.end()
        if self._on_arrival is not None:
            self._forget_body(self.connection.sink)

    def _forget_body(self, sink: Sink | None) -> None:
        claim, self._claim, self._on_arrival = self._claim, None, None
        if claim is not None:
            claim.close()
        if sink is not None:
            sink.discard()

    def _send_failure(self, error: PackcallError, call: Call | None = None) -> None:
        self.connection.send(*self._failure(error, call), _ignore, is_last=True)
        if isinstance(error, ProtocolError):
            self.end(None)

    def _failure(self, error: PackcallError, call: Call | None = None) -> tuple[bytes, Source]:
        frame = pb.ExchangeResponse()
        if call is not None:
            call.write_timings(frame.failure.timings)
        source = failures.write_failure(error, frame.failure, self._dispatcher.settings.tracebacks)
        return frame.SerializeToString(), source

    def _plan(self, kind: str, sink: Sink) -> None:
        if sink.is_large:
            self._read_on_after(asyncio.to_thread(_plan, sink), functools.partial(self._planned, sink))
        else:
            self._planned(sink, _plan(sink))

    def _planned(self, sink: Sink, error: PackcallError | None) -> None:
        if isinstance(error, ProtocolError):
            self.end(error)
        elif error is not None or self._on_arrival is None:
            self._forget_body(sink)
            if error is not None and self._current is not None:
                self._current.call.abort(error)

    def _arrive(self, message: object, sink: Sink) -> None:
        on_arrival, self._on_arrival, self._claim = self._on_arrival, None, None
        if on_arrival is not None:
            on_arrival()

    def _take_credit(self, credit: pb.Credit, sink: None) -> None:
        if self._current is not None:
            self._current.add_credit(credit.items, credit.bytes)

    def _start_answer(self, message: pb.CallbackReturn, sink: Sink) -> None:
        current = self._current
        if current is None or not current.is_asking(message.number):
            return sink.discard()

        def deliver(claim: Claim) -> None:
            claim.close()
            has_failed = message.HasField("failure")
            current.answer(message.number, failures.read_failure(message.failure, sink) if has_failed else sink)

        if (error := self._receive(sink, deliver)) is not None:
            current.answer(message.number, error)

    def _start_items(self, message: pb.StreamItems, sink: Sink) -> None:
        if self._current is None or (inbox := self._current.inbox(message.stream)) is None or inbox.error:
            return sink.discard()
        inbox.expect(sink.size, message.end)
        if (error := self._receive(sink, lambda claim: inbox.put(sink, claim, message.end))) is not None:
            inbox.fail(error)

    def _take_reading(self, message: pb.Reading, sink: None) -> None:
        if self._current is not None:
            self._current.call.reading = message.iterations
            self._current.call.add_callers(message.caller)

    def _receive(self, sink: Sink, deliver: Callable[[Claim], None]) -> PackcallError | None:
        """A payload that comes during a call. Return why it is refused, if it is."""
        claim = Claim(self._dispatcher.budget)
        try:
            claim.add(sink.decoded_size, streamed=sink.size)
        except PackcallError as error:
            sink.discard()
            return copy_error(error)
        if sink.missing:
            self._claim, self._on_arrival = claim, functools.partial(deliver, claim)
        else:
            deliver(claim)
        return None

    def _start_query(self, query: pb.Query, sink: None) -> None:
        if self._queries is None:
            raise ProtocolError("a query on a stream that is for calls")
        self._read_on_after(self._queries.answer_frame(query.method, query.request, self.identity), self._send_reply)

    def _send_reply(self, outcome: bytes | PackcallError) -> None:
        if isinstance(outcome, PackcallError):
            self._send_failure(outcome)
        else:
            self.connection.send(
                pb.ExchangeResponse(reply=pb.Reply(response=outcome)).SerializeToString(), is_last=True
            )

    def _read_on_after(self, work: Coroutine[Any, Any, Any], then: Callable[[Any], None]) -> None:
        def resume(done: concurrent.futures.Future[Any]) -> None:
            self._is_paused = False
            if done.cancelled() or done.exception() is not None:
                self.link.close(False)
            elif self.connection.is_open:
                then(done.result())
            self.link.resume_reading()

        self._is_paused = True
        self.link.pause_reading()
        running = asyncio.run_coroutine_threadsafe(work, self.loop)
        running.add_done_callback(functools.partial(call_soon, self.loop, self.link.post, resume))


def _ignore(was_sent: bool) -> None:
    """With any tag, a drain hears that its frame has gone."""


def _finish(call: Call, was_sent: bool) -> None:
    call.admission.finish(call, None if was_sent else Cancelled("the caller is gone"))


def _plan(sink: Sink) -> PackcallError | None:
    try:
        sink.plan()
    except PackcallError as error:
        return copy_error(error)
    except MemoryError:
        return LimitExceeded("the server has no memory for the arguments; lower --max-inflight-bytes")
    return None


_HANDLERS: dict[str, Callable[[Exchange, Any, Any], None]] = {
    "call": Exchange._start_call,
    "callback_return": Exchange._start_answer,
    "credit": Exchange._take_credit,
    "stream_items": Exchange._start_items,
    "reading": Exchange._take_reading,
    "query": Exchange._start_query,
    UNPLANNED: Exchange._plan,
    ARRIVED: Exchange._arrive,
}
