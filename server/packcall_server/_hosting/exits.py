"""Leaving a process whose functions still run.

Python's usual exit aborts the process if a thread then returns from C++, as from onnxruntime or torch, and a library's
destructors crash a thread that is still inside it.
"""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

logger = logging.getLogger("packcall.serve")

_WIND_DOWN_SECONDS = 0.5
_POLL_SECONDS = 0.01
# Where the threads that run functions begin.
_RUNNERS = ("packcall_server._runners.pool", "packcall_server._runners.loop")

# This also keeps a server alive that nothing else holds.
_stops: list[Callable[[], object]] = []


def stop_at_exit(stop: Callable[[], object]) -> Callable[[], None]:
    """For a server in someone else's program. Return what withdraws it."""
    # Last in, so that it runs before the exit handlers of the libraries that functions use.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    _stops.append(stop)
    return lambda: _stops.remove(stop) if stop in _stops else None


def exit_past_running_calls() -> None:
    """For a process of our own, once its server has stopped."""
    if not _wind_down():
        logger.warning("exiting while functions that outlasted --grace still run")
        atexit.unregister(_at_exit)
        try:
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(0)


def _at_exit() -> None:
    while _stops:
        _stops.pop()()
    if _wind_down():
        return
    # The program's exit status is not ours to know, so it must leave in the usual way.
    for thread in _our_threads():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
    if not _wind_down() and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # Given the status, and run before any destructor.


def _wind_down() -> bool:
    deadline = time.monotonic() + _WIND_DOWN_SECONDS
    while (threads := _our_threads()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return not threads


def _our_threads() -> list[int]:
    return [
        thread
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        and any(frame.f_globals.get("__name__") in _RUNNERS for frame, _ in traceback.walk_stack(top))
    ]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stops.clear)
