"""Markers with which a loader or a built-in says that a value stays on the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from packcall_server._runners.runner import Placement


class Kept:
    """Wherever this appears in a result, the caller gets a ref to `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Placed:
    """A function that the caller gets a ref to, and that runs where `placement` says."""

    def __init__(self, function: Callable[..., Any], name: str, placement: Placement) -> None:
        self.function = function
        self.name = name
        self.placement = placement
