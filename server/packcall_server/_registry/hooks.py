"""Init hooks: a registry's own, and the start-up that runs those of several registries in one order.

A registry is started while any Startup holds it. Its hooks run once in that time, and the last Startup to let go
runs the remainders of those that yielded.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import logging
import shlex
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from packcall.v1 import service_pb2
from packcall_server._binding.reading import signature_of
from packcall_server._context import current_state
from packcall_server._registry import async_hooks
from packcall_server._registry.async_hooks import SharedLoop
from packcall_server._registry.publish_hooks import PublishHooks, is_run_again

logger = logging.getLogger("packcall.hooks")

# Orders registrations, and runs, across all registries.
_ticks = itertools.count()
# Guards every registry's hooks and phases. No hook runs under it.
_lock = threading.Lock()
# How long a shutdown waits for a hook that another thread is running.
_SHUTDOWN_SECONDS = 5.0
_GLANCE_SECONDS = 0.1


class HookError(RuntimeError):
    """An init hook failed, or was registered or asked for wrongly."""


class _Hook:
    def __init__(self, function: Callable[..., Any], name: str, early: bool) -> None:
        self.name = name
        self.early = early
        self.function = function
        self.call = _caller(function, name)
        self.registered_at = next(_ticks)
        self.state = "pending"
        self.ran_at = 0
        self.slowest_seconds = 0.0
        # A plain def may turn out to return a coroutine.
        self.is_async = async_hooks.is_async(function)
        self._remainder: Generator[Any, Any, Any] | None = None
        self._has_outlasted_shutdown = False

    def run(self, argv: list[str], loop: SharedLoop | None) -> None:
        self.state, self.ran_at, self._has_outlasted_shutdown = "running", next(_ticks), False
        try:
            # What an earlier run set up goes first, or its remainder would later tear down this run's work.
            self._run_remainder()
            began_at = time.monotonic()
            outcome = self._start(argv, loop)
        except BaseException as error:
            self.state = "failed"
            if isinstance(error, KeyboardInterrupt):
                raise
            raise HookError(f"the init hook {self.name!r} raised {type(error).__name__}: {error}") from error
        self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - began_at)
        self.state = "failed" if outcome is False else "done"
        if self._has_outlasted_shutdown:
            self._run_remainder()
        if outcome is False:
            raise HookError(f"the init hook {self.name!r} returned False")

    def _start(self, argv: list[str], loop: SharedLoop | None) -> object:
        outcome = self.call(argv)
        if async_hooks.needs_loop(outcome, self.function):
            if loop is None:
                getattr(outcome, "close", lambda: None)()
                raise RuntimeError("an `async def` hook runs on a server's loop, and no server has been started")
            outcome, self.is_async = async_hooks.as_generator(outcome, loop), True
        is_written_as_generator = inspect.isgeneratorfunction(inspect.unwrap(self.function))
        if is_written_as_generator and isinstance(outcome, contextlib.AbstractContextManager):
            outcome = _inside(outcome)
        if not inspect.isgenerator(outcome):
            return outcome
        try:
            yielded = next(outcome)
        except StopIteration as stop:
            return stop.value
        self._remainder = outcome
        return yielded

    def finish(self) -> None:
        self._has_outlasted_shutdown = True
        if self.state == "running":
            logger.warning("stopping while the init hook %r still runs", self.name)
        else:
            self._run_remainder()

    def _run_remainder(self) -> None:
        remainder, self._remainder = self._remainder, None
        if remainder is None:
            return
        try:
            for _ in remainder:
                logger.error("the init hook %r yielded twice, so the rest of it was skipped", self.name)
                remainder.close()
        except (Exception, SystemExit):
            logger.exception("the init hook %r failed to shut down", self.name)


class Hooks:
    """One registry's hooks."""

    def __init__(self) -> None:
        self.on_publish = PublishHooks()
        # Held while hooks run. Nothing that a request needs waits for it.
        self._turn = threading.RLock()
        self._by_name: dict[str, _Hook] = {}
        self._startups = 0
        self._loop: SharedLoop | None = None
        # By a hook's `early`.
        self._phase_is_over = {True: False, False: False}
        # For each hook that was run again, when that last was and with what.
        self._reruns: dict[str, tuple[int, list[str]]] = {}

    def add(self, function: Callable[..., Any], name: str | None, early: bool) -> None:
        name = getattr(function, "__name__", None) if name is None else name
        if not isinstance(name, str) or not name:
            raise ValueError(f"the init hook {function!r} needs a name; give it one with name=")
        hook = _Hook(function, name, early)
        with _lock:
            earlier = self._by_name.get(name)
            if earlier is not None and not is_run_again(earlier.function, function):
                raise ValueError(f"an init hook named {name!r} is already registered; give this one another name=")
            is_late = self._phase_is_over[early]
            if is_late and early and not (earlier and earlier.early):
                raise HookError(f"the early init hook {name!r} comes too late: the early hooks have already run")
            if earlier is not None:
                earlier.function, earlier.call, earlier.early = function, hook.call, early
            hook = self._by_name.setdefault(name, hook)
        if is_late and not early:
            try:
                with self._turn_for(hook):
                    hook.run([], self._loop)
            except HookError:
                if earlier is None:
                    hook.finish()
                    with _lock:
                        del self._by_name[name]
                raise

    def run_again(self, name: str, argv: list[str] | None) -> None:
        hook = self._by_name.get(name)
        if hook is None:
            known = ", ".join(repr(each.name) for each in self._all()) or "none"
            raise HookError(f"no init hook is named {name!r}; this registry has {known}")
        words = list(argv or ())
        with self._turn_for(hook):
            if hook.state == "running":
                raise HookError(f"the init hook {name!r} cannot run again from within itself")
            hook.run(words, self._loop)
        if words:
            raise HookError(f"the init hook {name!r} did not consume these arguments: {shlex.join(words)}")
        with _lock:
            self._reruns[name] = hook.ran_at, list(argv or ())

    def reruns_after(self, moment: int) -> list[tuple[int, str, list[str]]]:
        """What a worker process must run again, in order, if its last was at `moment`."""
        with _lock:
            return sorted((at, name, argv) for name, (at, argv) in self._reruns.items() if at > moment)

    def slowest_seconds(self) -> float:
        """The longest that any has taken here, by which a worker process's is judged."""
        on_publish = [hook.slowest_seconds for hooks in self.on_publish.by_name.values() for hook in hooks]
        return max([0.0, *on_publish, *(hook.slowest_seconds for hook in self._all())])

    def functions(self) -> dict[str, Callable[..., Any]]:
        return {hook.name: hook.function for hook in self._all()}

    def describe(self) -> list[service_pb2.HookInfo]:
        return [
            service_pb2.HookInfo(
                name=hook.name, description=inspect.getdoc(hook.function) or "", early=hook.early, state=hook.state
            )
            for hook in sorted(self._all(), key=lambda hook: not hook.early)
        ]

    def _all(self) -> list[_Hook]:
        with _lock:
            return list(self._by_name.values())

    def _async_hooks(self) -> list[_Hook]:
        return [hook for hook in self._all() if hook.is_async]

    @contextlib.contextmanager
    def _turn_for(self, hook: _Hook) -> Iterator[None]:
        """A call that waits for another's hook holds no place meanwhile, and waits no longer than its caller."""
        in_the_way = any(each is hook or each.state == "running" for each in self._async_hooks())
        if in_the_way and asyncio._get_running_loop() is not None:
            raise HookError(
                f"running the init hook {hook.name!r} from here would block the event loop that it waits for; "
                "do it with `await asyncio.to_thread(...)`, and not from another hook"
            )
        with (call := current_state()).stepping_aside():
            while not self._turn.acquire(timeout=_GLANCE_SECONDS):
                call.check_wanted()
        try:
            yield
        finally:
            self._turn.release()

    def _join(self, loop: SharedLoop | None) -> None:
        self._startups += 1
        if self._startups == 1:
            self._loop = loop
            for hook in self._all():
                hook.state = "pending"

    def _leave(self) -> list[_Hook]:
        """Return the hooks to finish."""
        self._startups -= 1
        if self._startups:
            return []
        with _lock:
            self._phase_is_over = {True: False, False: False}
            self._reruns.clear()
            self._loop = None
        return self._all()


