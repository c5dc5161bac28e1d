"""One registered function or class, and the checks that refuse at registration what could not work at the call."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from packcall._protocol import names
from packcall_server._binding import Signature

_METHOD_DESCRIPTORS = (staticmethod, classmethod, functools.partialmethod, functools.singledispatchmethod)


@dataclass(frozen=True)
class Policy:
    batch: int | None = None
    concurrency: int | None = None
    process: bool = False

    def __post_init__(self) -> None:
        for name in ("batch", "concurrency"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name}= takes a whole number from 1 up, not {value!r}")


class Routine:
    """What dispatch needs to know of a callable."""

    def __init__(self, function: Callable[..., Any], name: str, *, method: bool = False) -> None:
        self.name = name
        self.signature = Signature(function, name, method=method)
        body = _body(function)
        self.is_async = inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body)
        self.is_generator = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)


class Served:
    def __init__(
        self, name: str, function: Callable[..., Any], policy: Policy, *, override: bool, is_class: bool
    ) -> None:
        _check_name(name)
        self.name = name
        self.function = function
        self.policy = policy
        self.override = override
        self.is_class = is_class
        self.routine = Routine(function, name)
        self.methods = public_methods(function, name) if isinstance(function, type) and is_class else {}
        self._check_policy()

    def is_redefinition_of(self, earlier: Served) -> bool:
        """Whether this is the same definition run again, as in a notebook or a reloaded module."""
        if self.function is earlier.function:
            return True
        new, old = inspect.unwrap(self.function), inspect.unwrap(earlier.function)
        place = [(getattr(f, "__module__", None), getattr(f, "__qualname__", "<lambda>")) for f in (new, old)]
        if place[0] != place[1] or "<lambda>" in place[0][1] or inspect.ismethod(new):
            return False
        # Two closures from one factory share their code, but are different functions.
        return not (getattr(new, "__closure__", None) and new.__code__ is getattr(old, "__code__", None))

    def _check_policy(self) -> None:
        policy = self.policy
        if policy.batch and self.routine.is_generator:
            raise ValueError(f"{self.name}: a generator's items cannot be split among callers; drop batch=")
        if policy.concurrency == 1 and not policy.process and any(m.is_async for m in self.methods.values()):
            raise ValueError(
                f"{self.name}: concurrency=1 pins a class to one thread, but async methods run on the event loop; "
                "make them plain, or drop concurrency=1 (calls on one object run in turn anyway)"
            )
        if policy.process and not (hasattr(self.function, "_worker_target") or is_importable(self.function)):
            raise ValueError(
                f"{self.name}: with process=True a worker imports the function, "
                "so define it at the top level of a module or script file"
            )


def is_importable(function: Callable[..., Any]) -> bool:
    module = sys.modules.get(getattr(function, "__module__", ""))
    return "<" not in getattr(function, "__qualname__", "<") and bool(getattr(module, "__file__", None))


def public_methods(cls: type, class_name: str) -> dict[str, Routine]:
    """Only what the class itself defines as a method: never a property, a field or a nested class."""
    methods = {}
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        is_bound_by_class = isinstance(member, staticmethod | classmethod)
        is_method = isinstance(member, _METHOD_DESCRIPTORS) or (callable(member) and inspect.isroutine(member))
        if is_method and not name.startswith("_") and name != "close":
            methods[name] = Routine(getattr(cls, name), f"{class_name}.{name}", method=not is_bound_by_class)
    return methods


def _body(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or isinstance(function, type) else type(function).__call__


def _check_name(name: str) -> None:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 256) or name != name.strip():
        raise ValueError(f"{name!r} cannot name a function; use up to 256 printable characters")
    if name.startswith(names.BUILTIN_PREFIX):
        raise ValueError(
            f"{name!r} cannot name a function; names that begin with {names.BUILTIN_PREFIX!r} are reserved"
        )
