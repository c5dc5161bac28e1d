"""The signature that a callable has for its callers, which is not always the one that `inspect` reports."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from packcall_server._binding import wrappers

# From 3.14 an annotation is evaluated when it is read. These let a name in it be missing.
_FORMATS: tuple[Any, ...] = ()
if sys.version_info >= (3, 14):
    import annotationlib

    _FORMATS = annotationlib.Format.FORWARDREF, annotationlib.Format.STRING


def signature_of(function: Callable[..., Any], **options: Any) -> inspect.Signature:
    """As `inspect.signature`, but an annotation that cannot be evaluated is left as text."""
    for annotation_format in _FORMATS:
        with contextlib.suppress(Exception):
            return inspect.signature(function, **{"annotation_format": annotation_format, **options})
    return inspect.signature(function, **options)


def annotations_of(cls: type) -> dict[str, Any]:
    read: Callable[..., dict[str, Any]] = inspect.get_annotations
    for annotation_format in _FORMATS:
        with contextlib.suppress(Exception):
            return read(cls, format=annotation_format)
    return read(cls)


def has_forward(cls: type) -> bool:
    """Whether calling an instance is torch's way of running its `forward`."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(cls, torch.nn.Module) and cls.__call__ is torch.nn.Module.__call__


def body_of(function: Any) -> Any:
    """What holds a callable's annotations: for a torch module, compiled or not, its `forward`."""
    if isinstance(function, functools.partial) and (body := body_of(function.func)) is not function.func:
        return functools.partial(body, *function.args, **function.keywords)
    if "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module):
        function = getattr(function, "_orig_mod", function)
    return function.forward if has_forward(type(function)) else function


def as_called(function: Any) -> Any:
    """A callable whose reported signature allows for what the decorators of `function` supply or take."""
    if isinstance(function, functools.partial):
        return functools.partial(as_called(function.func), *function.args, **function.keywords)
    if inspect.ismethod(function):
        return types.MethodType(as_called(function.__func__), function.__self__)
    if hasattr(function, "__signature__"):
        return function
    if not inspect.isfunction(function):
        method = function.__init__ if isinstance(function, type) else type(function).__call__  # type: ignore[misc]
        is_decorated = inspect.isfunction(method) and hasattr(method, "__wrapped__")
        return types.MethodType(as_called(method), function) if is_decorated else function
    if not hasattr(function, "__wrapped__"):
        return function

    def stand_in() -> None: ...

    own, inner = signature_of(function, follow_wrapped=False), signature_of(as_called(body_of(function.__wrapped__)))
    vars(stand_in)["__signature__"] = wrappers.seen_through(function, own, inner)
    return stand_in