class Startup:
    """One server's run through the hooks. A failure shuts it down, and the next start needs a new one."""

    def __init__(self, hooks: Sequence[Hooks], argv: list[str], loop: SharedLoop | None = None) -> None:
        self._loop = loop
        # Every Startup takes the registries' locks in the same order.
        self._registries = sorted(set(hooks), key=id)
        self.given_argv = tuple(argv)
        self._argv = list(argv)
        self._has_joined = False
        self._stopped_because = ""

    def functions_loop(self) -> Any:
        """That of the `async def` hooks and functions. Ask after the early hooks; it lasts until `shut_down`."""
        if (loop := self._loop) is None:
            raise HookError(self._stopped_because)
        return loop.runner

    def run_early(self) -> None:
        self._run_phase(early=True)

    def run_normal(self) -> None:
        self._run_phase(early=True)
        self._run_phase(early=False)

    def shut_down(self) -> None:
        """Waits a while for a hook that another thread is running, and lets no further one start."""
        self._stopped_because = self._stopped_because or "start-up was stopped before the init hooks had run"
        if not self._has_joined:
            return
        with contextlib.ExitStack() as in_reverse:
            for registry in self._registries:
                if registry._turn.acquire(timeout=_SHUTDOWN_SECONDS):
                    in_reverse.callback(registry._turn.release)
            if not self._has_joined:
                return
            self._has_joined, self._loop = False, None
            hooks = [hook for registry in self._registries for hook in registry._leave()]
            for hook in sorted(hooks, key=lambda hook: hook.ran_at):
                in_reverse.callback(hook.finish)

    def _run_phase(self, early: bool) -> None:
        with contextlib.ExitStack() as turns:
            for registry in self._registries:
                turns.enter_context(registry._turn)
            try:
                while hook := self._next_hook(early):
                    hook.run(self._argv, self._loop)
                if self._argv and not early:
                    raise HookError(f"no init hook consumed these arguments: {shlex.join(self._argv)}")
            except BaseException as error:
                self._stopped_because = str(error)
                self.shut_down()
                raise

    def _next_hook(self, early: bool) -> _Hook | None:
        """Looks afresh each time, since a hook may register others. Finding none ends the phase."""
        if self._stopped_because:
            raise HookError(self._stopped_because)
        if not self._has_joined:
            self._has_joined = True
            # Another server has run these hooks, and what they opened belongs to its loop.
            taken = (registry._loop for registry in self._registries if registry._loop and registry._async_hooks())
            self._loop = next(taken, self._loop)
            for registry in self._registries:
                registry._join(self._loop)
        with _lock:
            unfinished = [registry for registry in self._registries if not registry._phase_is_over[early]]
            hooks = (hook for registry in unfinished for hook in registry._by_name.values())
            waiting = [hook for hook in hooks if hook.early == early and hook.state in ("pending", "failed")]
            if not waiting:
                for registry in unfinished:
                    registry._phase_is_over[early] = True
        return min(waiting, key=lambda hook: hook.registered_at, default=None)


def _inside(manager: contextlib.AbstractContextManager[Any]) -> Iterator[Any]:
    """Undo @contextmanager, which would otherwise make a hook do nothing."""
    with manager as entered:
        yield entered


def _caller(function: Callable[..., Any], name: str) -> Callable[[list[str]], Any]:
    """Check that `function` can be a hook, and return how to call it, given argv."""
    try:
        parameters = list(signature_of(function).parameters.values())
    except ValueError:
        parameters = []
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    wanted = [each for each in named if each.name == "argv" or each.default is each.empty]
    if len(wanted) > 1:
        raise TypeError(f"the init hook {name!r} may need argv, but nothing else; give the other parameters defaults")
    if not wanted:
        return lambda argv: function()
    if wanted[0].kind is inspect.Parameter.POSITIONAL_ONLY:
        return function
    return lambda argv: function(**{wanted[0].name: argv})
