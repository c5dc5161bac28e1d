"""An estimate of the memory that parsed values take, for a cost that is small beside that of parsing them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from packcall.v1.value_pb2 import Keyword, Value

# What one byte of a tree can cost once it is parsed and decoded. One of a text, bytes or a tensor costs one.
TREE_GROWTH = 32
# A message up to this size counts as it is.
SMALL_MESSAGE_BYTES = 2048

_BYTES_FOR_EACH_LOOK = 512
_VALUE = attrgetter("value")


def growth_of(values: Iterable[Value], keywords: Iterable[Keyword], size: int) -> int:
    """The bytes beyond its own that a message of `size` takes. What is not looked at is taken for the worst."""
    unexplained, looks = size - SMALL_MESSAGE_BYTES, size // _BYTES_FOR_EACH_LOOK
    pending: list[Iterator[Value]] = [chain(values, map(_VALUE, keywords))]
    while pending and looks and unexplained > 0:
        value = next(pending[-1], None)
        if value is None:
            pending.pop()
            continue
        looks -= 1
        kind = value.WhichOneof("kind")
        if kind == "tensor":
            unexplained -= len(value.tensor.data)
        elif kind == "binary" or kind == "text":
            unexplained -= len(getattr(value, kind))
        elif kind == "list" or kind == "tuple":
            pending.append(iter(getattr(value, kind).items))
        elif kind == "dict":
            pending.append(map(_VALUE, value.dict.entries))
        elif kind == "extension":
            pending.append(iter((value.extension.value,)))
    return max(0, unexplained) * (TREE_GROWTH - 1)
