"""The slots of a shared mapping, through which chunks move on one host. exchange.proto gives the layout."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable

from packcall._errors import ProtocolError
from packcall.v1.exchange_pb2 import ExchangeRequest, SharedChunk

STAMP_BYTES = 4096
# Enough for the two ends to copy at the same time, while leaving slots for other streams.
_SLOTS_PER_STREAM = 4


def mapping_size(slots: int, slot_size: int) -> int:
    return STAMP_BYTES + 2 * slots * slot_size


class Slots:
    """One end's view of a mapping. All the streams of one client share it."""

    def __init__(self, name: str, memory: memoryview, slots: int, slot_size: int, *, is_client: bool) -> None:
        self.name = name
        self.slot_size = slot_size
        self._stamps = memory[:STAMP_BYTES].cast("Q")
        self._data = memory[STAMP_BYTES:]
        halves = range(slots), range(slots, 2 * slots)
        own, self._theirs = halves if is_client else reversed(halves)
        self.free = collections.deque(reversed(own))
        self._next_stamp = itertools.count(1)

    def write(self, slot: int, pieces: Iterable[memoryview]) -> int:
        stamp = self._stamps[slot] = next(self._next_stamp)
        position = slot * self.slot_size
        for piece in pieces:
            self._data[position : position + len(piece)] = piece
            position += len(piece)
        return stamp

    def view(self, chunk: SharedChunk) -> memoryview:
        size = chunk.segment.end - chunk.segment.begin
        if chunk.slot not in self._theirs or not 0 < size <= self.slot_size:
            raise ProtocolError(f"a shared chunk of {size} bytes in slot {chunk.slot}, outside the sender's slots")
        return self._data[chunk.slot * self.slot_size :][:size]

    def confirm(self, chunk: SharedChunk) -> None:
        if self._stamps[chunk.slot] != chunk.stamp:
            raise ProtocolError("a shared chunk whose slot was used again before it was read")


class SlotsInFlight:
    """The slots that one stream has filled and its peer has yet to read. Only the sending thread touches it."""

    def __init__(self) -> None:
        self._filled: collections.deque[tuple[Slots, int]] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self._filled)

    def claim(self, slots: Slots) -> int | None:
        if len(self._filled) >= _SLOTS_PER_STREAM:
            return None
        try:
            slot = slots.free.pop()
        except IndexError:
            return None
        self._filled.append((slots, slot))
        return slot

    def acknowledge(self) -> None:
        if self._filled:
            slots, slot = self._filled.popleft()
            slots.free.append(slot)

    def close(self) -> None:
        while self._filled:
            self.acknowledge()


def shared_chunk_frame(begin: int, end: int, slot: int, stamp: int) -> bytes:
    frame = ExchangeRequest()
    chunk = frame.shared_chunk
    chunk.segment.begin, chunk.segment.end, chunk.slot, chunk.stamp = begin, end, slot, stamp
    return frame.SerializeToString()
