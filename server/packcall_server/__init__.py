"""Serve Python functions, objects and compiled kernels over gRPC."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Registry", "Server", "current_call"]

if TYPE_CHECKING:
    from packcall_server._context import current_call
    from packcall_server._loaders.registry import Registry
    from packcall_server._server.server import Server
else:
    # On first use, so that the command handles SIGTERM before it spends time on imports.
    _HOMES = {"Registry": "_loaders.registry", "Server": "_server.server", "current_call": "_context"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
