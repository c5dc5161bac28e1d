"""What a caller can reach of a served class's instances. Each such member is a method on the wire."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from packcall_server._binding.reading import has_forward

SPECIAL_METHODS = ("__len__", "__getitem__", "__iter__")
# The method "size.get" reads the attribute `size`.
_GET = ".get"
_METHOD_DESCRIPTORS = (staticmethod, classmethod, functools.partialmethod, functools.singledispatchmethod)


def reachable(cls: type, expose: tuple[str, ...]) -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """Each member's name, what has its signature, and whether that takes the instance first.

    Unless exposed, only what the class itself defines as a method: never a property, a field or a nested class.
    """
    for name in sorted({*dir(cls), *expose}):
        member = inspect.getattr_static(cls, name, None)
        is_method = isinstance(member, _METHOD_DESCRIPTORS) or (callable(member) and inspect.isroutine(member))
        if name == "__call__":
            if callable(member) or is_method:
                yield name, getattr(cls, "forward" if has_forward(cls) else name), _takes_instance(member)
        elif name == "__iter__" and name in expose:
            yield name, _declared_like(member) if inspect.isfunction(member) else _items, True
        elif is_method and (name in expose or not (name.startswith("_") or name == "close")):
            yield name, getattr(cls, name), _takes_instance(member)
        elif name in expose and name not in SPECIAL_METHODS:
            getter = member.fget if isinstance(member, property) else getattr(member, "func", None)
            yield name + _GET, getter if inspect.isfunction(getter) else _attribute, True


def call(instance: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name.endswith(_GET):
        return getattr(instance, name.removesuffix(_GET))
    return _items(instance) if name == "__iter__" else getattr(instance, name)(*args, **kwargs)


def check_exposed(cls: type, name: str, expose: tuple[str, ...]) -> None:
    for each in expose:
        if each in SPECIAL_METHODS:
            # Python also iterates over what has only __getitem__.
            if not any(hasattr(cls, method) for method in {each, each.replace("__iter__", "__getitem__")}):
                raise ValueError(f"{name}: expose= names {each}, which the class does not have")
        elif each != "__call__" and (each.startswith("_") or each == "close" or not each.isidentifier()):
            raise ValueError(f"{name}: expose= takes public attributes, {', '.join(SPECIAL_METHODS)}; not {each!r}")


def _takes_instance(member: Any) -> bool:
    return not isinstance(member, staticmethod | classmethod)


def _items(instance: Any) -> Iterator[Any]:
    # Not the instance's own iterator, which may be the instance, and would then travel as a ref.
    for item in instance:  # noqa: UP028
        yield item


def _declared_like(iterate: Callable[..., Any]) -> Callable[..., Any]:
    """A generator function, whatever the class's own `__iter__` is, but with its annotations."""

    @functools.wraps(iterate)
    def items(self: Any) -> Iterator[Any]:
        yield from _items(self)

    return items


def _attribute(instance: Any) -> Any: ...
