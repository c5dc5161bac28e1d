"""The client's end of a direct lane. It has no thread: whoever waits for its call pumps it, or else the keeper."""

from __future__ import annotations

import asyncio
import contextvars
import select
import socket
import time
from collections.abc import Callable
from typing import Any

from packcall._errors import OutcomeUnknown
from packcall._io.keeper import KEEPER
from packcall._io.link import Attempt, Link
from packcall._io.loop import call_soon
from packcall._io.socket_pump import SocketPump
from packcall._io.waiter import Mailbox, timed_out
from packcall._protocol import names
from packcall._protocol.client import ClientConnection
from packcall._protocol.lane import LaneFraming
from packcall._protocol.slots import Slots
from packcall.v1.exchange_pb2 import Result

# A loop that is blocked for this long would have its transfer ended by the server's --min-upload-rate.
_NEGLECT_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 3600.0


class SocketLink(Link):
    transport = names.DIRECT

    def __init__(self, sock: socket.socket, peer: str) -> None:
        super().__init__(ClientConnection(LaneFraming(), peer))
        self._pump = SocketPump(sock, self._connection)
        self._poller = select.poll()
        self._poller.register(self._pump.descriptor, select.POLLIN)
        self._polls_writes = False
        # Set while bytes move. Found set, it means that an interrupt came between a system call and its accounting.
        self._is_torn = False
        # It is pumped by a thread that polls it, or else by the keeper if it is parked, or else by a caller's loop.
        self._is_polled = self._is_parked = False
        # A loop goes on watching between calls, since starting to is slow. The descriptor is closed when none is left.
        self._watches: dict[asyncio.AbstractEventLoop, _Watch] = {}

    def round_trip(self, attempt: Attempt, frame: bytes, slots: Slots | None, deadline: float | None) -> Result | bool:
        """Send a call that has no body, and wait on this thread. If a Result with no body is all that comes, return it.

        Otherwise return whether the call was sent, as `begin` does, and leave the rest to the attempt's mailbox.
        """
        pump, connection = self._pump, self._connection
        try:
            with self._lock:
                if self._is_torn or self._polls_writes or connection.has_output or self._poller.poll(0):
                    return False
                if not self.is_open or attempt.is_withdrawn:
                    return False
                self._attempt, attempt.lane, attempt.bytes_sent = attempt, self, len(frame)
                self._is_torn = self._was_used = self._is_polled = True
                connection.note_lone_call(slots)
                pump.write(connection.framing.write(frame))
                self._is_torn = False
            seconds = (
                _LONGEST_POLL_SECONDS if deadline is None else min(deadline - time.monotonic(), _LONGEST_POLL_SECONDS)
            )
            if pump.wants_to_write or seconds <= 0 or not self._poller.poll(1000 * seconds):
                return True
            with self._lock:
                if self.is_open:
                    self._is_torn = True
                    try:
                        has_more = pump.read()
                        if not has_more and (result := connection.take_lone_result()) is not None:
                            self._attempt, attempt.lane, self._is_torn = None, None, False
                            return result
                        self._deliver()
                    except Exception as error:
                        has_more = False
                        self._fail(error)
                    self._is_torn = False
                    self._move(reads=has_more)
            return True
        finally:
            self._is_polled = False
            if not self.is_open:
                KEEPER.later(self._update_keeper)

    def block_until_event(self, mailbox: Mailbox, deadline: float | None) -> None:
        """Pump on this thread until the mailbox has an event, unless the keeper has the link."""
        try:
            with self._lock:
                if self._is_parked or not self.is_open:
                    return
                self._is_polled = True
            while mailbox.events.empty() and self.is_open:
                if self._polls_writes != self._pump.wants_to_write:
                    self._polls_writes = self._pump.wants_to_write
                    self._poller.modify(self._pump.descriptor, select.POLLIN | select.POLLOUT * self._polls_writes)
                seconds = _LONGEST_POLL_SECONDS if deadline is None else deadline - time.monotonic()
                if self._poller.poll(1000 * max(0.0, min(seconds, _LONGEST_POLL_SECONDS))):
                    with self._lock:
                        self._move(reads=True)
                if seconds <= 0 and mailbox.events.empty():
                    raise timed_out()
        finally:
            self._is_polled = False
            if not self.is_open:
                KEEPER.later(self._update_keeper)

    def watch_from(self, loop: asyncio.AbstractEventLoop) -> None:
        """Pump on this loop, which is the running one, unless the keeper has the link."""
        with self._lock:
            if self.is_open and not self._is_parked:
                self._watch(loop)

    def park(self) -> None:
        if not self._is_parked:
            self._is_parked = True
            KEEPER.later(self._update_keeper)

    def sever(self) -> None:
        with self._lock:
            if self.is_open:
                self._pump.shut_down()

    def look_after(self, now: float) -> bool:
        super().look_after(now)
        with self._lock:
            if self._attempt is None:
                if self.is_open and now > self._used_at:
                    self._watch(asyncio.get_running_loop())  # For a Goodbye or a cut.
                    return True
            elif self._is_torn:
                self._move(reads=False)
            elif not self._is_polled and now - self._used_at > _NEGLECT_SECONDS:
                self.park()
        return False

    def _catch_up(self) -> None:
        if self.is_open and self._poller.poll(0):
            self._move(reads=True)

    def _start_sending(self, attempt: Attempt) -> None:
        attempt.lane = self
        self._move(reads=False)

    def _send_more(self) -> None:
        self._move(reads=False)
        if self._is_parked and self._pump.wants_to_write:
            KEEPER.later(self._update_keeper)

    def _is_reusable(self) -> bool:
        if self._is_parked:
            self._is_parked = False
            KEEPER.later(self._update_keeper)
        return not (self._is_torn or self._pump.wants_to_write)

    def _move(self, reads: bool) -> None:
        if self._is_torn:
            self._close(OutcomeUnknown("the call was interrupted while it was moving bytes, and may have run"))
        if not self.is_open:
            return
        self._is_torn = self._was_used = True
        pump, connection = self._pump, self._connection
        try:
            while reads and self.is_open:
                reads = pump.read()
                self._deliver()
            if pump.wants_to_write or connection.has_output:
                pump.write()
                while connection.gone:
                    connection.gone.popleft()()
                if connection.progress:
                    self._report_progress()
        except Exception as error:
            self._fail(error)
        self._is_torn = False

    def _hang_up(self) -> None:
        self._pump.shut_down()
        KEEPER.later(self._update_keeper)

    def _update_keeper(self) -> None:
        loop = asyncio.get_running_loop()
        with self._lock:
            if self._is_parked and self.is_open:
                return self._watch(loop)
            if loop in self._watches:
                self._watches.pop(loop).stop()
            if self.is_open or self._is_polled:
                return
            self._watches = {other: watch for other, watch in self._watches.items() if not other.is_closed()}
            # Each comes back here once it has stopped watching.
            for other in self._watches:
                call_soon(other, self._pump_on, other)
            if not self._watches:
                self._pump.socket.close()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop not in self._watches:
            self._watches = {other: watch for other, watch in self._watches.items() if not other.is_closed()}
            self._watches[loop] = _Watch(loop, self._pump, self._pump_on)
        self._watches[loop].follow_writes()

    def _pump_on(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            if loop not in self._watches:
                return
            # A loop must not take the bytes that a thread's own poll is waiting for.
            if not self._is_polled and (self._attempt is None or (loop is KEEPER.loop) == self._is_parked):
                self._move(reads=True)
                if self.is_open:
                    return self._watches[loop].follow_writes()
            self._watches.pop(loop).stop()
            if not self.is_open:
                KEEPER.later(self._update_keeper)


class _Watch:
    """One loop's interest in one socket. Only that loop's thread touches it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pump: SocketPump, on_ready: Callable[[Any], None]) -> None:
        self._loop = loop
        self._pump = pump
        self._on_ready = on_ready
        self._writes = False
        # In a context of its own, or it would keep that of the call that began it.
        contextvars.Context().run(loop.add_reader, pump.descriptor, on_ready, loop)

    def follow_writes(self) -> None:
        if self._pump.wants_to_write and not self._writes:
            self._loop.add_writer(self._pump.descriptor, self._on_ready, self._loop)
        elif self._writes and not self._pump.wants_to_write:
            self._loop.remove_writer(self._pump.descriptor)
        else:
            return
        self._writes = not self._writes

    def stop(self) -> None:
        self._loop.remove_reader(self._pump.descriptor)
        if self._writes:
            self._loop.remove_writer(self._pump.descriptor)
