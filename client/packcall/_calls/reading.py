"""Who is reading which generator. A call that such a reader waits for says so, and the server can see a deadlock."""

from __future__ import annotations

import asyncio
import threading
import weakref
from dataclasses import dataclass

from packcall._io.loop import LoopDriver
from packcall._io.waiter import Waiter
from packcall.v1.exchange_pb2 import OpenIteration


@dataclass(eq=False)
class Reading:
    session: object
    number: int
    # The thread or task that asked for an item last, or else the one that made the call and waited for it.
    reader: object = None
    credit: int = 0
    was_declared: bool = False


open_readings: set[Reading] = set()


def current_reader(waiter: Waiter) -> object:
    return weakref.ref((isinstance(waiter, LoopDriver) and asyncio.current_task()) or threading.current_thread())


def declare_readings(session: object, waiter: Waiter) -> list[OpenIteration]:
    """Those that this thread or task reads."""
    reader = current_reader(waiter)
    readings = [each for each in open_readings.copy() if each.reader == reader and each.session is session]
    for reading in readings:
        reading.was_declared = True
    return [OpenIteration(number=each.number, credit=each.credit) for each in readings]
