"""Letting go of users' objects away from the network's loop, since a destructor may take any time."""

from __future__ import annotations

import asyncio
import functools
import gc
import sys
import time
import types
import weakref
from typing import Any

import numpy as np

from packcall._io.loop import call_soon
from packcall_server._runners.pool import ThreadPool

# A list of one object. Whoever empties it lets go of the object, however many have held the list.
Box = list[Any]

_THREADS = 64
_LEAST_DELAY_SECONDS, _MOST_DELAY_SECONDS = 1.0, 10.0
# A collection stops every thread, so within those delays ours take this share of the time.
_COLLECTING_SHARE = 0.01
_POLL_SECONDS = 0.01


class Disposer:
    """Make it on the network's loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPool(_THREADS, "packcall-dispose")
        weakref.finalize(self, self._threads.close)
        self._unfinished = 0
        # Those with a destructor that something else still refers to: perhaps only they themselves.
        self._survivors: list[Any] = []
        self._delay = _LEAST_DELAY_SECONDS

    def dispose(self, box: Box) -> None:
        """Callable from any thread, and from a finalizer."""
        call_soon(self._loop, self._start, self._let_go, box)

    async def finish(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        await asyncio.sleep(0)
        self._collect_survivors()
        while self._unfinished and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        self._threads.close()

    def _start(self, work: Any, box: Box) -> None:
        self._threads.submit(functools.partial(self._run, work, box))
        self._unfinished += 1

    def _run(self, work: Any, box: Box) -> None:
        try:
            work(box)
        finally:
            call_soon(self._loop, self._finished, box)

    def _let_go(self, box: Box) -> None:
        if not (is_referred_to_elsewhere(box) and _has_destructor_nearby(box[0])):
            box.clear()

    def _finished(self, box: Box) -> None:
        self._unfinished -= 1
        if box:
            if not self._survivors:
                self._loop.call_later(self._delay, self._collect_survivors)
            self._survivors.append(box.pop())

    def _collect_survivors(self) -> None:
        if self._survivors:
            survivors, self._survivors = self._survivors, []
            self._start(self._collect, survivors)

    def _collect(self, survivors: list[Any]) -> None:
        """Left to itself, Python collects a cycle on whichever thread allocates next."""
        may_be_in_cycle = [is_referred_to_elsewhere([survivors.pop()]) for _ in range(len(survivors))]
        if any(may_be_in_cycle):
            started = time.thread_time()
            gc.collect()
            delay = (time.thread_time() - started) / _COLLECTING_SHARE
            self._delay = min(max(delay, _LEAST_DELAY_SECONDS), _MOST_DELAY_SECONDS)


def is_referred_to_elsewhere(box: Box) -> bool:
    """A list, or a class with `__slots__`, has no weak references. A count means something only beside another."""
    alone = [object()]
    return sys.getrefcount(box[0]) > sys.getrefcount(alone[0])


def has_destructor(value: Any) -> bool:
    return isinstance(getattr(type(value), "__del__", None), types.FunctionType)


def memory_has_destructor(array: Any) -> bool:
    """Whether letting go of this array may run users' code."""
    while array is not None:
        if type(array) is np.ndarray:
            array = array.base
        elif type(array) is memoryview:
            array = array.obj
        elif has_destructor(array):
            return True
        else:
            array = array.base if isinstance(array, np.ndarray) else None
    return False


def _has_destructor_nearby(value: Any) -> bool:
    """In the value, its fields or its items."""
    if isinstance(value, types.FunctionType):
        near = gc.get_referents(*value.__closure__ or ())
    else:
        near = gc.get_referents(value)
        near += gc.get_referents(*(each for each in near if type(each) is dict))
    return any(map(has_destructor, (value, *near)))
