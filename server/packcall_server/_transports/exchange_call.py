"""One call on a stream: its arguments, items, callbacks and reply."""

from __future__ import annotations

import concurrent.futures
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from packcall._errors import Cancelled, PackcallError, ProtocolError
from packcall._protocol.sink import Sink
from packcall._protocol.source import NO_BODY, Source
from packcall._values.decode import Importer, few_scalars
from packcall._values.encode import Encoder, Exporter
from packcall.v1.exchange_pb2 import ExchangeResponse, Iteration, Output, Timings
from packcall_server._context import current_output
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.conversation import Conversation, Signal
from packcall_server._hosting import taps
from packcall_server._hosting.output import CallOutput
from packcall_server._refs.exporter import ResultExporter
from packcall_server._settings import Settings

if TYPE_CHECKING:
    from packcall_server._transports.exchange import Exchange

# Told whether a payload left whole.
OnSent = Callable[[bool], None]
Answer = concurrent.futures.Future[Sink | PackcallError]

_ITERATION = ExchangeResponse(iteration=Iteration()).SerializeToString()


class FrameReply(Encoder):
    __slots__ = ("frame", "result")

    def __init__(self, exporter: Exporter) -> None:
        self.frame = ExchangeResponse()
        self.result = self.frame.result
        Encoder.__init__(self, self.result.payload, exporter)


