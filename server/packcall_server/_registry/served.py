"""One registered function or class, and the checks that refuse at registration what could not work at the call."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from packcall._protocol import names
from packcall_server._binding import Signature
from packcall_server._binding.reading import as_called, body_of, signature_of
from packcall_server._registry import members
from packcall_server._registry.run_times import RunTimes

_LONGEST_BATCH_WAIT = 3600
USUAL_AHEAD, _MOST_AHEAD = 16, 4096


@dataclass(frozen=True)
class Policy:
    batch: int | None = None
    concurrency: int | None = None
    process: bool = False
    batch_wait: float = 0.0
    rows: tuple[str, ...] | None = None
    tensors: str = "numpy"
    expose: tuple[str, ...] = ()
    ahead: int = USUAL_AHEAD

    def __post_init__(self) -> None:
        for name in ("batch", "concurrency"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name}= takes a whole number from 1 up, not {value!r}")
        if type(self.batch_wait) not in (int, float) or not 0 <= self.batch_wait <= _LONGEST_BATCH_WAIT:
            raise ValueError(f"batch_wait= takes seconds, from 0 to {_LONGEST_BATCH_WAIT}, not {self.batch_wait!r}")
        if self.batch is None and (self.batch_wait or self.rows is not None):
            raise ValueError("batch_wait= and rows= need batch=, the most rows that a batch may have")
        if type(self.ahead) is not int or not 0 <= self.ahead <= _MOST_AHEAD:
            raise ValueError(f"ahead= takes a number of items, from 0 to {_MOST_AHEAD}, not {self.ahead!r}")
        if self.rows == ():
            raise ValueError("rows= needs the name of at least one parameter")
        if self.tensors not in ("numpy", "torch"):
            raise ValueError(f'tensors= takes "numpy" or "torch", not {self.tensors!r}')
        if self.tensors == "torch" and "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
            raise ValueError('tensors="torch" needs torch, which is not installed')


_USUAL = Policy()


class Routine:
    """What dispatch needs to know of a callable."""

    def __init__(self, function: Callable[..., Any], name: str, policy: Policy = _USUAL, method: bool = False) -> None:
        self.name = name
        self.signature = Signature(function, name, method=method, tensors=policy.tensors)
        body = _body(function)
        self.is_async = inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body)
        self.is_generator = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
        self.ahead = policy.ahead
        self.run_times = RunTimes()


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
        self.routine = Routine(function, name, policy)
        self.methods: dict[str, Routine] = {}
        if is_class and isinstance(function, type):
            members.check_exposed(function, name, policy.expose)
            self.methods = public_methods(function, name, policy)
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
        if policy.rows:
            self._check_rows(policy.rows)
        is_async = any(method.is_async for name, method in self.methods.items() if name != "__call__")
        if policy.concurrency == 1 and not policy.process and is_async:
            raise ValueError(
                f"{self.name}: concurrency=1 pins a class to one thread, but async methods run on the event loop; "
                "make them plain, or drop concurrency=1 (calls on one object run in turn anyway)"
            )
        if policy.process and not (hasattr(self.function, "_worker_target") or is_importable(self.function)):
            raise ValueError(
                f"{self.name}: with process=True a worker imports the function, "
                "so define it at the top level of a module or script file"
            )

    def _check_rows(self, rows: tuple[str, ...]) -> None:
        parameters = None
        with contextlib.suppress(TypeError, ValueError):  # It has no signature to read.
            parameters = signature_of(as_called(body_of(self.function))).parameters
        if parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return
        if unknown := [name for name in rows if name not in parameters]:
            raise ValueError(f"{self.name}: rows= names {unknown[0]!r}, but its parameters are {', '.join(parameters)}")


def is_importable(function: Callable[..., Any]) -> bool:
    module = sys.modules.get(getattr(function, "__module__", ""))
    return "<" not in getattr(function, "__qualname__", "<") and bool(getattr(module, "__file__", None))


def public_methods(cls: type, class_name: str, policy: Policy) -> dict[str, Routine]:
    return {
        name: Routine(function, f"{class_name}.{name}", policy, method=takes_instance)
        for name, function, takes_instance in members.reachable(cls, policy.expose)
    }


def names_in(option: str, names: str | Iterable[str]) -> tuple[str, ...]:
    """One name stands for itself, as when the comma of `("texts",)` is forgotten."""
    found = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    if not all(isinstance(name, str) for name in found):
        raise ValueError(f"{option}= takes names, not {names!r}")
    return found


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
