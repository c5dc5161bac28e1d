"""One call, from its arguments to its last frame."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from packcall import _tracing
from packcall._calls import logs, nesting
from packcall._calls.callbacks import Callbacks
from packcall._calls.core import ClientCore
from packcall._calls.destination import Destination
from packcall._calls.handles import ArgumentExporter, Handle, ResultImporter
from packcall._calls.latest import Series, join_series
from packcall._calls.options import CallStats, Options
from packcall._calls.order import Ticket
from packcall._calls.progress import ProgressReporter
from packcall._calls.readiness import wait_for_server
from packcall._calls.streams import StreamArguments
from packcall._cluster.pool import Pool
from packcall._cluster.replica import Replica
from packcall._errors import (
    Cancelled,
    OutcomeUnknown,
    PackcallError,
    ProtocolError,
    StaleRef,
    Unavailable,
    capture,
    copy_error,
    undeliverable,
)
from packcall._io import forks
from packcall._io.backoff import Backoff
from packcall._io.blocking import BlockingDriver
from packcall._io.keeper_work import on_keeper
from packcall._io.link import BROKEN, EVENT_BYTES, PROGRESS, Attempt, Link
from packcall._io.waiter import EnclosingCall, Waiter, enclosing_call, timed_out, waiting_call
from packcall._protocol import failures, names
from packcall._protocol.sink import Sink
from packcall._protocol.source import LARGE_TREE_BYTES, NO_BODY, Source
from packcall._values import elements
from packcall._values.decode import Decoder
from packcall._values.encode import Encoder
from packcall._values.problems import ValueProblem
from packcall._values.scalars import read_scalars, write_scalars
from packcall.v1.exchange_pb2 import Call as Header
from packcall.v1.exchange_pb2 import (
    CallbackCall,
    ExchangeRequest,
    Failure,
    OpenIteration,
    Payload,
    Reading,
    Report,
    StreamCredit,
    Timings,
)

_MOST_REPLICAS_TRIED = 8
_MOST_LINKS_TRIED = 256
# For an idempotent call: how often it goes again, and the first pause, the longest, and the time for each.
_MOST_REPEATS, _REPEAT_SECONDS = 3, (0.02, 0.5, 5.0)
_KEPT_AT_HOME = frozenset((names.PUT, names.LOAD_LIBRARY))


class Target(NamedTuple):
    """A function by its name, a method by its name and object, or a function ref alone. `replica` aims the call."""

    name: str
    handle: Handle | None = None
    replica: Replica | None = None


class Call:
    """`add_arguments`, `start`, then `receive` to the end. Always `close`, which an interrupt anywhere needs too."""

    # The frame that `receive` returned last.
    message: Any = None
    replica: Replica | None = None
    _source = NO_BODY
    _attempt: Attempt | None = None
    _link: Link | None = None
    _tried: tuple[Replica, ...] = ()
    _last_transport = names.GRPC
    _payloads_received = 0
    _is_answered = False
    _is_read_to_the_end = False
    _stopped_by: PackcallError | None = None
    _ticket: Ticket | None = None
    _callbacks: Callbacks | None = None
    _progress: ProgressReporter | None = None
    _destination: Destination | None = None
    _span: Any = None
    _series: Series | None = None
    _exporter: ArgumentExporter | None = None
    _encoder: Encoder | None = None
    _streams: StreamArguments | None = None
    _leave_enclosing: Callable[[], None] | None = None
    is_sent = False
    _repeats_left = _MOST_REPEATS
    # From a replica that may soon take this call after all, whatever the others have said since.
    _behind: PackcallError | None = None

    def __init__(self, core: ClientCore, waiter: Waiter, target: Target, options: Options, deadline: float | None):
        self.waiter = waiter
        self.deadline = deadline
        self._core = core
        self._session = core.session
        self._target = target
        self._options = options
        self._started_at = time.perf_counter()
        try:
            self._frame = ExchangeRequest.FromString(_header_for(target.name, options.keep, options.time_repeat))
            self.header: Header = self._frame.call
            if target.replica is not None:
                self.exporter.owner = target.replica
            if target.handle is not None:
                self.header.ref = self.exporter.use(target.handle)
        except ValueProblem as problem:
            raise problem.at("the function") from None
        if caller := waiting_call.get():
            self.header.caller = caller
        if not options.is_plain:
            self._take_options(options)

    @property
    def exporter(self) -> ArgumentExporter:
        self._exporter = self._exporter or ArgumentExporter(self._core)
        return self._exporter

    @exporter.setter
    def exporter(self, exporter: ArgumentExporter) -> None:
        self._exporter = exporter

    @property
    def encoder(self) -> Encoder:
        self._encoder = self._encoder or Encoder(self.header.arguments, self.exporter, columns=True)
        return self._encoder

    def _take_options(self, options: Options) -> None:
        if options.first_callback is not None:
            self.exporter.callbacks = [options.first_callback]
        header = self.header
        header.logs, header.reports = bool(options.logs), options.on_report is not None
        header.on_behalf_of = options.on_behalf_of or ""
        header.metadata.update(options.metadata or {})
        if options.out is not None:
            self._destination = Destination(options.out)
        if options.progress:
            self._progress = ProgressReporter(options.progress)

    def add_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        options = self._options
        if kwargs or not write_scalars(args, self.header.arguments.values):
            exporter, sources = self.exporter, list[Any]()
            exporter.sources = sources if options.key is None and not options.time_repeat else None
            self.encoder.add_arguments(args, kwargs)
            exporter.sources = None
            if sources:
                self._streams = StreamArguments(sources, not self._core.is_blocking)
        if options.latest:
            self._series, self.header.latest = join_series(self._session, self._target.name, self.header.ref)

    def result_at_once(self) -> list[Any] | None:
        """The short way of a blocking call with plain options: return its result in a list, if that is all it takes.

        Otherwise go on with `start`, which sends it unless this has.
        """
        session, exporter, encoder = self._session, self._exporter, self._encoder
        is_special = self._streams or self._core.named.hooked_floors or (exporter is not None and exporter.floors)
        if is_special or (encoder is not None and encoder.body_size) or _tracing.MODULE in sys.modules:
            return None
        replica = (exporter and exporter.owner) or session.cluster.choose((), self._target.name in _KEPT_AT_HOME)
        if replica is None or session.cluster.is_closed:
            return None
        self.replica, self._attempt = replica, (attempt := Attempt())
        self._link = link = replica.pool.take()
        if link is None or len(frame := self._stamp(replica)) > LARGE_TREE_BYTES:
            replica.last_chosen = 0  # Or `start` would choose another, and this one never get a link.
            self._let_go()
            return None
        replica.calls.add(attempt)
        result = link.round_trip(attempt, frame, replica.slots, self.deadline)
        if isinstance(result, bool):
            self.is_sent = result
            if not result:
                self._let_go()
            return None
        values = read_scalars(result.payload.values, 1)
        if not values or result.versions:
            self.is_sent, attempt.ended_at = True, time.perf_counter()
            attempt.put(("result", result, Sink(result.payload)))
            return None
        self._link, replica.heard_at = None, time.monotonic()
        replica.calls.discard(attempt)
        replica.pool.keep(link)
        return values

    def declare(self, readings: Sequence[OpenIteration], callers: str = "") -> None:
        """Its caller has begun, or ceased, to wait for it while it reads these generators. `callers` never cease."""
        del self.header.reading[:]
        self.header.reading.extend(readings)
        self._add_callers(callers)
        if self._link is not None and self._attempt is not None:
            frame = ExchangeRequest(reading=Reading(iterations=readings, caller=callers))
            self._link.send_answer(self._attempt, frame.SerializeToString(), NO_BODY)

    def join_line(self) -> None:
        """Run after the earlier calls to the same object. A callback's call may be what those are waiting for."""
        if self._target.handle is not None and not self.header.caller:
            self.header.wants_receipt, self._ticket = True, Ticket(self._target.handle)
            self._ticket.join()

    async def wait_for_turn(self) -> None:
        if self._ticket is not None:
            await self._ticket.wait(self.waiter, self.deadline)

    async def start(self) -> None:
        if self.is_sent:
            return
        self._session.check_usable()
        if self.exporter.floors or self._core.named.hooked_floors:
            self._carry_floors()
        if (outer := enclosing_call.get(None)) is not None and not outer.is_over:
            self._belong_to(outer)
        self._source = Source(self._encoder, names.SERVER_FEATURES)
        if _tracing.is_active():
            self._span = _tracing.start_client_span(self.header.function, self.header.trace_context)
        try:
            return await self._send()
        except Unavailable as error:
            refusal = copy_error(error)
        await self._send_when_ready(refusal)

    async def receive(self) -> tuple[str, Sink]:
        """Wait for an iteration, items or the result, serving callbacks meanwhile. Raise what the call failed with."""
        while True:
            attempt = self._attempt
            assert attempt is not None
            kind, message, sink = await self.waiter.next_event(attempt, self.deadline)
            if kind is PROGRESS:
                assert self._progress is not None
                await self.waiter.invoke(self._progress.update, message, {})
            elif kind is BROKEN:
                self.message = None
                if self._streams is not None and self._streams.errors:
                    raise self._streams.errors.pop()
                await self._retry_or_raise(message)
            elif kind == "failure":
                self._is_read_to_the_end, self.message = True, message
                await self._retry_or_raise(failures.read_failure(message, sink))
            else:
                self._is_answered = True
                if self._ticket is not None:
                    self._leave_line()
                if sink is not None:
                    attempt.consumed += sink.decoded_size + EVENT_BYTES
                if kind == "callback_call":
                    await self._start_callback(message, sink)
                elif kind == "output":
                    await self.waiter.invoke(logs.deliver, [self._options.logs, message.is_error, message.text], {})
                elif kind == "report":
                    await self._take_report(message)
                elif kind == "stream_credit":
                    self._start_stream(message)
                elif kind != "receipt":
                    self.message = message
                    if kind == "result" and message.versions:
                        self._core.named.ran_on(message.versions)
                    return kind, sink

    def park(self) -> None:
        """Its caller will be away, or busy with the user's code, while frames come and go."""
        if self._link is not None:
            self._link.park()

    @property
    def round_trip(self) -> float:
        """The seconds until its last frame came, however much later that was read."""
        assert self._attempt is not None
        return self._attempt.ended_at - self._started_at

    def on_event(self, wake: Callable[[], object]) -> None:
        """Call this, from any thread, when `is_ready` may have become true."""
        assert self._attempt is not None
        self._attempt.wake = wake

    @property
    def has_failed_on_the_server(self) -> bool:
        """Otherwise an error is this client's own, and says nothing of how far the server got."""
        return isinstance(self.message, Failure)

    def is_ready(self) -> bool:
        return self._attempt is not None and not self._attempt.events.empty()

    async def decode(self, sink: Sink, read: Callable[[Decoder], Any]) -> Any:
        """Build values that the function has produced. Failing here does not mean that it did not run."""
        assert self.replica is not None
        if self._session is not self._core.session:
            raise PackcallError(forks.BEGUN_IN_PARENT)
        importer = ResultImporter(self._core, self.replica)
        try:
            if sink.is_large:
                value = await self.waiter.offload(lambda: read(sink.decoder(importer)))
            else:
                value = read(sink.decoder(importer))
        except ProtocolError:
            raise
        except PackcallError as error:
            raise undeliverable(error) from None
        self._payloads_received += 1
        return value

    async def decode_result(self, sink: Sink) -> Any:
        values = read_scalars(sink.payload.values, 1)
        if values is not None and len(values) == 1 and self._session is self._core.session:
            self._payloads_received += 1
            result = values[0]
        else:
            result = await self.decode(sink, _only_result)
        return result if self._destination is None else self._destination.fill(result)

    def stop(self, error: PackcallError) -> None:
        """Send, read and write nothing more, and make `receive` raise. This alone is safe from another thread."""
        self._stopped_by = error
        if (attempt := self._attempt) is not None:
            attempt.is_withdrawn = True
            if (link := self._link) is not None:
                link.close(error, only_for=attempt)
        if self._destination is not None:
            self._destination.withdraw()
        self._leave_line()

    def grant(self, items: int, size: int) -> None:
        if self._link is not None and self._attempt is not None:
            self._link.send_credit(self._attempt, items, size)

    async def succeed(self) -> None:
        on_stats = self._options.on_stats
        stats = None if on_stats is None else self._stats()
        self._close(None)
        if on_stats is not None and stats is not None:
            await self.waiter.invoke(on_stats, [stats], {})

    def close(self, error: BaseException | None) -> None:
        """Let the link go. With an error, that cancels whatever is still running."""
        try:
            self._close(error)
        except BaseException:  # An interrupt, and nobody else would finish this.
            self._let_go()
            self._leave_line()
            raise

    def _close(self, error: BaseException | None) -> None:
        replica = self.replica
        if isinstance(error, PackcallError) and error.ran is False and self._repeats_left < _MOST_REPEATS:
            error.ran = None  # That an attempt was refused says nothing of the one before it.
        if error is not None and isinstance(error, PackcallError) and error.stats is None:
            error.stats = self._stats()
        if error is not None and replica is not None and self._link is not None and not self._is_read_to_the_end:
            replica.lease.abandon(self.header.number, self._payloads_received)
            self._session.cluster.unsettled.add(replica)
            self._session.maintain_soon()
        self._let_go()
        if self._ticket is not None:
            self._leave_line()
        if self._callbacks is not None:
            self._callbacks.cancel()
        if self._streams is not None:
            self._streams.close(was_refused=isinstance(error, PackcallError) and error.ran is False)
        if (leave := self._leave_enclosing) is not None:
            self._leave_enclosing = None
            leave()
        if self._progress is not None:
            self._progress.close()
        if self._span is not None:
            span, self._span = self._span, None
            _tracing.end_span(span, error, replica.endpoint.address if replica else "")

    def _carry_floors(self) -> None:
        is_builtin = self._target.name.startswith(names.BUILTIN_PREFIX)
        if floors := {**({} if is_builtin else self._core.named.hooked_floors), **(self.exporter.floors or {})}:
            self.header.floors.update(floors)

    def _belong_to(self, outer: EnclosingCall) -> None:
        if self.waiter is self._core.driver and not (self.header.map or self._options.spawn):
            self._add_callers(outer.chain(self._core.is_blocking))
        if self._options.key is None:
            self.deadline = min(filter(None, (self.deadline, outer.deadline)), default=None)
            self._leave_enclosing = nesting.join(outer, self.stop, isinstance(self.waiter, BlockingDriver))

    def _add_callers(self, tokens: str) -> None:
        self.header.caller = f"{self.header.caller} {tokens}".strip()

    def _stats(self) -> CallStats:
        timings, total = getattr(self.message, "timings", Timings()), time.perf_counter() - self._started_at
        queued, ran = timings.queue_seconds, timings.run_seconds
        attempt, transport = self._attempt or Attempt(), self._link.transport if self._link else self._last_transport
        sent, received = attempt.bytes_sent, attempt.bytes_received
        versions = {version.name: version.number for version in getattr(self.message, "versions", ())}
        return CallStats(
            sent, received, max(0.0, total - queued - ran), queued, ran, total, transport, versions=versions
        )

    async def _send(self) -> None:
        cluster, owner, waiter = self._session.cluster, self.exporter.owner, self.waiter
        wants_home = self._target.name in _KEPT_AT_HOME
        for _ in range(_MOST_LINKS_TRIED):
            self._attempt = attempt = Attempt()
            if self._stopped_by is not None:
                raise copy_error(self._stopped_by)
            if self.deadline is not None:
                self._time_left(self.deadline)
            replica = owner
            if (series := self._series) is not None:
                series.check_newest(self.header.latest)
                replica = series.replica = owner or series.choose_replica(cluster, self._tried)
            replica = replica or cluster.choose(self._tried, wants_home)
            if replica is None:
                await on_keeper(functools.partial(cluster.discover, self._tried), waiter, self.deadline)
                continue
            self.replica = replica
            replica.calls.add(attempt)
            self._link = replica.pool.take()
            if self._link is None:
                opening = functools.partial(cluster.open, replica, owner is not None, wants_home)
                self._link = await on_keeper(opening, waiter, self.deadline, functools.partial(_keep, replica.pool))
            if self._link is not None and self._begin(attempt, replica, self._link):
                return
            self._let_go()
            self._session.check_usable()
        raise Unavailable(f"every link to {cluster.directory.description} ended at once; the function did not run")

    def _begin(self, attempt: Attempt, replica: Replica, link: Link) -> bool:
        if self._progress is not None:
            attempt.reports_progress = True
        if self._destination is not None:
            attempt.destination = self._destination.bytes_for
        return link.begin(attempt, self._stamp(replica), self._source, replica.slots)

    def _stamp(self, replica: Replica) -> bytes:
        """The frame, as it goes to this replica now."""
        header, lease, slots = self.header, replica.lease, replica.slots
        self._is_read_to_the_end = True  # There is nothing to abandon yet.
        header.number, header.lease = next(self._session.call_numbers), lease.id
        if lease.just_dropped:
            header.release.extend(lease.take_just_dropped())
        if self.deadline is not None:
            header.timeout_seconds = self._time_left(self.deadline)
        header.shared_memory = slots.name if slots else ""
        self._is_read_to_the_end = False
        return self._frame.SerializeToString()

    @staticmethod
    def _time_left(deadline: float) -> float:
        left = deadline - time.monotonic()
        if left <= 0:
            raise timed_out()
        return left

    def _let_go(self) -> None:
        replica, link, attempt = self.replica, self._link, self._attempt
        if replica is None or attempt is None:
            return
        replica.calls.discard(attempt)
        if link is not None:
            is_reusable = link.finish()
            self._link = attempt.lane = None
            if is_reusable:
                replica.pool.keep(link)
                if attempt.ended_at:
                    replica.heard_at = time.monotonic()

    def _leave_line(self) -> None:
        if (ticket := self._ticket) is not None:
            ticket.leave()
            self._ticket = None

    async def _retry_or_raise(self, error: PackcallError) -> None:
        """Only a call that never ran, or is idempotent, goes again: to another replica, or when a server is ready."""
        assert self.replica is not None
        if isinstance(error, OutcomeUnknown) and self._options.idempotent and not self._is_answered:
            return await self._repeat(error)
        if not isinstance(error, Unavailable) or error.ran is not False or self._is_answered:
            raise copy_error(error)
        self._last_transport = self._link.transport if self._link else self._last_transport
        self._let_go()
        self._tried += (self.replica,)
        self._behind = error if error.reason == names.BEHIND else self._behind
        stays = self._target.name in _KEPT_AT_HOME and self._session.cluster.stays_home(self.replica, error)
        if self.exporter.owner is None and len(self._tried) < _MOST_REPLICAS_TRIED and not stays:
            try:
                return await self._send()
            except Unavailable:
                pass
        await self._send_when_ready(self._behind or error)

    async def _repeat(self, cut: PackcallError) -> None:
        """If that fails too, the outcome is still unknown."""
        assert self.replica is not None
        self.replica.lease.abandon(self.header.number, 0)
        self._let_go()
        backoff, self._tried = Backoff(*_REPEAT_SECONDS), (self.replica,)
        self._repeats_left -= 1
        while self._repeats_left >= 0 and self._stopped_by is None:
            try:
                return await self._send()
            except (Unavailable, StaleRef):
                self._let_go()
            self._tried = ()
            if not await backoff.wait(self.waiter, self.deadline):
                break
        raise copy_error(cut)

    async def _take_report(self, message: Report) -> None:
        if self._options.on_report is not None:
            fields = Decoder(Payload(), {}).value(message.fields, "report")
            await self.waiter.invoke(self._options.on_report, [fields], {})

    def _start_stream(self, credit: StreamCredit) -> None:
        """Until a source has credit it is not read, so the call could still go to another replica."""
        assert self._link is not None and self._attempt is not None
        if (streams := self._streams) is None:
            raise ProtocolError(f"the server wants stream {credit.stream}, but this call has none")
        self.park()
        self.exporter.owner = self.replica
        self._attempt.on_credit = streams.grant
        send = functools.partial(self._link.send_answer, self._attempt)
        streams.start(credit, self.exporter, send, lambda: self.stop(cancelled()))

    async def _send_when_ready(self, refusal: PackcallError) -> None:
        while await wait_for_server(self._session, refusal, self._started_at, self.waiter, self.deadline):
            self._let_go()
            self._tried = ()
            try:
                return await self._send()
            except Unavailable as error:
                refusal = copy_error(error)
        raise copy_error(refusal)

    async def _start_callback(self, message: CallbackCall, sink: Sink) -> None:
        assert self._link is not None and self._attempt is not None and self.replica is not None
        if not 0 < message.callback <= len(self.exporter.callbacks):
            raise ProtocolError(f"the server called callback {message.callback}, which this call does not have")
        if self._callbacks is None:
            if not isinstance(self.waiter, BlockingDriver):
                self.park()  # Its answers are sent by other tasks than the one that pumps.
            self.exporter.owner = self.replica
            send = functools.partial(self._link.send_answer, self._attempt)
            self._callbacks = Callbacks(self.exporter, send)
        try:
            arguments = await self.decode(sink, Decoder.arguments)
        except PackcallError as error:
            self._payloads_received += 1
            self._callbacks.answer(message.number, None, capture(error))
        else:
            self._callbacks.start(message, arguments, self.waiter)


def cancelled() -> Cancelled:
    return Cancelled("the call was cancelled")


@functools.lru_cache(maxsize=1024)
def _header_for(name: str, keep: bool, time_repeat: int) -> bytes:
    """Parsing this is quicker than setting its fields."""
    header = Header(function=elements.utf8(name).decode(), keep=keep, time_repeat=time_repeat)
    header.features.extend(names.CLIENT_FEATURES)
    return ExchangeRequest(call=header).SerializeToString()


def _keep(pool: Pool, link: Link | None) -> None:
    if link is not None:
        pool.keep(link)


def _only_result(decoder: Decoder) -> Any:
    return decoder.only_value("result")
