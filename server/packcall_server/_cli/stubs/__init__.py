"""Writing a typed Python module for a server's functions."""

from packcall_server._cli.stubs.module import write_module

__all__ = ["write_module"]
