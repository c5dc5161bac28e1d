"""Turning the objects, functions and kept values of a result into refs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from packcall._errors import LimitExceeded, undeliverable
from packcall._values import dtypes, interop, well_known
from packcall._values.encode import MAX_DEPTH, Exporter
from packcall._values.extensions import registration_for
from packcall._values.problems import ValueProblem, type_name
from packcall._values.well_known.memory import is_mutable
from packcall.v1 import value_pb2 as pb
from packcall_server._access.identity import ANYONE, Identity
from packcall_server._binding import trees
from packcall_server._refs.disposal import memory_has_destructor
from packcall_server._refs.kept import Kept, Placed
from packcall_server._refs.memory import all_leaves, blocks_of, leaf_bytes
from packcall_server._refs.objects import HeldObject
from packcall_server._refs.remote import RemoteFunction, RemoteValue
from packcall_server._refs.table import Entry, RefTable
from packcall_server._registry.catalog import Catalog
from packcall_server._registry.served import Policy, Routine, Served, public_methods
from packcall_server._runners.placements import Placements
from packcall_server._runners.runner import Placement

_WORTH_A_BLOCK = 1024


class RefMaker:
    """Makes the entry for each kind of value."""

    def __init__(self, catalog: Catalog, placements: Placements, refs: RefTable) -> None:
        self.refs = refs
        self.is_object = catalog.is_object
        self._catalog = catalog
        self._placements = placements

    def object_entry(self, instance: Any) -> Entry | None:
        if isinstance(instance, RemoteValue):
            return self._handle_entry(instance)
        served = self._catalog.class_of(type(instance))
        if served is None:
            return None
        held = HeldObject(
            instance, served.name, _methods(served, type(instance)), self._placements.of_local_instance(served)
        )
        held.has_close = callable(getattr(type(instance), "close", None))
        return Entry(instance, pb.REF_KIND_OBJECT, objects=[self.refs.objects.hold(held)])

    def close_objects_in(self, result: Any) -> None:
        """Nobody will get this result. Its objects close, unless something else holds them."""
        for leaf in trees.leaves(result, self.is_object) if self._catalog.has_classes() else ():
            if entry := self.object_entry(leaf):
                self.refs.give_back(entry.objects)

    def copy(self, result: Any, caller: Identity) -> Any:
        """For a ref to a result whose memory the function may use again. One with no room is refused uncopied."""
        arrays = filter(trees.is_array, trees.leaves(result, self.is_object))
        size = sum(each.nbytes for each in arrays if isinstance(each, np.ndarray) or _is_plain_tensor(each))
        try:
            self.refs.check_quota(caller, size)
            self.refs.check_room(size)
        except LimitExceeded as error:
            raise undeliverable(LimitExceeded(f"cannot keep {type_name(result)} at result; {error}")) from None
        return trees.copy_arrays(result, self.is_object)

    def _handle_entry(self, handle: RemoteValue) -> Entry:
        served = self._catalog.all().get(handle.type_name)
        known = served.methods if served else {}
        methods = {name: known.get(name) or _unchecked(f"{handle.type_name}.{name}") for name in handle.methods}
        held = self.refs.objects.hold(HeldObject(handle, handle.type_name, methods, handle.placement, handle.turn))
        routine = _unchecked(handle.type_name) if handle.kind == pb.REF_KIND_FUNCTION else None
        return Entry(handle, handle.kind, objects=[held], routine=routine, placement=handle.placement)

    def function_entry(self, function: Callable[..., Any], maker: Placement, owner: HeldObject | None) -> Entry:
        """A closure shares its maker's state, so it keeps to the same limit, thread and turn."""
        bound_to = self.object_entry(getattr(function, "__self__", None))
        objects = bound_to.objects if bound_to else [self.refs.objects.hold(owner)] if owner else []
        placement = objects[0].placement if objects else maker
        if placement.is_remote or not (objects or placement.gate):
            placement = self._placements.shared
        routine = Routine(function, getattr(function, "__name__", type_name(function)))
        return Entry(
            function, pb.REF_KIND_FUNCTION, objects=objects, routine=routine, placement=placement, needs_disposal=True
        )

    def value_entry(self, value: Any) -> Entry:
        entry = Entry(value, pb.REF_KIND_TENSOR if _is_plain_tensor(value) else pb.REF_KIND_VALUE)
        entry.needs_disposal = type(value) not in (np.ndarray, bytes, str) or memory_has_destructor(value)
        arrays, loose = [], 0
        for leaf in all_leaves(value, self.is_object):
            if trees.is_array(leaf):
                entry.tensor_ids += id(leaf), trees.address(leaf)
                arrays.append(leaf)
            elif isinstance(leaf, str | bytes) and (leaf is value or len(leaf) >= _WORTH_A_BLOCK):
                entry.blocks[id(leaf)] = len(leaf)
            else:
                loose += leaf_bytes(leaf)
                if isinstance(leaf, int | float | str | bytes):
                    continue
                if inner := self.object_entry(leaf):
                    entry.objects += inner.objects
                elif registration_for(leaf):
                    entry.tensor_ids.append(id(leaf))
                    entry.blocks[id(leaf)] = _packed_bytes(leaf)
                elif is_mutable(leaf):
                    entry.tensor_ids.append(id(leaf))
        if loose:
            entry.blocks["leaves", id(value)] = loose
        entry.blocks.update(blocks_of(arrays))
        return entry


