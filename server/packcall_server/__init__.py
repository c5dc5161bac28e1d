"""Serve Python functions, objects and compiled kernels over gRPC."""

from packcall_server._context import current_call
from packcall_server._registry import Registry
from packcall_server._server import Server

__all__ = ["Registry", "Server", "current_call"]
