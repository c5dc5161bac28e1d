"""Finding what a call names: a served function, a built-in, an object's method or a function ref."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from packcall._errors import BadArgument, FunctionNotFound, PackcallError, StaleRef
from packcall._protocol import names
from packcall._values.engine import Engine
from packcall.v1 import service_pb2, value_pb2
from packcall_server._access.identity import Identity
from packcall_server._context import CarriedError
from packcall_server._dispatch.call import Callee
from packcall_server._hosting import engines
from packcall_server._refs.kept import Kept
from packcall_server._refs.objects import HeldObject
from packcall_server._refs.remote import RemoteFunction, RemoteValue
from packcall_server._refs.table import STALE, Entry, RefTable
from packcall_server._registry import members
from packcall_server._registry.catalog import Catalog, not_found
from packcall_server._registry.listed_types import ListedTypes
from packcall_server._registry.served import Routine, Served
from packcall_server._runners.placements import Placements

_FUNCTION_REF_LABEL = "(function ref)"


def _put(value: Any, engine: Engine | None = None) -> Kept:
    try:
        return Kept(value if engine is None else engines.place(value, engine))
    except PackcallError as error:
        raise CarriedError(error) from None


def _fetch(ref: Any) -> Any:
    return ref


class Callees:
    def __init__(self, catalog: Catalog, placements: Placements, refs: RefTable) -> None:
        self._catalog = catalog
        self._placements = placements
        self._refs = refs
        self._builtins: dict[str, Callee] = {}
        self.add_builtin(names.PUT, _put, makes_ref=True)
        self.add_builtin(names.FETCH, _fetch, makes_ref=False)
        self.add_builtin(names.RELEASE, lambda: None, makes_ref=False)

    def add_builtin(self, name: str, function: Callable[..., Any], *, makes_ref: bool) -> None:
        routine = Routine(function, name)
        self._builtins[name] = Callee(
            name, function, routine, self._placements.built_in, None, makes_ref, is_builtin=True
        )

    def find(self, caller: Identity, name: str, ref: str, lease: str, borrowed: list[HeldObject]) -> Callee:
        """Whatever runs is found here, so this is where the right to call is checked."""
        if not ref:
            if caller.is_limited:
                caller.check_call(name)
            found: dict[str, Callee] = self._catalog.found
            if name in found:
                return found[name]
            if name in self._builtins:
                return self._builtins[name]
            if name == names.LOAD_LIBRARY:
                raise FunctionNotFound("this server takes no uploads; start it with --allow-upload and a token")
            served = self._catalog.find(name, caller.may_call)
            placement = self._placements.of(served)
            function = RemoteFunction(name) if placement.is_remote else served.function
            found[name] = Callee(name, function, served.routine, placement, None, served.is_class)
            return found[name]
        entry = self._refs.borrow(caller, lease, ref, borrowed)
        if entry is None:
            raise StaleRef(STALE)
        owner = entry.objects[0] if entry.objects else None
        if entry.routine is not None and entry.placement is not None and not name:
            for maker in entry.makers:
                caller.check_call(maker)
            function = RemoteFunction("", entry.value) if isinstance(entry.value, RemoteValue) else _function(entry)
            return Callee(_FUNCTION_REF_LABEL, function, entry.routine, entry.placement, owner, makers=entry.makers)
        if entry.kind != value_pb2.REF_KIND_OBJECT or owner is None:
            raise BadArgument(f"this ref is not {'an object' if name else 'a function'}, so it cannot be called")
        caller.check_call(owner.type_name)
        routine = owner.methods.get(name)
        if routine is None:
            raise not_found(f"method of {owner.type_name}", name, owner.methods)
        method = _method(owner.instance, name)
        return Callee(routine.name, method, routine, owner.placement, owner, makers=frozenset([owner.type_name]))

    def find_served(self, caller: Identity, name: str) -> Served:
        caller.check_call(name)
        return self._catalog.find(name, caller.may_call)

    def served_for(self, caller: Identity) -> dict[str, Served]:
        return {name: served for name, served in sorted(self._catalog.all().items()) if caller.may_call(name)}

    def describe(self, caller: Identity, name: str, ref: str, lease: str) -> list[service_pb2.FunctionInfo]:
        borrowed: list[HeldObject] = []
        try:
            entry = self._refs.borrow(caller, lease, ref, borrowed) if ref else None
            if not ref and not name:
                routines = {name: served.routine for name, served in self.served_for(caller).items()}
            elif entry is not None and entry.kind == value_pb2.REF_KIND_OBJECT and not name:
                caller.check_call(entry.objects[0].type_name)
                routines = dict(entry.objects[0].methods)
            else:
                routines = {name: self.find(caller, name, ref, lease, borrowed).routine}
        finally:
            self._refs.give_back(borrowed)
        descriptions = [routine.signature.describe() for routine in routines.values()]
        for function_name, description in zip(routines, descriptions, strict=True):
            description.name = function_name
        if not ref and (served := self._catalog.all().get(name)):
            ListedTypes(self._catalog).add_to(descriptions[0], routines[name], served)
        return descriptions


def _function(entry: Entry) -> Callable[..., Any]:
    if type(entry.value) is RemoteFunction:
        return entry.value
    # The entry must outlive the call, since it is what keeps the function's end off the network's loop.
    return lambda *args, **kwargs: entry.value(*args, **kwargs)


def _method(instance: Any, name: str) -> Callable[..., Any]:
    if isinstance(instance, RemoteValue):
        return RemoteFunction(name, instance)
    # Looked up on the function's thread: attribute access may be the user's code.
    return functools.partial(members.call, instance, name)
