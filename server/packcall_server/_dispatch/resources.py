"""The parts of a server that every call uses."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from packcall._values.decode import ValueLimits
from packcall.v1.value_pb2 import NamedVersion
from packcall_server._access.identity import Identity
from packcall_server._dispatch.budget import Budget
from packcall_server._refs.exporter import RefMaker
from packcall_server._refs.table import RefTable
from packcall_server._runners.queue import Queue
from packcall_server._settings import Settings

if TYPE_CHECKING:
    from packcall_server._dispatch.call import Call


class NamedValues(Protocol):
    """What a call needs of named values."""

    # True, or not empty, while any name has a hook or a version here.
    in_use: Any

    def check_floors(self, floors: Mapping[str, int], identity: Identity) -> None: ...
    def argument(self, call: Call, wanted: NamedVersion, reserve: Callable[[int], None], is_later: bool) -> Any: ...
    def note_loaded(self, call: Call) -> None: ...
    def for_function(self, call: Call, name: str) -> Any: ...


@dataclass
class Resources:
    queue: Queue
    budget: Budget
    refs: RefTable
    ref_maker: RefMaker
    limits: ValueLimits
    settings: Settings
    named: NamedValues = field(init=False)
    # The calls that wait for others, by their tokens.
    waiting_calls: MutableMapping[str, Call] = field(default_factory=weakref.WeakValueDictionary)
