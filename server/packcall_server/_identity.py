"""Who is calling, as far as the server knows."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(eq=False)
class Identity:
    name: str | None = None


ANYONE = Identity()
