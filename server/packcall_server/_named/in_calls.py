"""Named values in calls: as arguments, as what hooks have loaded, and in worker processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from packcall._errors import PackcallError, copy_error
from packcall._io.blocking import run_now
from packcall._protocol import names
from packcall._remote.own_named import OwnNamed
from packcall._values.manifest import Version
from packcall.v1.value_pb2 import NamedVersion
from packcall_server._access.identity import ANYONE, NAMED_RIGHTS
from packcall_server._binding import trees
from packcall_server._context import CarriedError, current_state
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.dispatch import Dispatcher, State
from packcall_server._named import for_workers
from packcall_server._named.archive import Archive
from packcall_server._named.content import PARSED_BYTES, Pinned
from packcall_server._named.files import VersionFiles
from packcall_server._named.functions import NamedFunctions
from packcall_server._named.history import Hook
from packcall_server._named.table import POLL_SECONDS, NameTable
from packcall_server._registry.publish_hooks import PublishHook
from packcall_server._store.blobs import Blobs
from packcall_server._workers.named_requests import ask_server
from packcall_server._workers.placing import Workers
from packcall_server._workers.pool import LoadedVersion


class NamedValues:
    def __init__(self, dispatcher: Dispatcher, workers: Workers, blobs: Blobs) -> None:
        files, keep = VersionFiles(Archive(blobs), dispatcher.refs), dispatcher.settings.keep_versions
        self._table = NameTable(files, keep, self._hooks_of, dispatcher.catalog.hooked_names)
        self.in_use = self._table.in_use
        self.start, self.check_floors = self._table.start, self._table.check_floors
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._runner = dispatcher.placements.shared.runner
        self._limits = dispatcher.limits
        self._workers_key = workers.orders["lending_key"]
        workers.loaded_versions = self._for_workers
        for name in NAMED_RIGHTS:
            function = name.removeprefix(names.NAMED_PREFIX)
            builtin = functools.partial(self._run_builtin, function)
            functools.update_wrapper(builtin, getattr(NamedFunctions(self._table, self._limits, ANYONE), function))
            dispatcher.callees.add_builtin(name, builtin, makes_ref=False)

    async def close(self, seconds: float) -> None:
        self._table.close()

    def for_function(self, call: Call, name: str) -> OwnNamed:
        """It goes on through a drain, and after its call is cancelled."""
        if self._dispatcher.placements.is_in_worker:
            return OwnNamed(name, functools.partial(ask_server, call))
        return OwnNamed(name, NamedFunctions(self._table, self._limits, call.identity).invoke)

    def argument(self, call: Call, wanted: NamedVersion, reserve: Callable[[int], None], is_later: bool) -> Any:
        """However often a call's arguments name a version, it is the same one, and is decoded once."""
        key = wanted.name, wanted.tag or wanted.number, wanted.digest
        # A callback's answer, a stream's item and each call of a map must not see what was done to an earlier one.
        is_shared = not (is_later or call.request.is_map)
        if is_shared and key in call.pins and not call.callee.placement.is_remote:
            return call.pins[key][1]
        pinned = call.pins[key][0] if is_shared and key in call.pins else self._pin(call, wanted)
        reserve(len(pinned.content.manifest.tree) * PARSED_BYTES)
        if call.callee.placement.is_remote:
            value = for_workers.passed(pinned, self._workers_key, self._limits)
            call.pins = {**call.pins, pinned.version: pinned}
        else:
            value = pinned.content.value(self._limits, reserve)
        if is_shared:
            call.pins = {**call.pins, key: (pinned, value)}
        if not is_later:
            tensors = enumerate(filter(trees.is_array, trees.leaves(value)))
            parts = {id(each): (each, (pinned.version, place)) for place, each in tensors}
            call.named_parts = {**call.named_parts, **parts}
        return value

    def note_loaded(self, call: Call) -> None:
        if not call.callee.is_builtin:
            versions = [each.version for each in self._table.loaded() if each.version.name in call.identity.rights.read]
            call.conversation.versions = [
                NamedVersion(name=each.name, number=each.number, hooked=True) for each in versions
            ]

    def load_in_worker(self, value: Any, fields: dict[str, Any]) -> None:
        version = Version(**fields)
        for swap in [hook.prepare(value, version, self._resolve) for hook in self._catalog.publish_hooks(version.name)]:
            swap()

    def _run_builtin(self, function: str, *args: Any) -> Any:
        call, dispatcher = current_state(), self._dispatcher
        functions = NamedFunctions(
            self._table, self._limits, call.identity, call.check_wanted, lambda: dispatcher.state is State.SERVING
        )
        try:
            # The others mostly wait: for the store, a hook or a version.
            with contextlib.nullcontext() if function in ("write", "read") else call.stepping_aside():
                return functions.invoke(function, *args)
        except PackcallError as error:
            raise CarriedError(copy_error(error)) from None

    def _pin(self, call: Call, wanted: NamedVersion) -> Pinned:
        name = wanted.name
        call.identity.check_named("read", name)
        floor = max(wanted.floor, (call.request.floors or {}).get(name, 0))
        with call.stepping_aside():
            which = wanted.tag or wanted.number
            pinned = self._table.pin(name, which, wanted.digest, floor, call.identity, POLL_SECONDS)
        if (reported := NamedVersion(name=name, number=pinned.version.number)) not in call.conversation.versions:
            call.conversation.versions = [*call.conversation.versions, reported]
        return pinned

    def _hooks_of(self, name: str) -> list[Hook]:
        return [functools.partial(self._prepare, hook) for hook in self._catalog.publish_hooks(name)]

    def _prepare(self, hook: PublishHook, pinned: Pinned) -> Callable[[], object]:
        return hook.prepare(pinned.content.value(self._limits), pinned.version, self._resolve)

    def _resolve(self, awaitable: Awaitable[Any]) -> Any:
        try:
            return run_now(self._runner.resolve(awaitable, None))
        except CarriedError as carried:
            raise copy_error(carried.error) from None

    def _for_workers(self) -> list[LoadedVersion]:
        def arguments(pinned: Pinned) -> tuple[Any, ...]:
            return for_workers.passed(pinned, self._workers_key, self._limits), dataclasses.asdict(pinned.version)

        return [LoadedVersion(each.version, functools.partial(arguments, each)) for each in self._table.loaded()]
