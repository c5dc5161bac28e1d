"""What a server serves: functions, classes and init hooks."""

from packcall_server._registry.registry import Registry

__all__ = ["Registry"]
