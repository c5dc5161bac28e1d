"""The sending side of a body: a payload's parts, cut into chunks."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

import numpy as np

from packcall._protocol import repeats
from packcall._protocol.framing import Buffers, Framing
from packcall._protocol.names import REPEATS
from packcall._protocol.slots import Slots, SlotsInFlight, shared_chunk_frame
from packcall._values import elements
from packcall._values.encode import Encoder, Part

CHUNK_BYTES = 2 << 20
# A larger body's header goes ahead alone, so that the call can be refused, and its pace watched, before the bytes come.
_MOST_JOINED_BYTES = 1 << 20
# A larger tree goes in a body, where the receiver can see its size before parsing it.
LARGE_TREE_BYTES = 256 << 10


class Source:
    """The bodies that follow one frame. Making one completes the encoder's payload."""

    __slots__ = ("_bodies", "size")

    def __init__(self, encoder: Encoder | None = None, peer_features: Container[str] = ()) -> None:
        self._bodies: list[tuple[int, list[Part]]] = []
        self.size = 0
        if encoder is None:
            return
        payload = encoder.payload
        tree = payload.SerializeToString()
        if len(tree) > LARGE_TREE_BYTES:
            payload.Clear()
            self.size = payload.tree_size = len(tree)
            self._bodies.append((len(tree), [tree]))
        if encoder.body_size:
            payload.body_size, parts = encoder.body_size, encoder.parts
            if len(parts) > 1 and REPEATS in peer_features:
                parts = repeats.leave_out(payload, parts)
            self.size += payload.body_size
            self._bodies.append((payload.body_size, parts))

    def messages(
        self, header: bytes, framing: Framing, slots: Slots | None, in_flight: SlotsInFlight
    ) -> Iterator[tuple[Buffers, int] | None]:
        """Yield the header and the chunks, each with the bytes done after it, or None to wait for a SharedAck."""
        if slots or not (self.size <= _MOST_JOINED_BYTES and framing.joins_first_chunk):
            yield framing.write(header), 0
            header = b""
        done = 0
        for size, parts in self._bodies:
            if size <= CHUNK_BYTES and not slots:
                done += size
                message, header = framing.write_chunk(header, 0, size, views_of(parts)), b""
                yield message, done
                continue
            cursor = _Cursor(parts)
            begin = 0
            while begin < size:
                slot = in_flight.claim(slots) if slots else None
                if slots and slot is not None:
                    end = min(size, begin + slots.slot_size)
                    stamp = slots.write(slot, cursor.take(end - begin))
                    message = framing.write(shared_chunk_frame(begin, end, slot, stamp))
                elif slots and in_flight:
                    yield None
                    continue
                else:
                    end = min(size, begin + CHUNK_BYTES)
                    message, header = framing.write_chunk(header, begin, end, cursor.take(end - begin)), b""
                done += end - begin
                begin = end
                yield message, done


NO_BODY = Source()
_NOTHING = memoryview(b"")
_BYTE = np.dtype(np.uint8)


class _Cursor:
    def __init__(self, parts: Iterable[Part]) -> None:
        self._views = views_of(parts)
        self._rest = _NOTHING

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            piece, self._rest = self._rest or next(self._views), _NOTHING
            if len(piece) > size:
                piece, self._rest = piece[:size], piece[size:]
            size -= len(piece)
            yield piece


def views_of(parts: Iterable[Part]) -> Iterator[memoryview]:
    for part in parts:
        if isinstance(part, bytes):
            yield memoryview(part)
        elif part.flags.c_contiguous and part.dtype.isnative:
            yield part.ravel().view(_BYTE).data
        elif part.nbytes <= CHUNK_BYTES:
            yield elements.as_bytes(part).data
        elif len(part) == 1:
            yield from views_of([part[0]])
        else:
            # A strided array is put in order a piece at a time, never all at once.
            rows = max(1, CHUNK_BYTES * len(part) // part.nbytes)
            yield from views_of(part[start : start + rows] for start in range(0, len(part), rows))
