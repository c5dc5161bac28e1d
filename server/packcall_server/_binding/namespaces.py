"""Where the names in a string annotation are looked up."""

from __future__ import annotations

import builtins
import collections
import functools
import inspect
import sys
from pathlib import PurePath
from typing import Any

# Often imported only under TYPE_CHECKING, or inside the function. It would then get NumPy's arrays, and fail.
_TENSOR_MODULES = {"torch": "torch", "jax": "jax", "jnp": "jax.numpy"}


class Namespace:
    def __init__(self, owner: str, module: dict[str, Any], cls: object = None) -> None:
        self.owner = owner
        self.module = module
        # The class's own names come last: a field's default must not hide the type that it is named after.
        own = [{cls.__name__: cls}, module, vars(builtins), vars(cls)] if isinstance(cls, type) else [module]
        self.names: collections.ChainMap[str, Any] = collections.ChainMap(*own)

    @property
    def is_installed(self) -> bool:
        """Whether its module is part of an installed package."""
        return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(str(self.module.get("__file__"))).parts)

    def evaluate(self, annotation: str) -> Any:
        """The text is from the served source code, never from a caller."""
        try:
            return eval(annotation, {}, self.names)
        except NameError:
            loaded = {name: sys.modules[module] for name, module in _TENSOR_MODULES.items() if module in sys.modules}
            return eval(annotation, loaded, self.names)

    def for_class(self, cls: type, module_name: str | None = None) -> Namespace:
        module_name = module_name or cls.__module__
        # A file that was run by path may not be in sys.modules.
        is_here = self.module.get("__name__") == module_name or module_name not in sys.modules
        module = self.module if is_here else vars(sys.modules[module_name])
        return Namespace(f"{module_name}.{cls.__qualname__}", module, cls)


def namespace_of(function: Any) -> Namespace:
    """The namespace of whichever function holds the annotations that inspect.signature reports for a callable."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return namespace_of(function.func)
    if inspect.ismethod(function):
        return namespace_of(function.__func__)
    cls = function if isinstance(function, type) else None
    if not inspect.isfunction(function):
        names = ("__init__", "__new__") if cls else ("__call__",)
        bases = (cls or type(function)).__mro__
        found = ((base, getattr(base, name)) for base in bases for name in names if name in vars(base))
        cls, function = next(((base, inspect.unwrap(m)) for base, m in found if inspect.isfunction(m)), (cls, function))
    module_name = getattr(function, "__module__", None) or ""
    module = getattr(function, "__globals__", None) or getattr(sys.modules.get(module_name), "__dict__", {})
    qualified_name = getattr(function, "__qualname__", type(function).__qualname__)
    return Namespace(f"{module_name}.{qualified_name}", module, cls or module.get(qualified_name.partition(".")[0]))
