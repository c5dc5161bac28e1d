"""The server's end of one direct lane. Whoever holds its lock owns its exchange.

A busy lane has a thread, which reads a call, runs it and answers it. The loop reads the others: one that has been idle
for a second, one that found no thread free, and one whose thread is away in a function while something else happens.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from packcall._errors import PackcallError
from packcall._io.loop import call_soon
from packcall._io.socket_pump import SocketPump
from packcall._protocol import failures, names
from packcall._protocol.lane import LaneFraming
from packcall.v1.exchange_pb2 import ExchangeResponse
from packcall_server._runners.pool import ThreadPool
from packcall_server._transports.exchange import Exchange
from packcall_server._transports.link import ServerLink

logger = logging.getLogger("packcall.streams")

_IDLE_SECONDS = 1.0
# In place of the id of a thread that has yet to start.
_STARTING = -1


class LaneThreads:
    """At most `most` lanes have a thread. Each is one more in which a user's thread-local model is made."""

    def __init__(self, pool: ThreadPool, most: int) -> None:
        self.pool = pool
        self.most = most
        self.lanes: set[LaneLink] = set()


class LaneLink(ServerLink):
    transport = names.DIRECT
    _exchange: Exchange
    _pump: SocketPump
    _poller: select.poll

    def __init__(self, sock: socket.socket, threads: LaneThreads, on_close: Callable[[], None]) -> None:
        self.framing = LaneFraming()
        self.descriptor = sock.fileno()
        self._socket = sock
        self._threads = threads
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()
        # The thread that reads it, or 0 for the loop.
        self._reader = 0
        self._is_in_function = self._is_paused = self._is_closed = False
        self._polls_writes = self._loop_reads = self._loop_writes = False

    def serve(self, exchange: Exchange) -> None:
        self._exchange, self._pump = exchange, SocketPump(self._socket, exchange.connection)
        if not exchange.takes_calls:
            self._threads = LaneThreads(self._threads.pool, 0)
        self.post(self.flush)
        self._update_loop()

    def refuse(self, error: PackcallError) -> None:
        """The client sends nothing until it has Hello, so no reset can overtake this."""
        frame = ExchangeResponse()
        failures.write_failure(error, frame.failure)
        with contextlib.suppress(OSError):
            self._socket.send(self.framing.write(frame.SerializeToString())[0])
        self.close(is_orderly=False)

    def _serve_on_this_thread(self) -> None:
        me = threading.get_ident()
        with self._lock:
            if self._reader != _STARTING:
                return
            self._reader, self._poller, self._polls_writes = me, select.poll(), False
            self._poller.register(self.descriptor, select.POLLIN)
            exchange = self._exchange
        try:
            while self._reader == me and self._wait(_IDLE_SECONDS):
                with self._lock:
                    self._move(runs_here=True)
                    execution, exchange.to_run = exchange.to_run, None
                    self._is_in_function = execution is not None and self._reader == me
                if execution is not None:
                    with contextlib.suppress(StopIteration):
                        contextvars.Context().run(execution.run().send, None)
                    with self._lock:
                        if self._reader == me:
                            self._is_in_function = False
                        else:
                            self._threads.pool.finishing()
                        execution.end()
                    del execution
        finally:
            self._threads.pool.finishing()
            with self._lock:
                if self._reader == me:
                    self._give_to_loop()

    def post(self, work: Callable[..., object], *args: Any) -> None:
        with self._lock:
            if self._is_in_function and self._reader != threading.get_ident():
                self._give_to_loop()
            work(*args)

    def attend(self, signal: concurrent.futures.Future[Any], seconds: float) -> bool:
        """The lane's own thread reads what it waits for."""
        me, ends_at = threading.get_ident(), time.monotonic() + seconds
        with self._lock:
            is_mine = self._reader == me
            self._is_in_function &= not is_mine
        if not is_mine:
            return super().attend(signal, seconds)
        while self._reader == me and not signal.done() and seconds > 0 and self._wait(seconds):
            with self._lock:
                self._move(runs_here=False)
            seconds = ends_at - time.monotonic()
        with self._lock:
            if self._reader == me:
                self._is_in_function = True
                if not signal.done() or self._exchange.is_idle:
                    self._give_to_loop()
        return signal.done()

    def flush(self) -> None:
        if self._is_closed:
            return
        try:
            self._pump.write()
        except Exception:
            logger.exception("a lane failed")
            return self.close(is_orderly=False)
        is_polled = self._reader == threading.get_ident() and not self._is_in_function
        if self._pump.wants_to_write and not (self._loop_writes or is_polled):
            call_soon(self._loop, self._update_loop)
        if self._exchange.connection.gone:
            self._exchange.on_output()

    def pause_reading(self) -> None:
        self._is_paused = True
        self._give_to_loop()

    def resume_reading(self) -> None:
        self._is_paused = False
        if not self._is_closed:
            self._exchange.on_input()
            self._move(runs_here=False)
            self._give_to_loop()

    def close(self, is_orderly: bool) -> None:
        """Closing with bytes unread resets the connection, which would take the Goodbye with it."""
        with self._lock:
            if is_orderly:
                self._pump.shut_down(socket.SHUT_WR)
            elif not self._is_closed:
                self._is_closed = True
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
                self._give_to_loop()

    def look(self) -> None:
        """Read it now, unless its thread will. uvloop reports a reset only once, when a read may take other bytes."""
        with self._lock:
            if self._is_in_function:
                self._give_to_loop()
            if not self._reader:
                self._move(runs_here=False)

    def _wait(self, seconds: float) -> object:
        if self._polls_writes != self._pump.wants_to_write:
            self._polls_writes = not self._polls_writes
            self._poller.modify(self.descriptor, select.POLLIN | select.POLLOUT * self._polls_writes)
        return self._poller.poll(1000 * seconds)

    def _move(self, runs_here: bool) -> None:
        pump, has_more = self._pump, True
        try:
            while has_more and not (self._is_paused or self._is_closed):
                has_more = pump.read()
                self._exchange.on_input(runs_here)
            if pump.wants_to_write:
                self.flush()
        except OSError:
            self.close(is_orderly=False)
        except Exception:
            logger.exception("a lane failed")
            self.close(is_orderly=False)

    def _give_to_loop(self) -> None:
        self._reader, self._is_in_function = 0, False
        self._threads.lanes.discard(self)
        call_soon(self._loop, self._update_loop)

    # The rest runs on the loop.

    def _on_readable(self) -> None:
        threads = self._threads
        with self._lock:
            if len(threads.lanes) < threads.most and not (self._reader or self._is_paused or self._is_closed):
                with contextlib.suppress(RuntimeError):  # The system has no thread to give.
                    threads.pool.submit(self._serve_on_this_thread)
                    self._reader = _STARTING
                    threads.lanes.add(self)
            if not self._reader:
                self._move(runs_here=False)
            self._update_loop()

    def _on_writable(self) -> None:
        with self._lock:
            self.flush()
            self._update_loop()

    def _update_loop(self) -> None:
        with self._lock:
            reads = not (self._is_closed or self._is_paused or self._reader)
            writes = not self._is_closed and self._pump.wants_to_write
            if reads != self._loop_reads:
                self._loop.add_reader(self.descriptor, self._on_readable) if reads else self._loop.remove_reader(
                    self.descriptor
                )
            if writes != self._loop_writes:
                self._loop.add_writer(self.descriptor, self._on_writable) if writes else self._loop.remove_writer(
                    self.descriptor
                )
            self._loop_reads, self._loop_writes = reads, writes
            if self._is_closed and self._socket.fileno() >= 0:
                self._on_close()
                self._socket.close()
                vars(self).pop("_exchange", None)
