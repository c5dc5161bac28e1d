"""Running the callbacks of one call, and answering the server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from packcall._calls.handles import ArgumentExporter
from packcall._errors import PackcallError, capture, undeliverable
from packcall._io.waiter import Waiter, waiting_call
from packcall._protocol import failures, names
from packcall._protocol.source import Source
from packcall._values.encode import Encoder
from packcall.v1.exchange_pb2 import CallbackCall, ExchangeRequest


class Callbacks:
    def __init__(self, exporter: ArgumentExporter, send: Callable[[bytes, Source], None]) -> None:
        self._exporter = exporter
        self._send = send
        # What cancels each.
        self._running: dict[int, Callable[[], object] | None] = {}

    def start(self, message: CallbackCall, arguments: tuple[Any, Any], waiter: Waiter) -> None:
        number, callback = message.number, self._exporter.callbacks[message.callback - 1]
        self._running[number] = None
        cancel = waiter.spawn(self._run(number, callback, message.caller, arguments, waiter))
        if number in self._running:
            self._running[number] = cancel

    def cancel(self) -> None:
        while self._running:
            if cancel := self._running.popitem()[1]:
                cancel()

    def answer(self, number: int, result: Any, failure: PackcallError | None) -> None:
        frame = ExchangeRequest()
        answer = frame.callback_return
        answer.number = number
        if failure is not None:
            source = failures.write_failure(failure, answer.failure)
        else:
            encoder = Encoder(answer.result, self._exporter, columns=True)
            try:
                encoder.add(result, "result")
                encoder.snapshot()  # The next callback may reuse its array while this one's is on its way.
            except PackcallError as error:
                return self.answer(number, None, undeliverable(error))
            except Exception as error:  # From the result's own code, such as a Mapping's.
                return self.answer(number, None, capture(error))
            source = Source(encoder, names.SERVER_FEATURES)
        self._send(frame.SerializeToString(), source)

    async def _run(
        self, number: int, callback: Callable[..., Any], caller: str, arguments: tuple[Any, Any], waiter: Waiter
    ) -> None:
        earlier = waiting_call.get()
        try:
            waiting_call.set(caller)
            result = await waiter.invoke(callback, *arguments)
        except (Exception, asyncio.CancelledError) as error:
            # If it was the call's end that cancelled the callback, the answer goes nowhere.
            self.answer(number, None, capture(error))
        else:
            self.answer(number, result, None)
        finally:
            waiting_call.set(earlier)
            self._running.pop(number, None)
