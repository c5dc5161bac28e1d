"""The pool of receive buffers, under interrupts, threads and fork."""

import itertools
import os
import random
import sys
import threading
import weakref

import pytest

from packcall._values import buffers
from tests.support import MIB


@pytest.fixture
def pool():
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


def test_an_interrupt_at_any_instant_shares_no_block_and_strands_none(pool, monkeypatch):
    blocks = []
    for step in itertools.count():
        arrays = [pool.allocate(MIB) for _ in range(3)]
        assert len({array.ctypes.data for array in arrays}) == 3
        blocks += blocks_of(arrays)
        del arrays
        if not interrupted_at(step, lambda: pool.allocate(MIB)):
            break
    assert step > 10
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", -1)
    pool.drop_idle()
    assert not alive(blocks)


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


def blocks_of(arrays):
    return [weakref.ref(array.base.obj) for array in arrays]


def alive(blocks):
    return sum(block() is not None for block in blocks)


def test_it_keeps_no_more_than_its_capacity_and_nothing_that_is_idle(pool, monkeypatch):
    blocks = blocks_of([pool.allocate(2 * MIB) for _ in range(6)])
    pool.drop_idle()
    assert alive(blocks) == 4
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", -1)
    pool.drop_idle()
    assert alive(blocks) == 0


def test_tensors_of_every_size_leave_a_few_blocks():
    pool, rng, blocks = buffers.BufferPool(1024 * MIB), random.Random(0), {}
    for _ in range(300):
        array = pool.allocate(rng.randrange(MIB, 32 * MIB))
        blocks[id(array.base.obj)] = weakref.ref(array.base.obj)
        del array
        assert sum(len(block()) for block in blocks.values() if block() is not None) < 5 * 32 * MIB


def test_the_same_sizes_again_take_no_new_block():
    pool, sizes = buffers.BufferPool(1024 * MIB), [64 << 10] * 100 + [5 * MIB, 20 * MIB, 20 * MIB]
    blocks = blocks_of([pool.allocate(size) for size in sizes])
    again = [pool.allocate(size) for size in sizes]
    assert {id(array.base.obj) for array in again} == {id(block()) for block in blocks}


def test_after_drop_all_a_block_is_freed_with_its_array(pool):
    held = pool.allocate(MIB)
    blocks = blocks_of([held, pool.allocate(MIB)])
    pool.drop_all()
    assert alive(blocks) == 1
    del held
    assert alive(blocks) == 0


def test_it_starts_no_thread(pool):
    before = set(threading.enumerate())
    pool.allocate(MIB)
    assert set(threading.enumerate()) <= before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_what_it_holds():
    inherited = buffers.allocate(MIB)
    inherited.fill(7)
    if not (child := os.fork()):
        try:
            buffers.allocate(MIB).fill(0)
            os._exit(int(inherited.min()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