class ExchangeCall(Conversation):
    """Conversation's methods come from the function's thread; they encode there, and hand the rest to the loop."""

    is_duplex = True
    is_ended = False
    _payloads_sent = 0
    _credit = 0
    # None until the client has granted any.
    _byte_credit: int | None = None
    _wants_credit: Signal | None = None

    def __init__(self, call: Call, sink: Sink, exchange: Exchange) -> None:
        self.call = call
        self._sink = sink
        self._exchange = exchange
        self._answers: dict[int, Answer] = {}

    @property
    def is_large(self) -> bool:  # type: ignore[override]
        return self._sink.is_large

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        payload = self._sink.payload
        args = few_scalars(payload.values, importer.limits)
        if args is None or payload.keywords:
            return self._sink.decoder(importer).arguments()
        return args, {}

    def read_each(self, importer: Importer) -> Iterator[tuple[list[Any], bool]]:
        decoder = self._sink.decoder(importer)
        count = len(decoder.payload.values)
        for number, message in enumerate(decoder.payload.values, 1):
            items = message.tuple.items
            args = few_scalars(items, importer.limits) or decoder.values(items, "args")
            if not (args or message.HasField("tuple")):
                raise ProtocolError("a map call whose values are not tuples")
            yield args, number == count

    def call_later(self, seconds: float, action: Callable[[], None]) -> None:
        self._on_loop(None, self._exchange.loop.call_later, seconds, action)

    def new_reply(self, exporter: Exporter) -> FrameReply:
        return FrameReply(exporter)

    def seal(self, reply: FrameReply, timings: Timings) -> tuple[bytes, Source]:
        source = Source(reply, self.call.request.features)
        reply.result.timings.CopyFrom(timings)
        if self.versions:
            reply.result.versions.extend(self.versions)
        return reply.frame.SerializeToString(), source

    def begin_iteration(self) -> None:
        self._post(_ITERATION, NO_BODY, None, None)

    def await_credit(self) -> Signal:
        signal: Signal = _pending()
        self._on_loop(signal, self._take_credit, signal)
        return signal

    def send_items(self, reply: FrameReply, exporter: ResultExporter, cut_short: bool = False) -> Signal:
        source = Source(reply, self.call.request.features)
        frame = ExchangeResponse()
        frame.items.payload.CopyFrom(reply.payload)
        frame.items.cut_short = cut_short
        signal: Signal = _pending()
        self._post(frame.SerializeToString(), source, exporter, signal)
        return signal

    def call_back(
        self, callback: int, args: Sequence[Any], kwargs: Mapping[str, Any], exporter: ResultExporter, token: str
    ) -> Answer:
        frame = ExchangeResponse()
        message = frame.callback_call
        message.number, message.callback, message.caller = next(self._exchange.callback_numbers), callback, token
        encoder = Encoder(message.arguments, exporter)
        encoder.add_arguments(args, kwargs)
        source = Source(encoder, self.call.request.features)
        answer: Answer = _pending()
        self._on_loop(answer, self._expect_answer, message.number, answer)
        self._post(frame.SerializeToString(), source, exporter, None)
        return answer

    def _post_output(self, is_error: bool, text: str) -> Signal:
        frame = ExchangeResponse(output=Output(text=text, is_error=is_error))
        sent: Signal = _pending()
        self._post(frame.SerializeToString(), NO_BODY, None, sent)
        return sent

    # The rest runs on the loop.

    def send_output(self, settings: Settings) -> None:
        # Weakly, or the arguments would be in a cycle. The call holds this for as long as its function runs.
        post = weakref.WeakMethod(self._post_output)

        def send(is_error: bool, text: str) -> Signal:
            return _pending() if (method := post()) is None else method(is_error, text)

        self.call._output = CallOutput(send, has_tracebacks=settings.tracebacks, is_on=settings.call_logs)
        taps.install(current_output)

    def add_credit(self, items: int, size: int = 0) -> None:
        self._credit += items
        if size:
            self._byte_credit = (self._byte_credit or 0) + size
        if self._wants_credit is not None:
            signal, self._wants_credit = self._wants_credit, None
            self._take_credit(signal)

    def is_asking(self, number: int) -> bool:
        return number in self._answers

    def answer(self, number: int, outcome: Sink | PackcallError) -> None:
        if (answer := self._answers.pop(number, None)) is not None:
            answer.set_result(outcome)

    def end(self) -> None:
        """Nothing more goes out for the function, and whatever it waits for fails."""
        self.is_ended = True
        if self._wants_credit is not None:
            self.add_credit(0)
        while self._answers:
            self.answer(next(iter(self._answers)), self._why_ended())

    def _why_ended(self) -> PackcallError:
        return self.call._error or Cancelled("the call has ended")

    def _on_loop(self, future: concurrent.futures.Future[Any] | None, *callback: Any) -> None:
        try:
            self._exchange.loop.call_soon_threadsafe(*callback)
        except RuntimeError:
            if future is not None:
                future.set_result(Cancelled("the server has stopped"))

    def _take_credit(self, signal: Signal) -> None:
        if self.is_ended:
            signal.set_result(self._why_ended())
        elif self._credit and (self._byte_credit is None or self._byte_credit > 0):
            self._credit -= 1
            signal.set_result(None)
        else:
            self._wants_credit = signal

    def _expect_answer(self, number: int, answer: Answer) -> None:
        self._answers[number] = answer
        if self.is_ended:
            self.end()

    def _post(self, frame: bytes, source: Source, exporter: ResultExporter | None, sent: Signal | None) -> None:
        self._on_loop(sent, self._send, frame, source, exporter, sent)

    def _send(self, frame: bytes, source: Source, exporter: ResultExporter | None, sent: Signal | None) -> None:
        def on_sent(was_sent: bool) -> None:
            if sent is not None:
                sent.set_result(self._why_ended() if self.is_ended else None)

        if self.is_ended:
            return on_sent(False)
        if exporter is not None:
            self.count_payload(exporter, len(frame) + source.size)
        if sent is not None and self._byte_credit is not None:
            self._byte_credit -= source.size
        self._exchange.send(frame, source, on_sent)

    def count_payload(self, exporter: ResultExporter, size: int) -> None:
        self.call.mark_sent(exporter, self._payloads_sent)
        self.call.bytes_sent += size
        self._payloads_sent += 1


def _pending() -> concurrent.futures.Future[Any]:
    """A future that only we complete: cancelling an `await` on it must not."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future
