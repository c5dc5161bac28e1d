"""The sending half of an Exchange stream, and the pace that a transfer must keep."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from packcall._errors import Cancelled
from packcall._protocol.framing import MAX_FRAME_BYTES
from packcall._protocol.slots import Slots, SlotsInFlight
from packcall._protocol.source import Source
from packcall_server._listeners.grpc.status import Context

_PACE_GRACE_SECONDS = 3.0


class Pace:
    """Each byte buys time at the minimum rate, but no more is banked than the next frame could need."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._missing = 0
        self._due: float | None = None

    def update(self, missing: int) -> None:
        if not missing:
            self._due = None
        else:
            most = time.monotonic() + _PACE_GRACE_SECONDS + min(missing, MAX_FRAME_BYTES) / self._rate
            self._due = most if self._due is None else min(most, self._due + (self._missing - missing) / self._rate)
        self._missing = missing

    def excuse(self, seconds: float) -> None:
        """The server itself stood still for this long."""
        if self._due is not None:
            self._due += seconds

    def is_overdue(self) -> bool:
        return self._due is not None and time.monotonic() > self._due


class Writer:
    def __init__(self, context: Context, bytes_per_second: int) -> None:
        self.pace = Pace(bytes_per_second)
        self.is_quiet = False
        self.joins_first_chunk = False
        self._context = context
        # gRPC takes one write at a time; a payload's frames go out with only control frames between them.
        self._frame_lock = asyncio.Lock()
        self._payload_lock = asyncio.Lock()
        self._window = SlotsInFlight()
        self._acknowledged = asyncio.Event()

    async def control(self, frame: bytes) -> None:
        async with self._frame_lock:
            self.is_quiet = False
            try:
                await self._context.write(frame)
            except Exception:
                raise Cancelled("the caller is gone") from None

    async def payload(self, frame: bytes, source: Source, slots: Slots | None, on_start: Callable[[], bool]) -> bool:
        """Send a frame and its bodies, if `on_start` still wants to when their turn comes."""
        async with self._payload_lock:
            if not on_start():
                return False
            self.pace.update(len(frame) + source.size)
            for step in source.frames(frame, slots, self._window, self.joins_first_chunk):
                if step is None:
                    self._acknowledged.clear()
                    await self._acknowledged.wait()
                else:
                    await self.control(step[0])
                    self.pace.update(source.size - step[1])
            return True

    def is_idle(self) -> bool:
        return not self._frame_lock.locked()

    def acknowledge(self) -> None:
        self._window.acknowledge()
        self._acknowledged.set()

    def close(self) -> None:
        self._window.close()
