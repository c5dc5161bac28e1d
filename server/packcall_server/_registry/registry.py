"""The decorators that an application registers its functions with."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from typing_extensions import Unpack

from packcall._values.manifest import check_name
from packcall.v1.service_pb2 import ArtifactInfo
from packcall_server._registry.hooks import Hooks
from packcall_server._registry.served import Policy, Served, names_in

if TYPE_CHECKING:
    from packcall_server._registry.catalog import Catalog

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)
Names = str | Iterable[str]
Tensors = Literal["numpy", "torch"]


class _Options(TypedDict, total=False):
    tensors: Tensors
    concurrency: int | None
    process: bool
    ahead: int
    override: bool


class FunctionOptions(_Options, total=False):
    batch: int | None
    batch_wait: float
    rows: Names | None


class ObjectOptions(_Options, total=False):
    expose: Names


class BaseRegistry:
    """All of `Registry` but what loads files."""

    def __init__(self) -> None:
        self._served: dict[str, Served] = {}
        self._classes: dict[type, Served] = {}
        self._artifacts: dict[str, ArtifactInfo] = {}
        self._hooks = Hooks()
        # Those of the servers that serve it now. It must not take a name of their other registries by accident.
        self._catalogs: set[Catalog] = set()
        self._lock = threading.Lock()

    @overload
    def function(self, function: F, /, **options: Unpack[FunctionOptions]) -> F: ...

    @overload
    def function(self, name: str | None = ..., **options: Unpack[FunctionOptions]) -> Callable[[F], F]: ...

    def function(
        self,
        name: Any = None,
        *,
        batch: int | None = None,
        batch_wait: float = 0.0,
        rows: Names | None = None,
        tensors: Tensors = "numpy",
        concurrency: int | None = None,
        process: bool = False,
        ahead: int = 16,
        override: bool = False,
    ) -> Any:
        """Serve a function, under its own name or the one given.

        batch: join concurrent calls' tensors along axis 0, up to this many rows.
        batch_wait: let a call wait this many seconds for its batch to fill.
        rows: the parameters that are joined, lists or tensors. The others are shared.
        tensors: "torch" gives torch tensors to the parameters whose annotations do not say.
        concurrency: run at most this many calls at once; 1 also pins them to one thread.
        process: run in supervised worker processes, `concurrency` of them.
        ahead: let a generator make this many items before they are read. With 0 it runs only when asked.
        override: replace a function of the same name.
        """
        joined = None if rows is None else names_in("rows", rows)
        policy = Policy(batch, concurrency, process, batch_wait, joined, tensors, ahead=ahead)
        return self._decorator(name, policy, override, is_class=False)

    @overload
    def object(self, cls: C, /, **options: Unpack[ObjectOptions]) -> C: ...

    @overload
    def object(self, name: str | None = ..., **options: Unpack[ObjectOptions]) -> Callable[[C], C]: ...

    def object(
        self,
        name: Any = None,
        *,
        expose: Names = (),
        tensors: Tensors = "numpy",
        concurrency: int | None = None,
        process: bool = False,
        ahead: int = 16,
        override: bool = False,
    ) -> Any:
        """Serve a class's constructor. Instances stay on the server. Callers reach their public methods and `__call__`.

        expose: attributes that callers may read, and any of "__len__", "__getitem__" and "__iter__".
        """
        policy = Policy(None, concurrency, process, tensors=tensors, expose=names_in("expose", expose), ahead=ahead)
        return self._decorator(name, policy, override, is_class=True)

    @overload
    def init(self, hook: F, /) -> F: ...

    @overload
    def init(self, name: str | None = ..., *, early: bool = ...) -> Callable[[F], F]: ...

    def init(self, name: Any = None, *, early: bool = False) -> Any:
        """Run a hook once at start-up. It may take `argv`, and may yield to have its remainder run at shutdown."""

        def register(hook: F) -> F:
            self._hooks.add(hook, None if callable(name) else name, early)
            return hook

        return register(name) if callable(name) else register

    def on_publish(self, name: str) -> Callable[[F], F]:
        """Call a hook with `(value, version)` before each version of this named value becomes visible.

        Raising refuses the version. A function that the hook returns runs once the version is committed.
        """
        check_name(name)

        def register(hook: F) -> F:
            self._hooks.on_publish.add(name, hook)
            return hook

        return register

    def run_init(self, name: str, argv: list[str] | None = None) -> None:
        """Run one init hook again."""
        self._hooks.run_again(name, argv)

    def _decorator(self, name: Any, policy: Policy, override: bool, *, is_class: bool) -> Any:
        def register(function: F) -> F:
            if not callable(function) or (is_class and not isinstance(function, type)):
                raise TypeError(f"expected a {'class' if is_class else 'function'} to serve, got {function!r}")
            chosen = getattr(function, "__name__", "<lambda>") if name is None or callable(name) else name
            if chosen == "<lambda>":
                raise ValueError('this function has no name of its own; give it one: app.function("name")(...)')
            self._add(Served(chosen, function, policy, override=override, is_class=is_class))
            return function

        return register(name) if callable(name) else register

    def _add(self, served: Served) -> None:
        with self._lock:
            neighbours = [registry for catalog in self._catalogs.copy() for registry in catalog.registries]
            for registry in (self, *neighbours):
                check_replacement(registry._served.get(served.name), served)
            self._served[served.name] = served
            if served.is_class and isinstance(served.function, type):
                self._classes[served.function] = served
        for catalog in self._catalogs.copy():
            catalog.found = {}


# For the rest of the server, so that a Registry shows users nothing but its decorators.


def add_to(registry: BaseRegistry, served: Served) -> None:
    registry._add(served)


def serves(registry: BaseRegistry, name: str) -> bool:
    return name in registry._served


def hooks_of(registry: BaseRegistry) -> Hooks:
    return registry._hooks


def check_replacement(earlier: Served | None, later: Served) -> None:
    if earlier is not None and not later.override and not later.is_redefinition_of(earlier):
        raise ValueError(f"a function named {later.name!r} is already registered; pass override=True to replace it")
