"""The pool of receive buffers, under interrupts, threads and fork."""

import itertools
import os
import sys
import threading
import weakref

import pytest

from packcall._values import buffers
from tests.support import MIB, wait_until


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0.12)
    return buffers.BufferPool(8 * MIB)


def interrupted_at(step, action):
    """Raise KeyboardInterrupt before that instruction of the pool's. Returns False if it has fewer."""
    steps = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != buffers.__file__:
            return None
        frame.f_trace_opcodes = True
        if event in ("line", "opcode") and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def test_an_interrupt_at_any_instant_shares_no_block_and_strands_none(pool):
    blocks = []
    for step in itertools.count():
        arrays = [pool.allocate(MIB) for _ in range(3)]
        assert len({array.ctypes.data for array in arrays}) == 3
        blocks += [weakref.ref(array.base.obj) for array in arrays]
        del arrays
        if not interrupted_at(step, lambda: pool.allocate(MIB)):
            break
    assert step > 10
    wait_until(lambda: not any(block() is not None for block in blocks))


def test_threads_never_get_the_same_block(pool):
    spoiled = []

    def work(mark):
        for _ in range(2000):
            array = pool.allocate(40_000)
            array.fill(mark)
            spoiled.extend([mark] * int(array.min() != mark or array.max() != mark))

    threads = [threading.Thread(target=work, args=[mark]) for mark in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert not spoiled


def test_the_heap_is_trimmed_while_idle_however_long_ago_the_last_transfer(pool, monkeypatch):
    trims = []
    monkeypatch.setattr(buffers, "_malloc_trim", lambda _: trims.append(threading.current_thread()))
    pool.allocate(MIB)
    wait_until(lambda: trims.count(pool._trimmer) >= 3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_what_it_holds_and_gives_back_what_it_frees(monkeypatch):
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0.12)
    inherited = buffers.allocate(MIB)
    inherited.fill(7)
    if not (child := os.fork()):
        try:
            array = buffers.allocate(MIB)
            array.fill(0)
            block = weakref.ref(array.base.obj)
            del array
            wait_until(lambda: block() is None)
            os._exit(int(inherited.min()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
