"""Presses Ctrl-C at random moments in each of a client's methods. It needs the main thread, and so a process."""

import faulthandler
import itertools
import random
import sys
import time

import numpy as np

import packcall
from tests.support import on_link, wait_until
from tests.support.keyboard import Keyboard

address, link, presses = sys.argv[1], sys.argv[2], int(sys.argv[3])
client = on_link(packcall.connect(address, timeout=60, shared_memory=sys.argv[4] == "shared"), link)
echo, kept = client.function("echo"), client.put("kept")
array = np.arange(100_000, dtype=np.uint32)


def new_client():
    with packcall.connect(address, timeout=60) as other:
        assert other.call("echo", 1) == 1


def ref():
    with client.put(1) as held:
        assert held.fetch() == 1


def check(is_right):
    assert is_right


WORK = [
    *[lambda: check(echo(1) == 1)] * 4,
    *[lambda: check(np.array_equal(echo(array), array))] * 3,
    lambda: check(echo.submit(2).result() == 2),
    lambda: echo.submit(array).cancel(),
    lambda: check(list(echo.map(range(20))) == list(range(20))),
    lambda: check(sum(client.call("count", 5)) == 10),
    lambda: check(client.call("apply", lambda: 3) == 3),
    lambda: check(client.status().state == "serving"),
    ref,
    new_client,
]


def seconds_for(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


keyboard = Keyboard()
chance, landed = random.Random(0), 0
for work, seconds in itertools.cycle([(work, min(seconds_for(work) for _ in range(3))) for work in WORK]):
    faulthandler.dump_traceback_later(100, exit=True)
    try:
        keyboard.press_in(chance.uniform(1e-6, 2 * seconds))
        while keyboard.is_armed:
            work()
    except KeyboardInterrupt:
        landed += 1
    if landed >= presses:
        break

for work in WORK:
    work()
assert kept.fetch() == "kept"
wait_until(lambda: not client.status().running_calls, 60)
print("usable")
