"""Instances of served classes: who still needs each, and whose turn it is."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packcall_server._registry.served import Routine
from packcall_server._runners.gates import Gate
from packcall_server._runners.runner import Placement


@dataclass(eq=False)
class HeldObject:
    instance: Any
    type_name: str
    methods: Mapping[str, Routine]
    placement: Placement
    turn: Gate = field(default_factory=lambda: Gate(1))
    # Its refs, the stored values that contain it, and the calls that are using it.
    holders: int = 0


class Objects:
    """An instance has one record, however many clients hold it, so that it has one turn and closes once."""

    def __init__(self, on_unheld: Callable[[HeldObject], None]) -> None:
        self._on_unheld = on_unheld
        self._lock = threading.Lock()
        self._held: dict[int, HeldObject] = {}
        self._closed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def hold(self, candidate: HeldObject) -> HeldObject:
        with self._lock:
            held = self._held.setdefault(id(candidate.instance), candidate)
            held.holders += 1
        return held

    def let_go(self, held: HeldObject) -> None:
        with self._lock:
            held.holders -= 1
            if held.holders:
                return
            key = id(held.instance)
            del self._held[key]
            if key in self._closed:
                return
            with contextlib.suppress(TypeError):  # Its class has no weak references.
                self._closed[key] = held.instance
        self._on_unheld(held)
