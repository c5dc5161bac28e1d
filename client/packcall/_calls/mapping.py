"""`map`: many small calls in each frame, and a bounded window of frames in flight."""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from packcall._calls.call import Call, Target
from packcall._calls.core import ClientCore
from packcall._calls.handles import ArgumentExporter
from packcall._calls.invoke import iterator_closed
from packcall._calls.options import Options
from packcall._calls.reading import declare_readings, open_readings
from packcall._errors import (
    BadArgument,
    FunctionNotFound,
    LimitExceeded,
    PackcallError,
    ProtocolError,
    RemoteError,
    StaleRef,
    Unavailable,
    UnsupportedValue,
    copy_error,
)
from packcall._io.waiter import deadline_after, pause
from packcall._protocol import names
from packcall._values.decode import Decoder
from packcall._values.encode import Encoder
from packcall.v1.exchange_pb2 import Payload

_FRAMES_PER_REPLICA = 8
_MOST_CALLS_AHEAD = 2048
_MOST_BYTES_AHEAD = 64 << 20
# A frame holds about this much work, so slow calls travel alone and run side by side.
_FRAME_SECONDS = 0.005
_QUOTA_PAUSE_SECONDS = 0.02

# After one of these, the calls behind the failed one did not run.
_STOPS_AT_ITS_PLACE = (RemoteError, BadArgument, UnsupportedValue, StaleRef, LimitExceeded, FunctionNotFound)


class NotYet(BaseException):
    """From a source whose next item has yet to come."""


@dataclass
class _Frame:
    """Some consecutive calls. `call` is None until they are sent, and after they failed together with `error`."""

    arguments: Encoder
    count: int
    references: ArgumentExporter
    call: Call | None = None
    error: BaseException | None = None
    answered: int = 0
    # Of its latest sending, which leaves out the calls that were answered before.
    first_sent: int = 0
    # The server has said that at most one more of its calls runs in this sending.
    is_cut_short: bool = False
    result_bytes: int = 0
    # Whether no other frame of the map could be in its way in this sending.
    is_alone: bool = False

    def take_error(self) -> BaseException:
        """The error to raise for one call. Its traceback will hold this frame, which must not hold it in turn."""
        error = self.error
        assert error is not None
        if self.answered >= self.count:
            self.error = None
        return copy_error(error) if isinstance(error, PackcallError) else error

    def singles(self) -> Iterator[_Frame]:
        """A frame for each of its calls that has no answer."""
        whole = self.arguments
        for index in range(self.answered, self.count):
            arguments = Encoder(Payload(values=[whole.payload.values[index]]), self.references)
            if index == self.count - 1:
                arguments.parts, arguments.body_size = whole.parts, whole.body_size
            yield _Frame(arguments, 1, self.references)


