"""Instances of served classes: who still needs each, and whose turn it is."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packcall_server._refs.disposal import Box, Disposer, is_referred_to_elsewhere
from packcall_server._registry.served import Routine
from packcall_server._runners.queue import Gate
from packcall_server._runners.runner import Placement

# One that refers to itself would be remembered for ever.
_MOST_REMEMBERED = 256


@dataclass(eq=False)
class HeldObject:
    instance: Any
    type_name: str
    methods: Mapping[str, Routine]
    placement: Placement
    turn: Gate = field(default_factory=lambda: Gate(1))
    # Its refs, the stored values that contain it, and the calls that are using it.
    holders: int = 0
    has_close: bool = False
    disposer: Disposer | None = None

    def __del__(self) -> None:
        if self.disposer is not None:
            self.disposer.dispose([vars(self).pop("instance")])


class Objects:
    """An instance has one record, however many clients hold it, so that it has one turn and closes once."""

    def __init__(self, on_unheld: Callable[[HeldObject], None], disposer: Disposer) -> None:
        self._on_unheld = on_unheld
        self._disposer = disposer
        self._lock = threading.Lock()
        self._held: dict[int, HeldObject] = {}
        self._closed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Those whose class has no weak references are held, for as long as anything else holds them.
        self._closed_and_held: dict[int, Box] = {}

    def hold(self, candidate: HeldObject) -> HeldObject:
        with self._lock:
            held = self._held.setdefault(id(candidate.instance), candidate)
            held.holders += 1
            held.disposer = self._disposer
        return held

    def let_go(self, held: HeldObject) -> None:
        with self._lock:
            held.holders -= 1
            if held.holders:
                return
            key = id(held.instance)
            del self._held[key]
            if key in self._closed or key in self._closed_and_held:
                return
            try:
                self._closed[key] = held.instance
            except TypeError:
                if held.has_close:
                    self._closed_and_held[key], held.disposer = [held.instance], None
        self._on_unheld(held)

    def forget_closed(self) -> None:
        with self._lock:
            for key, box in list(self._closed_and_held.items()):
                if not is_referred_to_elsewhere(box):
                    self._disposer.dispose(self._closed_and_held.pop(key))
            for key in list(self._closed_and_held)[:-_MOST_REMEMBERED]:
                self._disposer.dispose(self._closed_and_held.pop(key))
