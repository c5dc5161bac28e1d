"""What may be a dict's key or a set's member."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from packcall._errors import LimitExceeded
from packcall._values.problems import ValueProblem
from packcall.v1 import value_pb2 as pb

FEW_KEYS = 256
_MOST_COMPARISONS_PER_KEY = 256


def can_be_key(message: pb.Value) -> bool:
    kind = message.WhichOneof("kind")
    return all(map(can_be_key, message.tuple.items)) if kind == "tuple" else kind not in ("list", "dict", "tensor")


def check_spread(keys: Sequence[Any]) -> None:
    """Numbers can be chosen to share one hash, and a set or dict of them takes quadratic time to build."""
    if len(keys) <= FEW_KEYS or set(map(type, keys)) <= {str, bytes}:
        return
    crowds = collections.Counter(map(hash, keys)).values()
    if sum(crowd * crowd for crowd in crowds) > _MOST_COMPARISONS_PER_KEY * len(keys):
        raise ValueProblem(f"{max(crowds)} keys that share one hash", "send a list", LimitExceeded)