class MapFeed:
    # Or asking its source for an item holds nothing up.
    _waits_for_source = True

    def __init__(
        self, core: ClientCore, target: Target, options: Options, arguments: Iterator[tuple[Any, ...]]
    ) -> None:
        if options.out is not None:
            raise BadArgument("map makes many results, so it cannot take out=")
        if options.latest:
            raise BadArgument("map makes every one of its calls, so it cannot take latest=")
        self._core = core
        self._target = target
        self._options = options
        self._arguments: Iterator[tuple[Any, ...]] | None = arguments
        # What the last frame had to leave for the next: a call's arguments, or the source's exception.
        self._carried: list[Any] = []
        self._frames: collections.deque[_Frame] = collections.deque()
        self._frame_size = 1
        self._most_frame_size = _MOST_CALLS_AHEAD
        self._window = _FRAMES_PER_REPLICA
        self._most_window = _MOST_CALLS_AHEAD
        self._calls_ahead = _MOST_CALLS_AHEAD
        # In seconds: what the source last took for an item, and the server for a frame.
        self._source_pace = 0.0
        self._round_trip = math.inf
        # Results whose `on_stats` raised.
        self._undelivered: list[Any] = []
        self._is_interrupted = False

    async def more(self) -> list[Any]:
        """An error from one item leaves the rest to come, as with the builtin map."""
        try:
            if self._undelivered:
                results, self._undelivered = self._undelivered, []
                return results
            while True:
                await self._fill_window()
                if not self._frames:
                    return []
                if results := await self._read(self._frames[0]):
                    return results
        except BaseException as error:
            if not isinstance(error, Exception):
                self.close()
            raise

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._stop_reading()
        for frame in list(self._frames):
            if call := frame.call:
                call.stop(iterator_closed())

    def close(self) -> None:
        self._stop_reading()
        while self._frames:
            if call := self._frames[-1].call:
                call.close(iterator_closed())
            self._frames.pop()

    def _stop_reading(self) -> None:
        self._arguments = None

    async def _fill_window(self) -> None:
        """It ends at a frame that cannot be sent, since each of those may have waited out a timeout."""
        for waiting in list(itertools.islice(self._frames, self._window)):
            if waiting.call is None and not self._is_serial() and not await self._send(waiting):
                return
        await self._add_frames()

    async def _add_frames(self) -> None:
        while self._arguments is not None and self._has_room() and not self._is_worth_waiting():
            pulling_since = time.perf_counter()
            frame = await self._gather(self._arguments, pulling_since + _FRAME_SECONDS)
            if frame is None:
                return
            self._source_pace = (time.perf_counter() - pulling_since) / frame.count
            self._frames.append(frame)
            # Callbacks are served only for the first frame, and until then theirs could hold the function's slot.
            if (len(self._frames) == 1 or not frame.references.callbacks) and not await self._send(frame):
                return
            # A slow source must not keep the caller from results that are already here.
            is_slow = time.perf_counter() - pulling_since > _FRAME_SECONDS
            if is_slow and self._frames and (self._frames[0].call is None or self._frames[0].call.is_ready()):
                return

    def _is_worth_waiting(self) -> bool:
        """Whether a result is due long before a live source, such as a camera, has its next item."""
        is_slow = self._source_pace > max(_FRAME_SECONDS, 4 * self._round_trip)
        return is_slow and self._waits_for_source and bool(self._frames)

    def _wants_more(self) -> bool:
        has_failed = any(frame.error is not None for frame in self._frames)
        return self._arguments is not None and self._has_room() and not has_failed

    def _has_room(self) -> bool:
        frames = self._frames
        return not frames or (
            len(frames) < self._window
            and not self._is_serial()
            and sum(frame.count for frame in frames) + self._frame_size <= self._calls_ahead
            and sum(frame.arguments.body_size for frame in frames) < _MOST_BYTES_AHEAD
        )

    def _is_serial(self) -> bool:
        """Calls on one object keep their order. An overloaded server is slow to give each frame a link."""
        window = itertools.islice(self._frames, self._window)
        is_congested = any(replica.endpoint.is_congested for replica in self._core.session.cluster.up)
        return is_congested or self._target.handle is not None or any(frame.references.callbacks for frame in window)

    async def _comes_at_once(self) -> bool:
        """After NotYet: whether the item is there now."""
        return False

    async def _gather(self, source: Iterator[tuple[Any, ...]], until: float) -> _Frame | None:
        references = self._new_call().exporter
        frame = _Frame(Encoder(Payload(), references, columns=True), 0, references)
        encoder = frame.arguments
        if self._carried and isinstance(self._carried[0], Exception):
            frame.count, frame.error = 1, self._carried.pop()
            return frame
        # A call with a body is the last of its frame, so any tail of the frame has the same body.
        while frame.count < self._frame_size and not encoder.body_size:
            args: tuple[Any, ...] | None = None
            try:
                args = self._carried.pop() if self._carried else next(source)
                encoder.add(args, "args", is_call=True)
            except NotYet:
                if await self._comes_at_once():
                    continue
                break
            except StopIteration:
                self._stop_reading()
                break
            except Exception as error:
                # It gets a frame of its own, where it either fails at its place or goes to another replica.
                if frame.count:
                    self._carried.append(error if args is None else args)
                else:
                    frame.count, frame.error = 1, error
                break
            frame.count += 1
            if time.perf_counter() > until:
                break
        # The source may reuse its array for the next item.
        encoder.snapshot()
        return frame if frame.count else None

    def _new_call(self) -> Call:
        try:
            self._core.session.check_usable()
            return Call(
                self._core, self._core.driver, self._target, self._options, deadline_after(self._options.timeout)
            )
        except PackcallError:
            self.close()
            raise

    async def _send(self, frame: _Frame) -> bool:
        if frame.error is not None:
            return False
        frame.is_alone = self._window == 1 and all(not each.call or each.call.is_ready() for each in self._frames)
        frame.call = call = self._new_call()
        call.header.map = True
        if open_readings and self._frames and frame is self._frames[0]:
            call.header.reading.extend(declare_readings(self._core.session, call.waiter))
        call.exporter = frame.references
        payload = call.encoder.payload
        payload.CopyFrom(frame.arguments.payload)
        del payload.values[: frame.answered]
        frame.first_sent, frame.result_bytes, frame.is_cut_short = frame.answered, 0, False
        call.encoder.parts, call.encoder.body_size = frame.arguments.parts, frame.arguments.body_size
        try:
            if self._is_interrupted:
                raise iterator_closed()
            if self._target.handle is not None and self._target.handle.line:
                call.join_line()
                await call.wait_for_turn()
            await call.start()
        except PackcallError as error:
            call.close(error)
            frame.call, frame.error = None, copy_error(error)
            return False
        call.park()
        return True

    async def _read(self, frame: _Frame) -> list[Any]:
        if frame.call is None:
            await self._send(frame)
        call = frame.call
        if call is None:
            self._count_failure(frame)
            raise frame.take_error()
        try:
            kind, sink = await call.receive()
            if kind != "items" and kind != "result":
                raise ProtocolError(f"the server answered a map with {kind}")
            results: list[Any] = await call.decode(sink, _results)
            answered = frame.answered + len(results)
            frame.is_cut_short |= kind == "items" and call.message.cut_short
            is_stuck = answered == frame.first_sent if kind == "result" else not (results or frame.is_cut_short)
            if answered > frame.count or is_stuck:
                raise ProtocolError(f"the server answered {frame.count} calls with {answered} results")
        except Exception as error:
            call.close(error)
            frame.call = None
            if isinstance(error, Unavailable) and error.reason == names.QUOTA and not frame.is_alone:
                # The map's own frames may have filled the caller's quota.
                self._window = self._most_window = max(1, self._window - 1)
                await pause(call.waiter, _QUOTA_PAUSE_SECONDS)
                return []
            is_stated = call.has_failed_on_the_server
            if (is_stated or frame.answered == frame.count) and self._is_nobodys(frame, error):
                return []
            self._count_failure(frame)
            if frame.answered < frame.count and frame.is_cut_short:
                # The rest did not run. They may be as slow, so they go side by side.
                self._split(frame)
            elif frame.answered < frame.count and not (is_stated and isinstance(error, _STOPS_AT_ITS_PLACE)):
                frame.error = copy_error(error) if isinstance(error, PackcallError) else error
            raise
        frame.answered = answered
        frame.result_bytes += sink.decoded_size
        if kind == "result":
            self._adapt(frame, call.message.timings.run_seconds)
            self._round_trip = call.round_trip
            try:
                await call.succeed()
            except Exception:
                self._undelivered = results
                raise
            finally:
                frame.call = None
                if answered == frame.count:
                    self._frames.popleft()
        return results

    def _is_nobodys(self, frame: _Frame, error: Exception) -> bool:
        """Whether the error came after the last result, or is of a limit that each call alone may be within."""
        is_joint = isinstance(error, LimitExceeded) and frame.count - frame.first_sent > 1
        if is_joint:
            self._most_frame_size = max(1, (frame.count - frame.first_sent) // 2)
        if is_joint or frame.answered == frame.count:
            self._split(frame)
            return True
        return False

    def _split(self, first: _Frame) -> None:
        self._frames.popleft()
        self._frames.extendleft(reversed(list(first.singles())))

    def _count_failure(self, frame: _Frame) -> None:
        frame.answered += 1
        if frame.answered >= frame.count:
            self._frames.popleft()

    def _adapt(self, frame: _Frame, run_seconds: float) -> None:
        count = frame.answered - frame.first_sent
        # Results wait in memory until they are read, so large ones narrow the window as large arguments do.
        self._calls_ahead = max(2, min(_MOST_CALLS_AHEAD, _MOST_BYTES_AHEAD * count // (frame.result_bytes + 1)))
        fitting = int(count * _FRAME_SECONDS / run_seconds) if run_seconds > 0 else _MOST_CALLS_AHEAD
        self._frame_size = max(1, min(fitting, 4 * self._frame_size, self._calls_ahead // 4, self._most_frame_size))
        self._window = min(self._most_window, _FRAMES_PER_REPLICA * max(1, len(self._core.session.cluster.up)))


def _results(decoder: Decoder) -> list[Any]:
    return decoder.values(decoder.payload.values, "results")
