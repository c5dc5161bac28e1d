"""One call, from its arguments to its last frame."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from packcall import _tracing
from packcall._calls.core import ClientCore, Waiter, waiting_call
from packcall._calls.destination import Destination
from packcall._calls.handles import ArgumentExporter, Handle, ResultImporter
from packcall._calls.options import CallStats, Options
from packcall._calls.progress import ProgressReporter
from packcall._cluster.replica import Replica
from packcall._errors import PackcallError, ProtocolError, Unavailable, capture, fresh, undeliverable
from packcall._io.stream import EVENT_BYTES, Exchange, Stream
from packcall._io.waiter import Mailbox, timed_out
from packcall._protocol import failures, names
from packcall._protocol.sink import Sink
from packcall._protocol.source import NO_BODY, Source
from packcall._values import elements
from packcall._values.decode import Decoder
from packcall._values.encode import Encoder
from packcall._values.problems import ValueProblem
from packcall.v1.exchange_pb2 import CallbackCall, ExchangeRequest, Timings

_MOST_REPLICAS_TRIED = 8


class Target(NamedTuple):
    """A function by its name, a method by its name and object, or a function ref alone."""

    name: str
    handle: Handle | None = None


class Call:
    """Fill `encoder`, `start`, then `receive` to the end. Always `close`."""

    timings: Timings | None = None
    _source = NO_BODY
    _held: tuple[Replica, Stream, Exchange] | None = None
    _tried: tuple[Replica, ...] = ()
    _payloads_received = 0
    _is_answered = False
    _is_read_to_the_end = False
    _progress: ProgressReporter | None = None
    _destination: Destination | None = None
    _span: Any = None

    def __init__(
        self, core: ClientCore, waiter: Waiter, target: Target, options: Options, deadline: float | None
    ) -> None:
        self.waiter = waiter
        self.deadline = deadline
        self._core = core
        self._options = options
        self._started_at = time.perf_counter()
        self._running_callbacks: dict[int, Callable[[], object] | None] = {}
        self._frame = ExchangeRequest()
        self.header = header = self._frame.call
        self.exporter = ArgumentExporter(core)
        try:
            header.function = elements.utf8(target.name).decode()
            if target.handle is not None:
                header.ref = self.exporter.use(target.handle)
        except ValueProblem as problem:
            raise problem.at("the function") from None
        header.features.append(names.FIRST_CHUNK)
        header.keep = options.keep
        header.time_repeat = options.time_repeat
        header.caller = waiting_call.get()
        self.encoder = Encoder(header.arguments, self.exporter)
        if options.out is not None:
            self._destination = Destination(options.out)
        if options.progress:
            self._progress = ProgressReporter(options.progress)

    async def start(self) -> None:
        self._core.session.check_usable()
        self._source = Source(self.encoder)
        if _tracing.is_active():
            self._span = _tracing.start_client_span(self.header.function, self.header.trace_context)
        await self._send()

    async def receive(self) -> tuple[str, Sink]:
        """Wait for an iteration, items or the result, serving callbacks meanwhile. Raise what the call failed with."""
        while True:
            assert self._held is not None
            exchange = self._held[2]
            kind, message, sink = await self.waiter.next_event(exchange.mailbox, self.deadline)
            if kind == "progress":
                assert self._progress is not None
                self._progress.update(*message)
            elif kind == "broken":
                await self._retry_or_raise(message)
            elif kind == "failure":
                self._is_read_to_the_end = True
                await self._retry_or_raise(failures.read_failure(message, sink))
            else:
                self._is_answered = True
                exchange.consumed += sink.decoded_size + EVENT_BYTES
                if kind != "callback_call":
                    self.timings = message.timings if kind == "result" else None
                    return kind, sink
                await self._start_callback(message, sink)

    @property
    def round_trip(self) -> float:
        """The seconds until its last frame came, however much later that was read."""
        assert self._held is not None
        return self._held[2].ended_at - self._started_at

    def is_ready(self) -> bool:
        return self._held is not None and not self._held[2].mailbox.events.empty()

    async def decode(self, sink: Sink, read: Callable[[Decoder], Any]) -> Any:
        """Build values that the function has produced. Failing here does not mean that it did not run."""
        assert self._held is not None
        decoder = sink.decoder(ResultImporter(self._core, self._held[0]))
        try:
            value = await self.waiter.offload(lambda: read(decoder)) if sink.is_large else read(decoder)
        except ProtocolError:
            raise
        except PackcallError as error:
            raise undeliverable(error) from None
        self._payloads_received += 1
        return value

    async def decode_result(self, sink: Sink) -> Any:
        result = await self.decode(sink, _only_result)
        return result if self._destination is None else self._destination.fill(result)

    def interrupt(self, error: PackcallError) -> None:
        """Make `receive` raise. This alone is safe from another thread."""
        if (held := self._held) is not None:
            held[2].mailbox.put(("broken", error, None))

    def grant(self, items: int) -> None:
        assert self._held is not None
        frame = ExchangeRequest()
        frame.credit.items = items
        self._held[1].send(frame.SerializeToString())

    def succeed(self) -> None:
        assert self._held is not None and self.timings is not None
        exchange, timings = self._held[2], self.timings
        self.close(None)
        if self._options.on_stats is not None:
            total = time.perf_counter() - self._started_at
            transfer = max(0.0, total - timings.queue_seconds - timings.run_seconds)
            self._options.on_stats(
                CallStats(
                    exchange.bytes_sent,
                    exchange.bytes_received,
                    transfer,
                    timings.queue_seconds,
                    timings.run_seconds,
                    total,
                )
            )

    def close(self, error: BaseException | None) -> None:
        """Let the stream go. With an error, that cancels whatever is still running."""
        if self._held is not None:
            if error is not None and not self._is_read_to_the_end:
                self._held[0].lease.abandon(self.header.number, self._payloads_received)
            self._let_go()
        while self._running_callbacks:
            if cancel := self._running_callbacks.popitem()[1]:
                cancel()
        if self._progress is not None:
            self._progress.close()
        if self._span is not None:
            span, self._span = self._span, None
            _tracing.end_span(span, error)

    async def _send(self) -> None:
        session, header, owner = self._core.session, self.header, self.exporter.owner
        cluster = session.cluster
        while self._held is None:
            self._time_left()
            # Stored values go to one replica, so that they can be used together.
            replica, stream = cluster.take_warm(
                owner, self._tried, home=header.function in (names.PUT, names.LOAD_LIBRARY)
            )
            if replica is None or stream is None:
                replica, stream = await cluster.open(
                    replica, owner is not None, self._tried, self.waiter.next_event, self.deadline
                )
            destination = self._destination.bytes_for if self._destination else None
            exchange = Exchange(Mailbox(), self._progress is not None, destination)
            self._held, self._is_read_to_the_end = (replica, stream, exchange), False
            header.number = next(session.call_numbers)
            header.lease = replica.lease.id
            if replica.lease.just_dropped or header.release:
                header.release[:] = replica.lease.take_just_dropped()
            header.timeout_seconds = self._time_left()
            slots = replica.slots
            header.shared_memory = slots.name if slots else ""
            frame = self._frame.SerializeToString()
            if not stream.begin(exchange, frame, self._source, slots):
                self._let_go()

    def _time_left(self) -> float:
        if self.deadline is None:
            return 0.0
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise timed_out()
        return left

    def _let_go(self) -> None:
        assert self._held is not None
        (replica, stream, _), self._held = self._held, None
        self._core.session.cluster.give_back(replica, stream if stream.finish() else None)

    async def _retry_or_raise(self, error: PackcallError) -> None:
        """Only a call that never ran goes again, and only to another replica."""
        assert self._held is not None
        self._tried += (self._held[0],)
        may_move = self.exporter.owner is None and len(self._tried) < _MOST_REPLICAS_TRIED
        if isinstance(error, Unavailable) and may_move and not self._is_answered:
            self._let_go()
            try:
                return await self._send()
            except Unavailable:
                pass
        raise fresh(error)

    async def _start_callback(self, message: CallbackCall, sink: Sink) -> None:
        assert self._held is not None
        if not 0 < message.callback <= len(self.exporter.callbacks):
            raise ProtocolError(f"the server called callback {message.callback}, which this call does not have")
        self.exporter.owner = self._held[0]
        try:
            arguments = await self.decode(sink, Decoder.arguments)
        except PackcallError as error:
            self._payloads_received += 1
            self._answer(message.number, None, capture(error))
            return
        number = message.number
        self._running_callbacks[number] = None
        cancel = self.waiter.spawn(self._run_callback(number, message.callback, message.caller, arguments))
        if number in self._running_callbacks:
            self._running_callbacks[number] = cancel

    async def _run_callback(self, number: int, callback: int, caller: str, arguments: tuple[Any, Any]) -> None:
        token = waiting_call.set(caller)
        try:
            result = await self.waiter.invoke(self.exporter.callbacks[callback - 1], *arguments)
        except (Exception, asyncio.CancelledError) as error:
            # If it was the call's end that cancelled the callback, the answer goes nowhere.
            self._answer(number, None, capture(error))
        else:
            self._answer(number, result, None)
        finally:
            waiting_call.reset(token)
            self._running_callbacks.pop(number, None)

    def _answer(self, number: int, result: Any, failure: PackcallError | None) -> None:
        frame = ExchangeRequest()
        answer = frame.callback_return
        answer.number = number
        if failure is not None:
            source = failures.write_failure(failure, answer.failure)
        else:
            encoder = Encoder(answer.result, self.exporter)
            try:
                encoder.add(result, "result")
            except PackcallError as error:
                return self._answer(number, None, undeliverable(error))
            except Exception as error:  # From the result's own code, such as a Mapping's.
                return self._answer(number, None, capture(error))
            source = Source(encoder)
        if (held := self._held) is not None:
            held[1].send(frame.SerializeToString(), source)


def _only_result(decoder: Decoder) -> Any:
    return decoder.only_value("result")
