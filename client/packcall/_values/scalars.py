"""A few small scalars, which are most calls' arguments and results. They need no Encoder, Decoder or body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packcall.v1 import value_pb2 as pb

SCALAR_TYPES = frozenset((type(None), bool, int, float, str, bytes))
SCALAR_KINDS = frozenset(("boolean", "int64", "uint64", "float64", "text", "binary"))

_MOST = 32
_LONGEST = 512


def write_scalars(values: Sequence[Any], messages: Any) -> bool:
    """Fill a payload's empty `values`. Returns False, with them still empty, if these need an Encoder."""
    if len(values) > _MOST:
        return False
    try:
        for value in values:
            cls = type(value)
            if cls is int:
                messages.add().int64 = value
            elif cls is float:
                messages.add().float64 = value
            elif cls is str and len(value) <= _LONGEST:
                messages.add().text = value
            elif cls is bool:
                messages.add().boolean = value
            elif value is None:
                messages.add().none.SetInParent()
            else:
                break
        else:
            return True
    except ValueError:  # An int past 64 bits, or a lone surrogate.
        pass
    del messages[:]
    return False


def read_scalars(messages: Sequence[pb.Value], max_values: int) -> list[Any] | None:
    """The values, or None if they need a Decoder."""
    if (count := len(messages)) > _MOST or count > max_values:
        return None
    values = []
    for message in messages[:]:
        kind = message.WhichOneof("kind")
        if kind in SCALAR_KINDS:
            values.append(getattr(message, kind))
        elif kind == "none":
            values.append(None)
        else:
            return None
    return values
