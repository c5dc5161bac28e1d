"""What `packcall serve` does on SIGHUP, while calls go on."""

from __future__ import annotations

import logging
from collections.abc import Callable

logger = logging.getLogger("packcall.serve")

_actions: list[Callable[[], object]] = []


def on_hangup(action: Callable[[], object]) -> Callable[[], None]:
    """Run `action` on the main thread at each SIGHUP. Return what withdraws it. A failure is logged."""
    _actions.append(action)
    return lambda: _actions.remove(action)


def run_actions() -> None:
    for action in _actions.copy():
        try:
            action()
        except Exception as error:
            logger.error("on SIGHUP: %s", error)
