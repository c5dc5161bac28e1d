"""Devices, as values."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True, init=False)
class Engine:
    """A device on the server: `Engine("cuda", 1)`, or the same from text, `Engine("cuda:1")`."""

    kind: str
    index: int

    def __init__(self, kind: str, index: int | None = None) -> None:
        text = kind if index is None else f"{kind}:{index}"
        match = re.fullmatch(r"([a-z][a-z0-9_]*)(?::([0-9]{1,9}))?", text.strip().lower())
        if match is None:
            raise ValueError(f"{text[:80]!r} is not an engine; write a kind and an index, such as cpu:0 or cuda:1")
        object.__setattr__(self, "kind", match[1])
        object.__setattr__(self, "index", int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Engine({str(self)!r})"


CPU = Engine("cpu")
