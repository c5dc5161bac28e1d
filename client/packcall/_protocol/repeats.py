"""`Payload.repeats`: segments that are left out of a body, because an earlier one has the same bytes."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import cast

from packcall._errors import ProtocolError
from packcall._values import buffers, repeats
from packcall._values.decode import Filled, Span, span_of
from packcall._values.elements import Array
from packcall._values.encode import Part
from packcall.v1.exchange_pb2 import Payload
from packcall.v1.value_pb2 import Segment

# For each repeat, the segment that it copies.
Originals = dict[Span, Span]


def leave_out(payload: Payload, parts: list[Part]) -> list[Part]:
    """List the payload's repeats, take them off its `body_size`, and return the parts that travel."""
    if not (found := repeats.find(parts)):
        return parts
    edges = [0, *itertools.accumulate(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)]
    del payload.repeats[:]
    for index, original in found.items():
        payload.repeats.add(segment=Segment(begin=edges[index], end=edges[index + 1]), source=edges[original])
    payload.body_size = edges[-1] - sum(edges[index + 1] - edges[index] for index in found)
    return [part for index, part in enumerate(parts) if index not in found]


def read(payload: Payload) -> Originals:
    if len(payload.repeats) > repeats.MOST:
        raise ProtocolError(f"{len(payload.repeats)} repeats; the most is {repeats.MOST}")
    originals = {}
    for repeat in payload.repeats:
        begin, end = span = span_of(repeat.segment)
        if begin >= end or span in originals:
            raise ProtocolError(f"the repeat [{begin}, {end}) is empty or is listed twice")
        originals[span] = repeat.source, repeat.source + end - begin
    return originals


def size_of(originals: Originals) -> int:
    return sum(end - begin for begin, end in originals)


def without(originals: Originals, spans: list[Span], binary_spans: Collection[Span]) -> list[Span]:
    """The segments that travel."""
    eligible = set(spans).difference(binary_spans)
    for span, original in originals.items():
        if span not in eligible or original not in eligible or original in originals:
            raise ProtocolError(f"the repeat [{span[0]}, {span[1]}) is not one tensor's copy of another that travels")
    return [span for span in spans if span not in originals]


def fill(originals: Originals, parts: dict[Span, Filled]) -> None:
    """Before any value is built, since its new owner may write to it."""
    for span, original in originals.items():
        parts[span] = copy = buffers.allocate(span[1] - span[0])
        copy[:] = cast(Array, parts[original])
