"""A child that users' code forks is no server: it has none of our signal handlers, and holds none of our lifelines."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import IO, Any

Handler = Callable[[int, FrameType | None], Any]

# For each signal: our handler, and the one that it displaced.
_handlers: dict[int, tuple[Handler, Any]] = {}
_private_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
_forking = threading.local()


def handle_signal(number: int, handler: Handler) -> None:
    """In this process alone. A pool ends its children with SIGTERM, and they would take it for a request to drain."""
    before = signal.signal(number, handler)
    if number in _handlers and before == _handlers[number][0]:
        before = displaced_handler(number)
    _handlers[number] = handler, signal.SIG_DFL if before is None else before


def displaced_handler(number: int) -> Any:
    return _handlers[number][1]


def keep_from_children(file: IO[bytes]) -> None:
    """For a pipe whose closing tells another process that this one is gone."""
    _private_files.add(file)


def _before() -> None:
    # Python forgets a signal that comes before the child is set up.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handlers)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for number, (ours, displaced) in _handlers.items():
        if signal.getsignal(number) == ours:
            signal.signal(number, displaced)
    if _handlers:
        signal.set_wakeup_fd(-1)
    _handlers.clear()
    for file in _private_files:
        if not file.closed:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_unblock, after_in_child=_in_child)
