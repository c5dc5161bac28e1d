"""What a client remembers of each name: its floor, and the base of its next delta."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

from packcall._values.elements import Array
from packcall._values.manifest import Block, Manifest, Path
from packcall.v1.value_pb2 import NamedVersion

# One for all clients, so that a fork can be kept from happening while it is held.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class BaseBlock(NamedTuple):
    hash: bytes
    data: Array


# A block is known by its tensor's path, so other tensors may come and go.
Place = tuple[Path, int, int]
# The client's own copy of a version.
Base = dict[Place, BaseBlock]


def place_of(manifest: Manifest, block: Block) -> Place:
    return manifest.parts[block.part].path, block.start, block.size


class SeenVersions:
    def __init__(self) -> None:
        # The floors that every call carries. It is replaced, never changed, so calls read it with no lock.
        self.hooked_floors: dict[str, int] = {}
        # Whoever uses a base takes it out meanwhile.
        self.bases: dict[str, Base] = {}
        self._floors: dict[str, int] = {}
        self._used: dict[str, int] = {}

    def floor(self, name: str) -> int:
        return self._floors.get(name, 0)

    def highest_used(self, name: str) -> int:
        return max(self.floor(name), self._used.get(name, 0))

    def saw(self, name: str, number: int, is_hooked: bool) -> None:
        with _lock:
            self._floors[name] = floor = max(number, self.floor(name))
            if (is_hooked or name in self.hooked_floors) and self.hooked_floors.get(name) != floor:
                self.hooked_floors = {**self.hooked_floors, name: floor}

    def ran_on(self, versions: Iterable[NamedVersion]) -> None:
        for version in versions:
            self.saw(version.name, version.number, version.hooked)

    def may_have_used(self, name: str, number: int) -> None:
        with _lock:
            self._used[name] = max(number, self.highest_used(name))

    def forget(self, name: str, last: int) -> None:
        with _lock:
            self.may_have_used(name, last)
            self._floors.pop(name, None)
            self.hooked_floors = {other: floor for other, floor in self.hooked_floors.items() if other != name}
            self.bases.pop(name, None)
