"""The receiving side of a body: chunks, copied straight into each segment's own allocation."""

from __future__ import annotations

from packcall._errors import ProtocolError
from packcall._protocol import framing, repeats
from packcall._protocol.source import LARGE_TREE_BYTES
from packcall._protocol.tree_size import TREE_GROWTH
from packcall._values import buffers
from packcall._values.decode import Decoder, Filled, Importer, Span, ValueLimits
from packcall._values.elements import Array
from packcall._values.survey import find_segments
from packcall.v1.exchange_pb2 import Payload

_NOTHING = memoryview(bytearray())


class Sink:
    """One payload on its way in. Whenever it is `unplanned`, its owner calls `plan` or `discard`."""

    # As these stand, it has no body.
    size = missing = _tree_size = _body_size = _position = 0
    unplanned = _discarding = False
    # If set, `plan` refuses values past these before it allocates.
    limits: ValueLimits | None = None
    _originals: repeats.Originals | None = None
    _tree: buffers.BytesBuffer | None = None
    _targets: list[Filled]
    _target = _NOTHING

    def __init__(self, payload: Payload, frame_size: int = 0) -> None:
        self.payload = payload
        # The second is an upper bound on the memory that it takes before its values are built.
        self.wire_size = self.decoded_size = frame_size
        # Worth planning and decoding away from an event loop.
        self.is_large = frame_size > LARGE_TREE_BYTES
        self._parts: dict[Span, Filled] = {}
        if payload.body_size or payload.tree_size:
            self._expect_bodies(payload.tree_size, payload.body_size)

    def _expect_bodies(self, tree_size: int, body_size: int) -> None:
        payload = self.payload
        if tree_size < 0 or body_size < 0:
            raise ProtocolError(f"a payload of {min(tree_size, body_size)} bytes")
        if tree_size and (payload.values or payload.keywords):
            raise ProtocolError("a payload with values both in its frame and in a body")
        self._tree_size, self._body_size, self._targets = tree_size, body_size, []
        self.size = self.missing = tree_size + body_size
        self.wire_size += self.size
        self.decoded_size += body_size + tree_size * TREE_GROWTH
        if body_size and payload.repeats:
            self._originals = repeats.read(payload)
            self.decoded_size += repeats.size_of(self._originals)
        self.unplanned = True
        self.is_large |= tree_size > LARGE_TREE_BYTES

    def plan(self, into: Array | None = None) -> None:
        """Make room for the next body. `into` takes the place of the allocation of a body's only segment."""
        self.unplanned = False
        if self._tree_size and self._tree is None:
            self._tree = buffers.BytesBuffer(self._tree_size)
            self._targets = [self._tree]
            return
        if self._tree is not None:
            self.payload, self._tree = framing.parse(Payload, self._tree.finish()), None
            if self.payload.tree_size or self.payload.body_size or self.payload.repeats:
                raise ProtocolError("a tree that declares sizes of its own")
        if not self._body_size:
            return  # Nothing to allocate, and the decoder checks the limits too.
        spans, binary_spans, is_slow = find_segments(self.payload, self.limits)
        if originals := self._originals:
            _check_tiling(spans, self._body_size + repeats.size_of(originals))
            spans = repeats.without(originals, spans, binary_spans)
        elif spans != [(0, self._body_size)]:
            _check_tiling(spans, self._body_size)
        if is_slow or originals:
            self.is_large = True
        parts = self._parts
        if into is not None and spans == [(0, len(into))] and not originals:
            parts[spans[0]] = into
        else:
            for span in spans:
                parts[span] = (buffers.BytesBuffer if span in binary_spans else buffers.allocate)(span[1] - span[0])
        self._targets = [*parts.values()][::-1]

    def discard(self) -> None:
        """Check the rest of the chunks, and keep nothing."""
        self._discarding, self.unplanned = True, False
        self._parts, self._targets, self._target = {}, [], _NOTHING

    def write(self, begin: int, end: int, data: memoryview) -> None:
        if begin != self._position:
            raise ProtocolError(f"a chunk that begins at {begin} where the one at {self._position} is due")
        if not begin < end <= self._limit() or end - begin != len(data):
            raise ProtocolError(f"a chunk [{begin}, {end}) with {len(data)} bytes, in a body of {self._limit()}")
        self.append(data)

    def check_next(self, size: int) -> None:
        """Before a chunk comes in pieces, by `append` or by `room` and `filled`."""
        if self._position + size > self._limit():
            raise ProtocolError(f"a chunk [{self._position}, {self._position + size}) in a body of {self._limit()}")

    def append(self, data: memoryview) -> None:
        if not self._discarding:
            self._copy(data)
        self._advance(len(data))

    def room(self) -> memoryview:
        """Lend the memory that the next bytes belong in, up to the end of their segment."""
        if not (self._target or self._discarding):
            self._target = self._targets.pop().data
        return self._target

    def filled(self, size: int) -> None:
        self._target = self._target[size:] or _NOTHING
        self._advance(size)

    def _advance(self, size: int) -> None:
        in_tree = self.missing > self._body_size
        self.missing -= size
        self._position = (self._position + size) % (self._tree_size if in_tree else self._body_size)
        if not self._position:
            self._target = _NOTHING
            self.unplanned = in_tree and not self._discarding

    def _limit(self) -> int:
        return self._tree_size if self.missing > self._body_size else self._body_size

    def decoder(self, importer: Importer) -> Decoder:
        """Hand the bytes over, so that they live no longer than the values that are made of them."""
        parts, self._parts = self._parts, {}
        if self._originals:
            repeats.fill(self._originals, parts)
        return Decoder(self.payload, parts, importer)

    def _copy(self, data: memoryview) -> None:
        position, end, target = 0, len(data), self._target
        while position < end:
            target = target or self._targets.pop().data
            if (reach := position + len(target)) > end:
                target[: end - position] = data[position:]
                self._target = target[end - position :]
                return
            target[:] = data[position:reach]
            position, target = reach, _NOTHING
        self._target = target


def _check_tiling(spans: list[Span], size: int) -> None:
    """This sorts them."""
    spans.sort()
    covered = 0
    for begin, end in spans:
        if not 0 <= begin < end <= size:
            raise ProtocolError(f"the segment [{begin}, {end}) is empty or lies outside a body of {size} bytes")
        if begin != covered:
            fault = "overlaps another" if begin < covered else f"leaves a gap from {covered}"
            raise ProtocolError(f"the segment [{begin}, {end}) {fault}")
        covered = end
    if covered != size:
        raise ProtocolError(f"the segments leave a gap from {covered} to the body's end at {size}")