class ResultExporter(Exporter):
    """Serves one payload. `minted` holds the refs that it made."""

    def __init__(
        self, maker: RefMaker, caller: Identity, lease: str, placement: Placement, owner: HeldObject | None
    ) -> None:
        self.minted: list[tuple[str, Entry]] = []
        self._maker = maker
        self._caller = caller
        self._lease = lease
        self._placement = placement
        self._owner = owner

    def export_owned(self, value: object, message: pb.Value) -> bool:
        inner = value.value if isinstance(value, Kept) else value
        entry = _placed_entry(inner) if isinstance(inner, Placed) else self._maker.object_entry(inner)
        if entry is None and isinstance(value, Kept):
            if callable(inner) and not isinstance(inner, type):
                return self.export_callable(inner, message)
            entry = self._maker.value_entry(inner)
        if entry is not None:
            self.mint(entry, message.ref)
        return entry is not None

    def may_own(self, value: object) -> bool:
        return isinstance(value, Kept | Placed | RemoteValue) or self._maker.is_object(value)

    def export_callable(self, value: Callable[..., Any], message: pb.Value) -> bool:
        self.mint(self._maker.function_entry(value, self._placement, self._owner), message.ref)
        return True

    def take_back(self, keep: int = 0) -> None:
        """Release the refs after the first `keep`: they will never be delivered."""
        lost, self.minted[keep:] = self.minted[keep:], []
        if lost:
            self._maker.refs.release(self._caller, self._lease, [ref for ref, _ in lost])

    def mint(self, entry: Entry, ref: pb.Ref) -> None:
        if not self._lease:
            self._maker.refs.give_back(entry.objects)
            raise ValueProblem(f"cannot send {type_name(entry.value)} without a lease", "name one in the call")
        try:
            ref.id = self._maker.refs.add(self._caller, self._lease, entry)
        except LimitExceeded as error:
            raise ValueProblem(f"cannot keep {type_name(entry.value)}", str(error), LimitExceeded) from None
        self.minted.append((ref.id, entry))
        ref.kind = entry.kind
        ref.type_name = entry.routine.name if entry.routine else type_name(entry.value)
        if entry.kind == pb.REF_KIND_OBJECT:
            ref.type_name = entry.objects[0].type_name
            ref.methods.extend(entry.objects[0].methods)
        elif entry.kind == pb.REF_KIND_TENSOR:
            dtypes.write_dtype(dtypes.native(interop.as_dtype(entry.value.dtype)), ref.dtype)  # type: ignore[arg-type]
            ref.shape.extend(entry.value.shape)
            engine = interop.engine_of(entry.value)
            ref.engine.kind, ref.engine.index = engine.kind, engine.index


# For a payload that has none.
NO_REFS = ResultExporter(cast(Any, None), ANYONE, "", cast(Any, None), None)


def _is_plain_tensor(value: Any) -> bool:
    """A Ref has no way to describe times, records or a sparse tensor."""
    if isinstance(value, np.ndarray):
        return well_known.name_for_dtype(value.dtype) is None
    return interop.is_torch(value) and not interop.is_sparse_torch(value)


def _unchecked(name: str) -> Routine:
    return Routine(RemoteFunction(name).__call__, name)


def _placed_entry(placed: Placed) -> Entry:
    return Entry(placed.function, pb.REF_KIND_FUNCTION, routine=_unchecked(placed.name), placement=placed.placement)


@functools.lru_cache(maxsize=1024)
def _subclass_methods(cls: type, name: str, policy: Policy) -> Mapping[str, Routine]:
    return public_methods(cls, name, policy)


def _methods(served: Served, cls: type) -> Mapping[str, Routine]:
    return served.methods if cls is served.function else _subclass_methods(cls, served.name, served.policy)


def _packed_bytes(value: Any, depth: int = 0) -> int:
    """Only `pack` knows what a value of an extension type holds. One that fails is kept all the same."""
    if trees.is_array(value):
        return sum(blocks_of([value]).values())
    if depth < MAX_DEPTH and (registration := registration_for(value)):
        with contextlib.suppress(Exception):
            return sum(_packed_bytes(leaf, depth + 1) for leaf in all_leaves(registration.pack(value)))
    return leaf_bytes(value)
