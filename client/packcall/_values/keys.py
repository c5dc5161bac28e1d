"""What may be a dict's key or a set's member."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from packcall._errors import LimitExceeded, ProtocolError
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

_FEW_KEYS = 256
_MOST_COMPARISONS_PER_KEY = 256


def can_be_key(message: pb.Value) -> bool:
    kind = message.WhichOneof("kind")
    if kind == "column":
        return can_be_keys(message.column)
    return all(map(can_be_key, message.tuple.items)) if kind == "tuple" else kind not in ("list", "dict", "tensor")


def can_be_keys(column: pb.Column) -> bool:
    if column.kind in (pb.COLUMN_KIND_LISTS, pb.COLUMN_KIND_DICTS, pb.COLUMN_KIND_TENSORS):
        return False
    return all(map(can_be_keys, column.columns)) and all(map(can_be_key, column.values))


def make_dict(keys: list[Any], values: list[Any], may_collide: bool = True) -> dict[Any, Any]:
    """From a peer's keys."""
    try:
        if may_collide and len(keys) > _FEW_KEYS:
            check_spread(keys)
        if len(made := dict(zip(keys, values, strict=True))) == len(keys):
            return made
    except TypeError as error:
        raise ValueProblem(f"cannot use a key ({error})", "use a str or a number") from None
    # A dict keeps its keys' order, so the first to be out of step is the first repeat.
    repeat = next((key for key, kept in zip(keys, made, strict=False) if key is not kept), keys[len(made)])
    raise ValueProblem("a repeated key", error_class=ProtocolError).within(repeat)


def check_spread(keys: Sequence[Any]) -> None:
    """Numbers can be chosen to share one hash, and a set or dict of them takes quadratic time to build."""
    if len(keys) <= _FEW_KEYS or set(map(type, keys)) <= {str, bytes}:
        return
    crowds = collections.Counter(map(hash, keys)).values()
    if sum(crowd * crowd for crowd in crowds) > _MOST_COMPARISONS_PER_KEY * len(keys):
        raise ValueProblem(f"{max(crowds)} keys that share one hash", "send a list", LimitExceeded)
