"""Named values in calls: as arguments, as what hooks have loaded, and in worker processes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from packcall._errors import copy_error
from packcall._io.blocking import run_now
from packcall._values.manifest import Version
from packcall.v1.value_pb2 import NamedVersion
from packcall_server._access.identity import ANYONE, Identity
from packcall_server._binding import trees
from packcall_server._context import CarriedError, current_state
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._named import lending
from packcall_server._named.archive import Archive
from packcall_server._named.capacity import Capacity
from packcall_server._named.content import Pinned
from packcall_server._named.history import HistoryConfig, Hook
from packcall_server._named.table import NameTable
from packcall_server._refs.table import RefTable
from packcall_server._registry.publish_hooks import PublishHook
from packcall_server._store.blobs import Blobs
from packcall_server._workers.placing import Workers
from packcall_server._workers.pool import LoadedVersion


class NamedValues:
    def __init__(self, dispatcher: Dispatcher, workers: Workers, blobs: Blobs) -> None:
        room, keep = Capacity(functools.partial(_reserve, dispatcher.refs)), dispatcher.settings.keep_versions
        self.shelf = NameTable(HistoryConfig(Archive(blobs), room, keep, self._hooks_of), self._hooked_names)
        self.in_use = self.shelf.in_use
        self._catalog = dispatcher.catalog
        self._runner = dispatcher.placements.shared.runner
        self._limits = dispatcher.limits
        self._lending_key = workers.orders["lending_key"]
        workers.loaded_versions = self._for_workers

    def start(self) -> None:
        self.shelf.start()

    async def close(self, seconds: float) -> None:
        self.shelf.close()

    def check_floors(self, floors: Mapping[str, int], identity: Identity) -> None:
        self.shelf.check_floors(floors)

    def for_function(self, call: Call, name: str) -> Any:
        raise RuntimeError("this server does not give functions its named values; use a client")

    def argument(self, call: Call, wanted: NamedVersion, reserve: Callable[[int], None]) -> Any:
        """However often a call names a version, it is the same one."""
        name, number = wanted.name, wanted.number
        if (name, number) not in call.pins:
            call.request.identity.check_named("read", name)
            pinned = self.shelf.pin(name, number, (call.request.floors or {}).get(name, 0))
            call.pins = {**call.pins, (name, number): pinned}
            reported = NamedVersion(name=name, number=pinned.version.number)
            call.conversation.versions = [*call.conversation.versions, reported]
        pinned = call.pins[name, number]
        if call.callee.placement.is_remote:
            return lending.lend(pinned, self._lending_key, self._limits)
        value, version = pinned.content.value(self._limits), (name, pinned.version.number)
        tensors = enumerate(filter(trees.is_array, trees.leaves(value)))
        call.named_parts = {**call.named_parts, **{id(each): (each, (version, place)) for place, each in tensors}}
        return value

    def note_loaded(self, call: Call) -> None:
        if not call.callee.is_builtin:
            versions = [each.version for each in self.shelf.loaded()]
            call.conversation.versions = [
                NamedVersion(name=each.name, number=each.number, hooked=True) for each in versions
            ]

    def load_in_worker(self, value: Any, fields: dict[str, Any]) -> None:
        version = Version(**fields)
        for swap in [hook.prepare(value, version, self._resolve) for hook in self._publish_hooks(version.name)]:
            swap()

    def _hooked_names(self) -> set[str]:
        return {name for registry in self._catalog.registries for name in registry._hooks.on_publish.by_name}

    def _publish_hooks(self, name: str) -> list[PublishHook]:
        return [hook for each in self._catalog.registries for hook in each._hooks.on_publish.by_name.get(name, ())]

    def _hooks_of(self, name: str) -> list[Hook]:
        return [functools.partial(self._prepare, hook) for hook in self._publish_hooks(name)]

    def _prepare(self, hook: PublishHook, pinned: Pinned) -> Callable[[], object]:
        return hook.prepare(pinned.content.value(self._limits), pinned.version, self._resolve)

    def _resolve(self, awaitable: Awaitable[Any]) -> Any:
        try:
            return run_now(self._runner.resolve(awaitable, None))
        except CarriedError as carried:
            raise copy_error(carried.error) from None

    def _for_workers(self) -> list[LoadedVersion]:
        def arguments(pinned: Pinned) -> tuple[Any, ...]:
            return lending.lend(pinned, self._lending_key, self._limits), dataclasses.asdict(pinned.version)

        return [LoadedVersion(each.version, functools.partial(arguments, each)) for each in self.shelf.loaded()]


def _reserve(refs: RefTable, size: int) -> Callable[[], None]:
    """A version in memory counts for its publisher."""
    publisher = current_state().identity if size else ANYONE
    refs.reserve(size, publisher)
    return functools.partial(refs.unreserve, size, publisher)
