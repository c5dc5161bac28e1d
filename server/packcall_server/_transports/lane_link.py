"""The server's end of one direct lane, pumped by the server's loop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable

from packcall._errors import PackcallError
from packcall._io.socket_pump import TURN_SECONDS, SocketPump
from packcall._protocol import failures, names
from packcall._protocol.lane import LaneFraming
from packcall.v1.exchange_pb2 import ExchangeResponse
from packcall_server._transports.exchange import Exchange

logger = logging.getLogger("packcall.streams")


class LaneLink:
    transport = names.DIRECT
    _exchange: Exchange
    _pump: SocketPump

    def __init__(self, sock: socket.socket, on_close: Callable[[], None]) -> None:
        self.framing = LaneFraming()
        self._socket = sock
        self._descriptor = sock.fileno()
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._is_reading = self._is_writing = self._is_closed = False

    def serve(self, exchange: Exchange) -> None:
        self._exchange, self._pump = exchange, SocketPump(self._socket, exchange.connection)
        self._start_reading()
        self.flush()

    def refuse(self, error: PackcallError) -> None:
        """The client sends nothing until it has Hello, so no reset can overtake this."""
        frame = ExchangeResponse()
        failures.write_failure(error, frame.failure)
        with contextlib.suppress(OSError):
            self._socket.send(self.framing.write(frame.SerializeToString())[0])
        self.close(is_orderly=False)

    def flush(self) -> None:
        if self._is_closed:
            return
        pump = self._pump
        try:
            pump.write()
        except Exception:
            logger.exception("a lane failed")
            return self.close(is_orderly=False)
        if pump.wants_to_write != self._is_writing:
            self._is_writing = pump.wants_to_write
            if self._is_writing:
                self._loop.add_writer(self._descriptor, self.flush)
            else:
                self._loop.remove_writer(self._descriptor)
        if self._exchange.connection.gone:
            self._exchange.on_output()

    def pause_reading(self) -> None:
        self._is_reading = False
        self._loop.remove_reader(self._descriptor)

    def resume_reading(self) -> None:
        if not self._is_closed:
            self._start_reading()
            self._exchange.on_input()
            self.read()

    def close(self, is_orderly: bool) -> None:
        """Closing with bytes unread resets the connection, which would take the Goodbye with it."""
        if self._is_closed:
            return
        if is_orderly:
            self._pump.shut_down(socket.SHUT_WR)
            return
        self._is_closed, self._is_reading = True, False
        self._loop.remove_reader(self._descriptor)
        self._loop.remove_writer(self._descriptor)
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        self._socket.close()
        self._on_close()
        vars(self).pop("_exchange", None)

    def _start_reading(self) -> None:
        self._is_reading = True
        self._loop.add_reader(self._descriptor, self.read)

    def read(self) -> None:
        pump, turn_ends, has_more = self._pump, time.monotonic() + TURN_SECONDS, True
        try:
            while has_more and self._is_reading:
                has_more = pump.read() and (time.monotonic() < turn_ends or pump.holds_input())
                self._exchange.on_input()
        except OSError:
            self.close(is_orderly=False)
        except Exception:
            logger.exception("a lane failed")
            self.close(is_orderly=False)
