"""SIGTERM and SIGINT, as a request to stop. Without handlers, a container's first process would ignore SIGTERM."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
from collections.abc import Iterator
from types import FrameType

INTERRUPTED_EXIT = 128 + signal.SIGINT


class StopRequest:
    def __init__(self) -> None:
        self.signal_name = ""
        self._interrupts = False
        # Unlike an Event, this may be set from a handler while the same thread is waiting on it.
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Within this block a request also raises KeyboardInterrupt, so that slow start-up code unwinds."""
        self._interrupts = True
        try:
            self._listen()
            yield
        finally:
            self._interrupts = False
            self._listen()  # An imported library may have put its own handlers in place.

    def wait(self) -> None:
        self._arrivals.get()

    def _listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal_name:
            # A person's second Ctrl-C means now. Supervisors repeat SIGTERM without meaning that.
            if number == signal.SIGINT:
                os._exit(INTERRUPTED_EXIT)
            return
        self.signal_name = signal.Signals(number).name
        self._arrivals.put(None)
        if self._interrupts:
            raise KeyboardInterrupt
