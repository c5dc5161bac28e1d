"""Making threads that run pure Python take turns, a few at a time, so that the server's loop gets the global lock.

Each time that the loop wants the lock, it waits about 5 ms for each such thread, and one health check wants it a dozen
times. A shorter switch interval does not help: past a few dozen threads, the switching takes all the cores. So while
the lock is scarce, busy threads are made to call a hook, as by a debugger, and wait in it. They lose nothing, since
only one could run anyway, and at other times they pay nothing.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

_FEWEST_AT_ONCE = 2
_WATCH_SECONDS = 0.2
_TURN_SECONDS = 0.03
_MOMENT_SECONDS = 0.002
# A wait for the global lock below which twice as many may run, and above which half as many.
_LOW_LAG_SECONDS, _HIGH_LAG_SECONDS = 0.01, 0.05
# A thread that is this far past its turn goes on by itself, in case it holds what the loop needs.
_PATIENCE_SECONDS = 1.0
# Where it is likely to.
_NO_WAITING_IN = ("packcall", "logging", "threading", "importlib", "concurrent.")

_lock = threading.Lock()
_is_watching = False
# By each thread's id: its PyThreadState, and what tells its job.
_enrolled: dict[int, tuple[int, Callable[[], object]]] = {}
_wanted: set[int] = set()
_waiting: collections.OrderedDict[int, threading.Lock] = collections.OrderedDict()


@contextlib.contextmanager
def enrolled(job: Callable[[], object]) -> Iterator[None]:
    """This thread may be made to wait while `job` returns anything but None."""
    global _is_watching
    with _lock:
        _enrolled[threading.get_ident()] = _thread_state(), job
        if len(_enrolled) > _FEWEST_AT_ONCE and not _is_watching:
            with contextlib.suppress(RuntimeError):  # No thread to be had.
                threading.Thread(target=_watch, name="packcall-crowding", daemon=True).start()
                _is_watching = True
    try:
        yield
    finally:
        with _lock:
            _enrolled.pop(threading.get_ident(), None)


def _watch() -> None:
    """On a thread of its own, since one turn of a crowded loop can take minutes."""
    global _is_watching
    while True:
        if _lag_after(_WATCH_SECONDS) > _HIGH_LAG_SECONDS:
            _thin_out()
        with _lock:
            if len(_enrolled) <= _FEWEST_AT_ONCE:
                _is_watching = False
                return


def _thin_out() -> None:
    """Return once the lock is easy to get with all threads running."""
    at_once, jobs = _FEWEST_AT_ONCE, _jobs()
    while len(jobs) > at_once:
        # A job that began since the last turn may be a short one, and goes unhindered.
        earlier, jobs = jobs, _jobs()
        if not _catch({ident for ident, _ in jobs & earlier}):
            break
        _let_the_loop_work()
        _let_go(at_once)
        lag = _lag_after(_TURN_SECONDS)
        if lag < _LOW_LAG_SECONDS:
            at_once *= 2
        elif lag > _HIGH_LAG_SECONDS:
            at_once = max(_FEWEST_AT_ONCE, at_once // 2)
    _let_go(len(_waiting))


def _lag_after(seconds: float) -> float:
    due = time.monotonic() + seconds
    time.sleep(seconds)
    return time.monotonic() - due


def _jobs() -> set[tuple[int, int]]:
    with _lock:
        return {(ident, id(job())) for ident, (_, job) in _enrolled.items() if job() is not None}


def _catch(threads: set[int]) -> bool:
    """Return whether any waits. Those that do not come at once are not running Python."""
    with _lock:
        _wanted.update(threads.intersection(_enrolled).difference(_waiting.copy()))
        is_hooked = _hook({ident: _enrolled[ident][0] for ident in _wanted.copy()})
    if is_hooked:
        left = 0
        while len(_wanted) != left:
            left = len(_wanted)
            time.sleep(_MOMENT_SECONDS)
        _unhook()
    _wanted.clear()
    return bool(_waiting)


def _let_the_loop_work() -> None:
    """For as long as the process is seen to work, up to a turn."""
    ends = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < ends:
        used = time.process_time()
        time.sleep(_MOMENT_SECONDS)
        if time.process_time() - used < _MOMENT_SECONDS / 4:
            return


def _forget_threads() -> None:
    global _lock, _is_watching
    _lock, _is_watching = threading.Lock(), False
    for threads in (_enrolled, _wanted, _waiting):
        threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def _let_go(count: int) -> None:
    with contextlib.suppress(KeyError):
        for _ in range(count):
            _waiting.popitem(last=False)[1].release()


def _wait_for_turn(frame: FrameType) -> None:
    ident = threading.get_ident()
    has_job = ident in _wanted and ident in _enrolled and _enrolled[ident][1]() is not None
    if has_job and not str(frame.f_globals.get("__name__")).startswith(_NO_WAITING_IN):
        _wanted.discard(ident)
        turn = threading.Lock()
        turn.acquire()
        _waiting[ident] = turn
        turn.acquire(timeout=_PATIENCE_SECONDS + len(_waiting) * _TURN_SECONDS)
        _waiting.pop(ident, None)


if sys.version_info >= (3, 12):
    _TOOL = 4  # Python reserves no meaning for this one.
    _EVENTS = sys.monitoring.events.JUMP, sys.monitoring.events.PY_START

    def _thread_state() -> int:
        return 0

    def _on_event(*event: object) -> None:
        _wait_for_turn(sys._getframe(1))

    def _hook(threads: dict[int, int]) -> bool:
        if sys.monitoring.get_tool(_TOOL) is not None:
            return False
        sys.monitoring.use_tool_id(_TOOL, "packcall")
        for event in _EVENTS:
            sys.monitoring.register_callback(_TOOL, event, _on_event)
        sys.monitoring.set_events(_TOOL, sum(_EVENTS))
        return True

    def _unhook() -> None:
        sys.monitoring.set_events(_TOOL, 0)
        sys.monitoring.free_tool_id(_TOOL)

else:
    # These versions have no public way to trace another thread.
    _TraceFunction = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    _thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    _set_trace = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, _TraceFunction, ctypes.c_void_p)(
        ("_PyEval_SetTrace", ctypes.pythonapi)
    )

    def _on_event(*event: object) -> int:
        sys.settrace(None)
        _wait_for_turn(sys._getframe(1))
        return 0

    _trace_once = _TraceFunction(_on_event)

    def _hook(threads: dict[int, int]) -> bool:
        if threading.gettrace() is not None:  # A debugger's, or coverage's.
            return False
        frames = sys._current_frames()
        for ident, state in threads.items():
            if ident in frames and frames[ident].f_trace is None:
                _set_trace(state, _trace_once, None)
        frames.clear()  # It holds this very frame, and so would keep them all until a collection.
        return True

    def _unhook() -> None:
        pass
