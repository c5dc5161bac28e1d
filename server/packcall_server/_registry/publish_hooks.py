"""`@app.on_publish`: the functions that load a named value's versions."""

from __future__ import annotations

import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from packcall._values.manifest import Version
from packcall_server._binding import Signature
from packcall_server._binding.reading import signature_of

# Waits for what an `async def` returned.
Resolve = Callable[[Awaitable[Any]], Any]


class PublishHook:
    def __init__(self, function: Callable[..., Any]) -> None:
        label = getattr(function, "__name__", "a hook")
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"on_publish takes a function of (value, version) that does not yield, not {label}")
        try:
            signature_of(function).bind(None, None)
        except TypeError:
            raise TypeError(f"a hook takes (value, version), and {label} does not") from None
        self.function = function
        self.slowest_seconds = 0.0
        self._signature = Signature(function, label)

    def prepare(self, value: Any, version: Version, resolve: Resolve) -> Callable[[], object]:
        """Run the hook, and return what finishes its work."""
        args, kwargs = self._signature.bind([value, version], {})
        swap = self._timed(lambda: self.function(*args, **kwargs), resolve)
        return lambda: self._timed(swap, resolve) if callable(swap) else None

    def _timed(self, work: Callable[[], Any], resolve: Resolve) -> Any:
        began_at = time.monotonic()
        result = work()
        result = resolve(result) if inspect.isawaitable(result) else result
        self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - began_at)
        return result


class PublishHooks:
    def __init__(self) -> None:
        # Replaced, never changed, so that other threads read it with no lock.
        self.by_name: dict[str, tuple[PublishHook, ...]] = {}

    def add(self, name: str, function: Callable[..., Any]) -> None:
        """The same definition run again, as in a notebook, takes the place of the first."""
        others = [hook for hook in self.by_name.get(name, ()) if not is_run_again(hook.function, function)]
        self.by_name = {**self.by_name, name: (*others, PublishHook(function))}

    def functions(self) -> list[Callable[..., Any]]:
        return [hook.function for hooks in self.by_name.values() for hook in hooks]


def is_run_again(earlier: Callable[..., Any], later: Callable[..., Any]) -> bool:
    """Whether `later` is `earlier`, compiled anew. A loop makes its functions of one code object."""
    old, new = inspect.unwrap(earlier), inspect.unwrap(later)
    if not (inspect.isfunction(old) and inspect.isfunction(new)) or "<" in new.__qualname__ or old is new:
        return earlier == later
    was, now = old.__code__, new.__code__
    is_further_down = was.co_filename == now.co_filename and was.co_firstlineno < now.co_firstlineno
    is_namesake = (old.__module__, old.__qualname__) == (new.__module__, new.__qualname__)
    return is_namesake and was is not now and not is_further_down
