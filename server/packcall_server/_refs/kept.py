"""A marker with which a loader or a built-in says that a value stays on the server."""

from __future__ import annotations

from typing import Any


class Kept:
    """Wherever this appears in a result, the caller gets a ref to `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value
