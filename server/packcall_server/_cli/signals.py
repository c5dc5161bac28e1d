"""The signals of `packcall serve`. Without handlers, a container's first process would ignore SIGTERM."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from packcall_server._hosting import forks

logger = logging.getLogger("packcall.serve")

INTERRUPTED_EXIT = 128 + signal.SIGINT
_SIGHUP = getattr(signal, "SIGHUP", None)
_SECONDS_TO_LEAVE_AN_IMPORT = 2.0
# For objects, workers, hooks, threads and exit handlers to finish.
_SECONDS_PAST_GRACE = 30.0
# A signal that comes just before a wait begins, or to another thread, is not handled until the wait ends.
_WAKE_SECONDS = 0.25


class StopRequest:
    def __init__(self) -> None:
        self.signal_name = ""
        self.grace = 0.0
        self._interrupts = False
        # Unlike an Event, this may be set from a handler while the same thread is waiting on it.
        self._arrivals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
        self._outlives_terminal = _SIGHUP is not None and signal.getsignal(_SIGHUP) == signal.SIG_IGN

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Within this block a request also raises KeyboardInterrupt, so that slow start-up code unwinds."""
        self._interrupts = True
        try:
            self.listen()
            yield
        finally:
            self._interrupts = False
            self.listen()

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """An import may sit in native code, catch everything, or take the signal itself. It has nothing to undo."""
        reading, writing = socket.socketpair()
        is_over = threading.Event()

        def watch() -> None:
            with reading:
                while (number := reading.recv(1)) and not is_over.is_set():
                    if number[0] == signal.SIGTERM:
                        self._request(signal.SIGTERM)
                        if not is_over.wait(_SECONDS_TO_LEAVE_AN_IMPORT):
                            os._exit(0)

        threading.Thread(target=watch, name="packcall-signals", daemon=True).start()
        writing.setblocking(False)
        signal.set_wakeup_fd(writing.fileno())
        try:
            yield
        finally:
            is_over.set()
            signal.set_wakeup_fd(-1)
            writing.close()
        self.listen()  # An imported library may have put its own handlers in place.
        if self.signal_name:
            raise KeyboardInterrupt

    def is_set(self) -> bool:
        return bool(self.signal_name)

    def wait(self, on_hangup: Callable[[], object]) -> None:
        while not self.signal_name:
            try:
                self._arrivals.get(timeout=_WAKE_SECONDS)
            except queue.Empty:
                continue
            if not self.signal_name:
                try:
                    on_hangup()
                except Exception as error:
                    logger.error("on SIGHUP: %s", error)

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            forks.handle_signal(number, self._handle)
        if _SIGHUP is not None:
            forks.handle_signal(_SIGHUP, self._handle_hangup)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A person's second Ctrl-C means now. Supervisors repeat SIGTERM without meaning that.
        if self.signal_name and number == signal.SIGINT:
            os._exit(INTERRUPTED_EXIT)
        self._request(number)
        if self._interrupts:
            self._interrupts = False
            raise KeyboardInterrupt

    def _handle_hangup(self, number: int, frame: FrameType | None) -> None:
        closed = [descriptor for descriptor in self._terminals if not os.isatty(descriptor)]
        for descriptor in closed:  # Or a `print` would fail its call.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if closed and not self._outlives_terminal:
            self._handle(number, frame)
        self._arrivals.put(None)
        if callable(apps_own := forks.displaced_handler(number)):
            apps_own(number, frame)

    def _request(self, number: int) -> None:
        if not self.signal_name:
            # This works even if what hangs holds the global lock. To exit might cut short a hook that is saving work.
            faulthandler.dump_traceback_later(min(self.grace + _SECONDS_PAST_GRACE, 1e9), file=2)
        self.signal_name = self.signal_name or signal.Signals(number).name
        self._arrivals.put(None)
