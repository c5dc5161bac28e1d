"""Leaving a process whose functions still run.

Python's usual exit aborts the process if a thread then returns from C++, as from onnxruntime or torch, and a library's
destructors crash a thread that is still inside it.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

logger = logging.getLogger("packcall.serve")

_WIND_DOWN_SECONDS = 0.5
_SAVE_SECONDS = 1.0
# The layers of a file, from the outside in. An archive is whole only once it is closed.
_TEXT, _ARCHIVE, _BUFFER = 1, 2, 3
_ARCHIVES = {"gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile", "zipfile.ZipFile", "shelve.Shelf"}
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


def save_files_at_exit() -> None:
    """For a process of our own, before the app is imported, so that the app's exit handlers come first."""
    atexit.register(save_files)


def exit_past_running_calls() -> None:
    """For a process of our own, once its server has stopped."""
    if not _wind_down():
        logger.warning("exiting while functions that outlasted --grace still run")
        atexit.unregister(_at_exit)
        try:
            atexit._run_exitfuncs()
        finally:
            os._exit(0)


def save_files(*, closes_archives: bool = True) -> None:
    """Write out what finished calls have left in the buffers of open files, as the last thing that the process does.

    Python's own exit does that only for a file that it frees, and a thread that is still there may hold the whole app.
    """
    gc.unfreeze()
    everything = gc.get_objects()
    # isinstance would wake other libraries' lazy proxies.
    layers = {kind: layer for kind in set(map(type, everything)) if (layer := _layer(kind))}
    for file in sorted((each for each in everything if type(each) in layers), key=lambda each: layers[type(each)]):
        with contextlib.suppress(Exception):
            if not isinstance(file, io.IOBase) or file.writable():
                _try_for_a_while(file.close if closes_archives and layers[type(file)] == _ARCHIVE else file.flush)


def _layer(kind: type) -> int:
    """0 for what is no file."""
    if issubclass(kind, io.TextIOWrapper):
        return _TEXT
    if issubclass(kind, io.BufferedWriter | io.BufferedRandom):
        return _BUFFER
    return _ARCHIVE if any(f"{each.__module__}.{each.__name__}" in _ARCHIVES for each in kind.__mro__) else 0


def _try_for_a_while(work: Callable[[], object]) -> None:
    """A function may be stuck inside the file, or its pipe may be full."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            work()

    thread = threading.Thread(target=attempt, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Some versions of Python start none while they exit.
        attempt()
    else:
        thread.join(_SAVE_SECONDS)


def _at_exit() -> None:
    while _stops:
        _stops.pop()()
    if _wind_down():
        return
    save_files(closes_archives=False)  # The program's other exit handlers may yet write to them.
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
