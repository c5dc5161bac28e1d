"""One Exchange stream: reads its frames, runs its calls one after another, and says Goodbye."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from packcall._errors import Cancelled, LimitExceeded, PackcallError, ProtocolError, Unavailable, fresh
from packcall._io.loop import settle
from packcall._protocol import failures, framing, names
from packcall._protocol.receiver import Receiver, payload_of
from packcall._protocol.sink import Sink
from packcall.v1 import exchange_pb2 as pb
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import Request
from packcall_server._dispatch.dispatch import Dispatcher, State
from packcall_server._listeners.grpc.duplex import Duplex
from packcall_server._listeners.grpc.shared_memory import SharedMemory
from packcall_server._listeners.grpc.status import Context
from packcall_server._listeners.grpc.writer import Pace, Writer

logger = logging.getLogger("packcall.streams")

_FAREWELL_SECONDS = 2.0
# A short field's tag and length.
_FIELD_BYTES = 2
# A client that waits for each answer has at most two calls here: one whose reply is just leaving, and the next.
_MOST_UNANSWERED_CALLS = 4


class ExchangeStream:
    def __init__(self, context: Context, dispatcher: Dispatcher, shared_memory: SharedMemory) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._shared_memory = shared_memory
        self._loop = asyncio.get_running_loop()
        self._receiver = Receiver(pb.ExchangeRequest)
        self._writer = Writer(context, dispatcher.settings.min_upload_rate)
        self._upload_pace = Pace(dispatcher.settings.min_upload_rate)
        self._tasks: set[asyncio.Task[None]] = set()
        self._callback_numbers = itertools.count(1)
        self._current: Duplex | None = None
        self._calls_started = 0
        self._unanswered = 0
        self._on_arrival: Callable[[], object] | None = None
        self._answer_claim = Claim(dispatcher.budget)
        # Resolves to the error to send before Goodbye, if any.
        self._over: asyncio.Future[PackcallError | None] = self._loop.create_future()

    async def serve(self, hello: pb.Hello) -> None:
        greeting = pb.ExchangeResponse(hello=hello)
        self._shared_memory.offer(greeting.hello.shared_memory)
        try:
            with contextlib.suppress(Cancelled, asyncio.TimeoutError):
                await self._writer.control(greeting.SerializeToString())
                self._spawn(self._read())
                error = await self._over
                await asyncio.wait_for(self._say_goodbye(error), _FAREWELL_SECONDS)
        finally:
            self._end(None)
            self._shared_memory.withdraw(greeting.hello.shared_memory)
            self._answer_claim.close()
            self._writer.close()
            # After the tasks that are about to begin have begun: one cancelled earlier would never finish its call.
            self._loop.call_soon(self._cancel_tasks)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def tick(self, stalled_seconds: float) -> None:
        """Called about once a second."""
        paces = self._upload_pace, self._writer.pace
        for pace in paces:
            pace.excuse(stalled_seconds)
        if self._over.done():
            return
        if any(pace.is_overdue() for pace in paces):
            rate = self._dispatcher.settings.min_upload_rate
            self._end(LimitExceeded(f"the transfer is slower than --min-upload-rate ({rate} bytes a second)"))
        elif self._writer.is_quiet and self._writer.is_idle():
            self._spawn(self._writer.control(framing.HEARTBEAT))
        else:
            self._writer.is_quiet = True

    def end_if_idle(self) -> None:
        if not self._unanswered:
            self._end(None)

    def _end(self, error: PackcallError | None) -> None:
        """From here on, no frame is acted on and no call starts."""
        current, self._current = self._current, None
        if current is not None:
            # Only a call that has not begun may be told that it did not run.
            if isinstance(error, LimitExceeded) and current.call.received_at:
                error = Cancelled(str(error))
            current.call.abort(error or Cancelled("the caller cancelled the call, or is gone"))
            current.end()
        elif isinstance(error, LimitExceeded):
            error = None
        self._on_arrival = self._receiver.sink = None
        if not self._over.done():
            self._over.set_result(error)

    async def _say_goodbye(self, error: PackcallError | None) -> None:
        if error is not None:
            await self._send_failure(error)
        await self._writer.control(
            pb.ExchangeResponse(goodbye=pb.Goodbye(calls_started=self._calls_started)).SerializeToString()
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        try:
            error = task.exception()
        except asyncio.CancelledError:
            return
        if error is not None:
            # gRPC's own errors say only that the caller is gone.
            if not isinstance(error, PackcallError | grpc.aio.BaseError):
                logger.error("a stream failed", exc_info=error)
            self._end(fresh(error) if isinstance(error, ProtocolError) else None)

    async def _read(self) -> None:
        receiver = self._receiver
        while (data := await self._context.read()) is not grpc.aio.EOF and not self._over.done():
            kind, message = receiver.feed(data)
            if kind == "call":
                sink = self._start_call(message, receiver.frame_size)
            elif kind == "chunk" or kind == "shared_chunk":
                sink = message
            elif kind == "callback_return":
                sink = self._start_answer(message, receiver.frame_size)
            else:
                if kind == "shared_ack":
                    self._writer.acknowledge()
                elif kind == "credit" and self._current is not None:
                    self._current.add_credit(message.items)
                continue
            if sink.size or self._on_arrival is not None:
                await self._advance(sink)
            if receiver.first_chunk is not None and not self._over.done():
                await self._advance(receiver.feed_first_chunk())
            del data, message, sink
            if kind == "shared_chunk":
                await self._writer.control(framing.SHARED_ACK)
        self._end(None)

    async def _advance(self, sink: Sink) -> None:
        self._upload_pace.update(sink.missing)
        if sink.unplanned:
            try:
                await asyncio.to_thread(sink.plan) if sink.is_large else sink.plan()
            except LimitExceeded as error:
                sink.discard()
                if self._current is not None:
                    self._current.call.abort(fresh(error))
            except MemoryError:
                self._end(LimitExceeded("the server has no memory for the arguments; lower --max-inflight-bytes"))
        if not sink.missing and self._on_arrival is not None:
            on_arrival, self._on_arrival = self._on_arrival, None
            on_arrival()

    def _start_call(self, header: pb.Call, frame_size: int) -> Sink:
        if self._current is not None or self._unanswered >= _MOST_UNANSWERED_CALLS:
            raise ProtocolError("a call frame before the last call has ended")
        self._calls_started += 1
        self._writer.joins_first_chunk = names.FIRST_CHUNK in header.features
        sink = self._receiver.expect(header.arguments, frame_size)
        timeout = header.timeout_seconds
        if not timeout >= 0:
            raise ProtocolError(f"a timeout of {timeout} seconds")
        slots = self._receiver.slots = self._shared_memory.mappings.get(header.shared_memory)
        request = Request(
            header.function, header.ref, header.lease, timeout if 0 < timeout < math.inf else None, header.keep,
            header.number, header.map, header.time_repeat, header.caller, header.trace_context, sink.decoded_size,
            sink.size, frame_size + sink.size,
        )  # fmt: skip
        self._unanswered += 1
        if header.release:
            self._dispatcher.refs.release(header.lease, header.release)
            request.size -= sum(len(ref) + _FIELD_BYTES for ref in header.release)
        try:
            if header.shared_memory and slots is None:
                raise Unavailable("the shared mapping is closed; the function did not run")
            call = self._dispatcher.admit(request)
        except PackcallError as error:
            sink.discard()
            self._spawn(self._conclude(fresh(error)))
            return sink
        self._current = duplex = Duplex(call, sink, self._writer, slots, self._spawn, self._callback_numbers)
        if not header.map:  # There, a call past a limit fails at its own place.
            sink.limits = self._dispatcher.limits
        arrival = None
        if sink.missing:
            arrival = self._loop.create_future()
            self._on_arrival = functools.partial(settle, arrival)
        self._spawn(self._conduct(duplex, arrival))
        return sink

    async def _conduct(self, duplex: Duplex, arrival: asyncio.Future[None] | None) -> None:
        call = duplex.call
        failure: PackcallError | None = Cancelled("the caller is gone")
        try:
            try:
                if arrival is not None:
                    await call.wait(arrival)
                (frame, source), exporter = await self._dispatcher.run(call, duplex)
            except PackcallError as error:
                failure = fresh(error)
            else:
                self._let_next_in(duplex)

                def on_start() -> bool:
                    duplex.count_payload(exporter, len(frame) + source.size)
                    return True

                if not self._over.done():
                    await self._writer.payload(frame, source, duplex.slots, on_start)
                    failure = None
        finally:
            self._let_next_in(duplex)
            if not call.received_at:
                duplex.sink.discard()
            self._dispatcher.finish(call, failure)
        await self._conclude(failure)

    def _let_next_in(self, duplex: Duplex) -> None:
        """Before the reply goes out, since the next call may be here before the write returns."""
        duplex.end()
        if self._current is duplex:
            self._current = None

    async def _conclude(self, error: PackcallError | None) -> None:
        if error is not None and not self._over.done():
            await self._send_failure(error)
        self._unanswered -= 1
        if isinstance(error, ProtocolError):
            self._end(None)
        elif self._dispatcher.state is State.DRAINING:
            self.end_if_idle()

    async def _send_failure(self, error: PackcallError) -> None:
        frame = pb.ExchangeResponse()
        source = failures.write_failure(error, frame.failure, self._dispatcher.settings.tracebacks)
        await self._writer.payload(frame.SerializeToString(), source, None, lambda: True)

    def _start_answer(self, message: pb.CallbackReturn, frame_size: int) -> Sink:
        sink = self._receiver.expect(payload_of("callback_return", message), frame_size)
        duplex = self._current
        if duplex is None or not duplex.is_asking(message.number):
            sink.discard()
            return sink
        try:
            self._answer_claim.add(sink.decoded_size, streamed=sink.size)
        except PackcallError as error:
            sink.discard()
            duplex.answer(message.number, fresh(error))
            return sink

        def deliver() -> None:
            self._answer_claim.close()
            duplex.answer(
                message.number, failures.read_failure(message.failure, sink) if message.HasField("failure") else sink
            )

        self._on_arrival = deliver
        return sink
