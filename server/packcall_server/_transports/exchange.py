"""One stream, on either link: turns its connection's events into calls, one after another, and says Goodbye.

All of it runs on the server's loop, in callbacks. A call that waits for nothing takes no task and no future.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from packcall._errors import Cancelled, LimitExceeded, PackcallError, ProtocolError, Unavailable, copy_error
from packcall._protocol import failures
from packcall._protocol.connection import UNPLANNED
from packcall._protocol.framing import Framing
from packcall._protocol.server import ARRIVED, ServerConnection
from packcall._protocol.sink import Sink
from packcall._protocol.slots import Slots
from packcall._protocol.source import NO_BODY, Source
from packcall.v1 import exchange_pb2 as pb
from packcall_server._access.identity import Identity
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import GONE, Call, Outcome
from packcall_server._dispatch.dispatch import DRAINING, Dispatcher
from packcall_server._transports.exchange_call import ExchangeCall, OnSent
from packcall_server._transports.exchange_request import read_request
from packcall_server._transports.queries import Queries

_FAREWELL_SECONDS = 2.0
_RECEIPT = pb.ExchangeResponse(receipt=pb.Receipt()).SerializeToString()


class ServerLink(Protocol):
    """It calls the exchange's `on_input` when it has received, and `on_output` when a tagged payload has gone."""

    @property
    def transport(self) -> str: ...

    @property
    def framing(self) -> Framing: ...

    def flush(self) -> None:
        """Write what the connection has, now or as soon as can be."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def close(self, is_orderly: bool) -> None:
        """If orderly, all has been written, and the link may wait for the client to close first."""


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
        self.transport = link.transport
        self.takes_calls = queries is None
        self.loop = asyncio.get_running_loop()
        self.callback_numbers = itertools.count(1)
        self._link = link
        self._dispatcher = dispatcher
        self._mappings = mappings
        self._queries = queries
        self._current: ExchangeCall | None = None
        self._on_arrival: Callable[[], object] | None = None
        self._answer_claim = Claim(dispatcher.budget)
        # Work that nothing is read during: planning a large tree, or answering a query.
        self._errand: asyncio.Future[Any] | None = None
        self._farewell: asyncio.TimerHandle | None = None

    def on_input(self) -> None:
        connection = self.connection
        try:
            while self._errand is None and (event := connection.next_event()) is not None:
                _HANDLERS[event[0]](self, event[1], event[2])
                if connection.sink is None and connection.framing.is_drained:
                    break
        except ProtocolError as error:
            self.end(copy_error(error))
        if connection.has_output:
            self._link.flush()
        if self._dispatcher.state is DRAINING:
            self.end_if_drained()

    def on_output(self) -> None:
        gone = self.connection.gone
        while gone:
            gone.popleft()(True)
        if self._dispatcher.state is DRAINING:
            self.end_if_drained()

    def on_closed(self) -> None:
        self._abandon_call(Cancelled(GONE))
        unsent = self.connection.close()
        self.on_output()
        for on_sent in unsent:
            on_sent(False)
        if self._farewell is not None:
            self._farewell.cancel()

    def tick(self, now: float) -> None:
        if self._errand is None and not self.connection.tick(now):
            rate = self._dispatcher.settings.min_upload_rate
            self.end(LimitExceeded(f"the transfer is slower than --min-upload-rate ({rate} bytes a second)"))
        elif self.connection.has_output:
            self._link.flush()

    def send(self, frame: bytes, source: Source, on_sent: OnSent | None) -> None:
        self.connection.send(frame, source, on_sent)
        self._link.flush()

    def end_if_drained(self) -> None:
        if self.takes_calls and self.connection.is_at_rest:
            self.end(None)

    def end(self, error: PackcallError | None) -> None:
        """Say Goodbye, after `error` if there is one. From here on, no frame is acted on and no call starts."""
        if not self.connection.is_open:
            return
        if error is not None and not isinstance(error, ProtocolError):
            error = _truthfully(error, self._current.call) if self._current else None
        self._abandon_call(error or Cancelled(GONE))
        self.connection.say_goodbye(*(self._failure(error) if error else (b"", NO_BODY)), self._link.close)
        self._farewell = self.loop.call_later(_FAREWELL_SECONDS, self._link.close, False)
        self._link.flush()

    def _start_call(self, header: pb.Call, sink: Sink) -> None:
        request = read_request(header, sink)
        request.identity, request.transport = self.identity, self.transport
        slots = self.connection.slots = self._mappings.get(request.shared_memory)
        if request.release:
            self._dispatcher.refs.release(self.identity, request.lease, request.release)
        try:
            if (request.shared_memory and slots is None) or not self.takes_calls:
                why = "the shared mapping is closed" if self.takes_calls else "this lane is for queries"
                raise Unavailable(f"{why}; the function did not run")
            call = self._dispatcher.admit(request)
        except PackcallError as error:
            sink.discard()
            self._send_failure(error)
            return
        self._current = current = ExchangeCall(call, sink, self)
        call.on_outcome = self._conclude
        if request.on_behalf_of and self._dispatcher.placements.is_in_worker:
            call._on_behalf_of = request.on_behalf_of
        if request.logs:
            current.send_output(self._dispatcher.settings)
        if sink.missing:
            if not request.is_map:  # There, a call past a limit fails at its own place.
                sink.limits = self._dispatcher.limits
            self._on_arrival = functools.partial(self._run, current)
        else:
            self._run(current)

    def _run(self, current: ExchangeCall) -> None:
        request = current.call.request
        self._dispatcher.start(current.call, current)
        if request.wants_receipt and request.job is None and self._current is current:
            self.connection.send(_RECEIPT)

    def _conclude(self, call: Call, outcome: Outcome) -> None:
        current = self._let_go_of_call()
        if isinstance(outcome, PackcallError):
            self._dispatcher.finish(call, outcome)
            self._send_failure(outcome, call)
        else:
            (frame, source), exporter = outcome
            current.count_payload(exporter, len(frame) + source.size)
            self.connection.send_last(frame, source, functools.partial(self._finish, call))
        self._link.flush()

    def _finish(self, call: Call, was_sent: bool) -> None:
        self._dispatcher.finish(call, None if was_sent else Cancelled("the caller is gone"))

    def _abandon_call(self, error: PackcallError) -> None:
        if self._current is not None:
            call = self._current.call
            call.on_outcome = None
            call.abort(error)
            self._let_go_of_call()
            self._dispatcher.finish(call, error)

    def _let_go_of_call(self) -> ExchangeCall:
        current, self._current = self._current, None
        assert current is not None
        current.end()
        if self._on_arrival is not None:
            self._on_arrival = None
            self._answer_claim.close()
            if self.connection.sink is not None:
                self.connection.sink.discard()
        return current

    def _send_failure(self, error: PackcallError, call: Call | None = None) -> None:
        self.connection.send_last(*self._failure(error, call))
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
            self._read_on_after(self.loop.run_in_executor(None, _plan, sink), functools.partial(self._planned, sink))
        else:
            self._planned(sink, _plan(sink))

    def _planned(self, sink: Sink, error: PackcallError | None) -> None:
        if isinstance(error, ProtocolError):
            self.end(error)
        elif error is not None or self._on_arrival is None:
            sink.discard()
            self._on_arrival = None
            self._answer_claim.close()
            if error is not None and self._current is not None:
                self._current.call.abort(_truthfully(error, self._current.call))

    def _arrive(self, message: object, sink: Sink) -> None:
        on_arrival, self._on_arrival = self._on_arrival, None
        if on_arrival is not None:
            on_arrival()

    def _take_credit(self, credit: pb.Credit, sink: None) -> None:
        if self._current is not None:
            self._current.add_credit(credit.items, credit.bytes)

    def _start_answer(self, message: pb.CallbackReturn, sink: Sink) -> None:
        current = self._current
        if current is None or not current.is_asking(message.number):
            return sink.discard()
        try:
            self._answer_claim.add(sink.decoded_size, streamed=sink.size)
        except PackcallError as error:
            sink.discard()
            return current.answer(message.number, copy_error(error))

        def deliver() -> None:
            self._answer_claim.close()
            has_failed = message.HasField("failure")
            current.answer(message.number, failures.read_failure(message.failure, sink) if has_failed else sink)

        if sink.missing:
            self._on_arrival = deliver
        else:
            deliver()

    def _start_query(self, query: pb.Query, sink: None) -> None:
        if self._queries is None:
            raise ProtocolError("a query on a stream that is for calls")
        answering = self._queries.answer_frame(query.method, query.request, self.identity)
        self._read_on_after(self.loop.create_task(answering), self._send_reply)

    def _send_reply(self, outcome: bytes | PackcallError) -> None:
        if isinstance(outcome, PackcallError):
            self._send_failure(outcome)
        else:
            self.connection.send_last(pb.ExchangeResponse(reply=pb.Reply(response=outcome)).SerializeToString())

    def _read_on_after(self, errand: asyncio.Future[Any], then: Callable[[Any], None]) -> None:
        def resume(errand: asyncio.Future[Any]) -> None:
            self._errand = None
            if errand.cancelled() or errand.exception() is not None:
                self._link.close(False)
            elif self.connection.is_open:
                then(errand.result())
            self._link.resume_reading()

        self._errand = errand
        self._link.pause_reading()
        errand.add_done_callback(resume)


def _truthfully(refusal: PackcallError, call: Call) -> PackcallError:
    """Only a call that has not begun may be told that it did not run."""
    return Cancelled(str(refusal)) if call.received_at else refusal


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
    "query": Exchange._start_query,
    UNPLANNED: Exchange._plan,
    ARRIVED: Exchange._arrive,
}
