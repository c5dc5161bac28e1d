"""One call on a stream: its request, arguments, items, callbacks and reply."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from packcall._errors import Cancelled, LimitExceeded, PackcallError, ProtocolError
from packcall._io.loop import call_soon
from packcall._protocol import names
from packcall._protocol.sink import Sink
from packcall._protocol.source import LARGE_TREE_BYTES, NO_BODY, Source
from packcall._protocol.tree_size import SMALL_MESSAGE_BYTES, growth_of
from packcall._values.decode import Importer
from packcall._values.encode import Encoder, Exporter
from packcall._values.scalars import read_scalars, write_scalars
from packcall.v1 import exchange_pb2 as pb
from packcall.v1.exchange_pb2 import ExchangeResponse, Timings
from packcall_server._dispatch.call import Call, Request
from packcall_server._dispatch.conversation import Conversation, Signal, pending
from packcall_server._dispatch.streams import Inbox
from packcall_server._refs.exporter import NO_REFS, ResultExporter
from packcall_server._registry.served import USUAL_AHEAD

if TYPE_CHECKING:
    from packcall_server._transports.exchange import Exchange

# Told whether a payload left whole.
OnSent = Callable[[bool], None]
Answer = concurrent.futures.Future[Sink | PackcallError]

# Items that borrow no memory go without a wait, but for one in so many.
_ITEMS_PER_WAIT = 16
_SECONDS_BETWEEN_REPORTS = 0.02
_MOST_STREAMS = 64
_adding_an_inbox = threading.Lock()
# A short field's tag and length.
_FIELD_BYTES = 2
# The fields of a Call that a Request has too, beside those that every call has.
_OPTIONS = {
    pb.Call.DESCRIPTOR.fields_by_name[name]: "is_map" if name == "map" else name
    for name in (
        "ref", "keep", "map", "time_repeat", "caller", "trace_context", "floors", "metadata", "latest", "job",
        "reading", "release", "wants_receipt", "logs", "reports", "on_behalf_of",
    )
}  # fmt: skip


def read_request(header: pb.Call, sink: Sink) -> Request:
    request = Request(header.function, sink.decoded_size, sink.wire_size, sink.size)
    request.lease, request.number, request.features = header.lease, header.number, header.features
    request.shared_memory, request.is_plain = header.shared_memory, True
    # Few are set, and reading each of the others would take longer than a small call's function does.
    for field, value in header.ListFields():
        if field in _OPTIONS:
            setattr(request, _OPTIONS[field], value)
            request.is_plain = False
    if timeout := header.timeout_seconds:
        if not timeout > 0:
            raise ProtocolError(f"a timeout of {timeout} seconds")
        request.timeout = timeout if timeout < math.inf else None
    released = sum(len(ref) + _FIELD_BYTES for ref in request.release) if request.release else 0
    if (frame_size := sink.wire_size - sink.size) > SMALL_MESSAGE_BYTES:
        tree_size = frame_size - released - sum(map(len, header.metadata.values()))
        request.size += growth_of(sink.payload.values, sink.payload.keywords, tree_size)
    request.size -= released
    return request


class ExchangeCall(Conversation):
    """Conversation's methods come from the function's thread; they encode there, and post the rest to the link."""

    is_duplex = True
    is_ended = False
    payloads_sent = 0

    # The link's owner writes what was granted, and the function's thread what was used. No bytes means no bound.
    _items_granted = _items_used = _bytes_granted = _bytes_used = 0
    _wants_credit: Signal | None = None
    _answers: Mapping[int, Answer] = {}
    _inboxes: Mapping[int, Inbox] = {}
    _report_sent: object = None
    _is_report_due = False

    def __init__(self, call: Call, sink: Sink, exchange: Exchange) -> None:
        self.call = call
        self._sink = sink
        self._exchange = exchange
        self.is_large = sink.is_large

    def note_planned(self) -> None:
        self.is_large = self._sink.is_large

    def read_scalars(self, most: int) -> list[Any] | None:
        payload = self._sink.payload
        return None if payload.keywords else read_scalars(payload.values, most)

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        return self._sink.decoder(importer).arguments()

    def read_each(self, importer: Importer) -> Iterator[tuple[list[Any], bool]]:
        decoder = self._sink.decoder(importer)
        count = len(decoder.payload.values)
        for number, message in enumerate(decoder.payload.values, 1):
            items = message.tuple.items
            args = read_scalars(items, importer.limits.max_values) or decoder.values(items, "args")
            if not (args or message.HasField("tuple")):
                raise ProtocolError("a map call whose values are not tuples")
            yield args, number == count

    def call_later(self, seconds: float, action: Callable[[], None]) -> None:
        call_soon(self._exchange.loop, self._exchange.loop.call_later, seconds, action)

    def new_reply(self, exporter: Exporter) -> Encoder:
        """Each is filled in place in its frame, which is taken for a Result until it is sent as Items."""
        self._frame = frame = ExchangeResponse()
        return Encoder(frame.result.payload, exporter, columns=names.COLUMNS in self.call.request.features)

    def seal(self, reply: Encoder, timings: Timings) -> tuple[bytes, Source]:
        frame = self._frame
        result = frame.result
        result.timings.CopyFrom(timings)
        if self.versions:
            result.versions.extend(self.versions)
        return self._complete(frame, reply)

    def seal_scalar(self, value: Any) -> tuple[bytes, Source] | None:
        frame, call = ExchangeResponse(), self.call
        result = frame.result
        if self.versions or not write_scalars((value,), result.payload.values):
            return None
        timings = result.timings
        timings.receive_seconds = call.received_at - call.admitted_at
        timings.queue_seconds = call.started_at - call.received_at
        timings.run_seconds = call.finished_at - call.started_at
        return frame.SerializeToString(), NO_BODY

    def begin_iteration(self) -> None:
        # A worker's server is ahead of its own caller by as much.
        ahead = self.call.callee.routine.ahead
        iteration = pb.Iteration(ahead=0 if self._exchange.is_in_worker and ahead < USUAL_AHEAD else ahead)
        self._post(ExchangeResponse(iteration=iteration).SerializeToString())

    def await_credit(self) -> Signal | None:
        self._items_used += 1
        return None if self._has_credit() else self._post_for_signal(self._wait_for_credit)

    def send_scalar(self, value: Any) -> bool:
        frame = ExchangeResponse()
        if is_short := bool(self._items_used % _ITEMS_PER_WAIT) and write_scalars((value,), frame.items.payload.values):
            self._exchange.link.post(self._send, frame.SerializeToString(), NO_BODY, NO_REFS, None)
        return is_short

    def send_items(self, reply: Encoder, exporter: ResultExporter, cut_short: bool = False) -> Signal | None:
        frame = ExchangeResponse(items=pb.Items(payload=reply.payload, cut_short=cut_short))
        reply.payload = frame.items.payload
        data, source = self._complete(frame, reply)
        self._bytes_used += source.size
        if source.size or not self._items_used % _ITEMS_PER_WAIT:
            return self._post_for_signal(self._send, data, source, exporter)
        self._exchange.link.post(self._send, data, source, exporter, None)
        return None

    def call_back(
        self, callback: int, args: Sequence[Any], kwargs: Mapping[str, Any], exporter: ResultExporter, token: str
    ) -> Answer:
        frame = ExchangeResponse()
        message = frame.callback_call
        message.number, message.callback, message.caller = next(self._exchange.callback_numbers), callback, token
        encoder = Encoder(message.arguments, exporter, columns=names.COLUMNS in self.call.request.features)
        if kwargs or not write_scalars(args, message.arguments.values):
            encoder.add_arguments(args, kwargs)
        return self._post_for_signal(self._ask, message.number, *self._complete(frame, encoder), exporter)

    def inbox(self, stream: int) -> Inbox | None:
        """None past the limit. The link's owner may be the first to ask, since a stream's end needs no credit."""
        if stream not in self._inboxes:
            with _adding_an_inbox:
                if len(self._inboxes) < _MOST_STREAMS:
                    self._inboxes = {stream: Inbox(), **self._inboxes}
        return self._inboxes.get(stream)

    def open_stream(self, stream: int) -> Inbox:
        if (inbox := self.inbox(stream)) is None:
            raise LimitExceeded(f"a call takes at most {_MOST_STREAMS} streams")
        post, token = weakref.WeakMethod(self._post), self.call.own_token()

        def grant(items: int, size: int) -> None:
            if (method := post()) is not None:
                credit = pb.StreamCredit(stream=stream, items=items, bytes=size, caller=token)
                method(ExchangeResponse(stream_credit=credit).SerializeToString())

        if self.is_ended:
            inbox.fail(self._why_ended())
        inbox.open(grant, self.call.admission.resources.settings.max_inflight_bytes)
        return inbox

    def report(self, fields: dict[str, Any]) -> None:
        if self.call.request.reports and not self._is_report_due:
            self._is_report_due = True
            call_soon(self._exchange.loop, self._exchange.link.post, self._send_reports)

    def attend(self, signal: concurrent.futures.Future[Any], seconds: float) -> bool:
        return self._exchange.link.attend(signal, seconds)

    def _complete(self, frame: ExchangeResponse, encoder: Encoder) -> tuple[bytes, Source]:
        if not encoder.body_size and len(data := frame.SerializeToString()) <= LARGE_TREE_BYTES:
            return data, NO_BODY
        source = Source(encoder, self.call.request.features)
        return frame.SerializeToString(), source

    def _has_credit(self) -> bool:
        return self._items_granted >= self._items_used and not 0 < self._bytes_granted <= self._bytes_used

    def _post(self, frame: bytes) -> None:
        self._exchange.link.post(self._send, frame, NO_BODY, None, None)

    def _post_for_signal(self, work: Callable[..., None], *args: Any) -> concurrent.futures.Future[Any]:
        signal = pending()
        if self.is_ended:  # Its server may be gone too.
            signal.set_result(self._why_ended())
        else:
            self._exchange.link.post(work, *args, signal)
        return signal

    def _post_output(self, is_error: bool, text: str) -> Signal:
        frame = ExchangeResponse(output=pb.Output(text=text, is_error=is_error))
        return self._post_for_signal(self._send, frame.SerializeToString(), NO_BODY, None)

    # The rest is for the link's owner.

    def send_output(self) -> None:
        # Weakly, or the arguments would be in a cycle. The call holds this for as long as its function runs.
        post = weakref.WeakMethod(self._post_output)

        def send(is_error: bool, text: str) -> Signal:
            return pending() if (method := post()) is None else method(is_error, text)

        self.call.capture_output(send)

    def send_report(self, sent: Signal | None = None) -> bool:
        """Send the newest, unless it has been."""
        report, last = self.call.last_report, self._report_sent
        if report is not last:
            self._report_sent = report
            self._send(ExchangeResponse(report=pb.Report(fields=report)).SerializeToString(), NO_BODY, None, sent)
        return report is not last

    def add_credit(self, items: int, size: int) -> None:
        self._items_granted += items
        self._bytes_granted += size
        if self._wants_credit is not None:
            signal, self._wants_credit = self._wants_credit, None
            self._wait_for_credit(signal)

    def is_asking(self, number: int) -> bool:
        return number in self._answers

    def answer(self, number: int, outcome: Sink | PackcallError) -> None:
        if (answer := self._answers.get(number)) is not None:
            self._answers = {other: each for other, each in self._answers.items() if other != number}
            answer.set_result(outcome)

    def end(self) -> None:
        """Nothing more goes out for the function, and whatever it waits for fails."""
        self.is_ended = True
        if self._wants_credit is not None:
            self.add_credit(0, 0)
        for number in self._answers:
            self.answer(number, self._why_ended())
        for inbox in self._inboxes.values():
            inbox.fail(self._why_ended())

    def _why_ended(self) -> PackcallError:
        return self.call.error or Cancelled("the call has ended")

    def _wait_for_credit(self, signal: Signal) -> None:
        if self.is_ended or self._has_credit():
            signal.set_result(self._why_ended() if self.is_ended else None)
        else:
            self._wants_credit = signal

    def _ask(self, number: int, frame: bytes, source: Source, exporter: ResultExporter, answer: Answer) -> None:
        self._answers = {**self._answers, number: answer}
        if self.is_ended:
            self.end()
        self._send(frame, source, exporter, None)

    def _send_reports(self) -> None:
        """Each follows the last by a while, so a flood of them costs no more than a trickle."""
        sent, self._is_report_due = pending(), False
        if not self.is_ended and self.send_report(sent):
            self._is_report_due = True
            again = lambda: self._exchange.link.post(self._send_reports)  # noqa: E731
            sent.add_done_callback(lambda _: self.call_later(_SECONDS_BETWEEN_REPORTS, again))

    def _send(self, frame: bytes, source: Source, exporter: ResultExporter | None, sent: Signal | None) -> None:
        def on_sent(was_sent: bool) -> None:
            if sent is not None:
                sent.set_result(None if was_sent and not self.is_ended else self._why_ended())

        if self.is_ended:
            return on_sent(False)
        if exporter is not None:
            if exporter is not NO_REFS:
                self.call.mark_sent(exporter, self.payloads_sent)
            self.call.bytes_sent += len(frame) + source.size
            self.payloads_sent += 1
        self._exchange.connection.send(frame, source, None if sent is None else on_sent)
        self._exchange.link.flush()
