"""`async def` hooks run on the loop of the `async def` functions, so that those can use what they open."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

_SECONDS_FOR_THE_LOOP = 5.0


class SharedLoop:
    """Starts when it is first needed, and closes when no server, registry or unfinished hook holds this any more."""

    def __init__(self, new: Callable[[], Any]) -> None:
        self._new = new

    @functools.cached_property
    def runner(self) -> Any:
        runner = self._new()
        weakref.finalize(self, runner.close).atexit = False
        return runner


def is_async(function: Callable[..., Any]) -> bool:
    body = inspect.unwrap(function)
    return inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body)


def needs_loop(outcome: object, function: Callable[..., Any]) -> bool:
    is_manager = isinstance(outcome, contextlib.AbstractAsyncContextManager) and is_async(function)
    return is_manager or inspect.iscoroutine(outcome) or inspect.isasyncgen(outcome)


def as_generator(outcome: Any, loop: SharedLoop) -> Generator[Any, None, Any]:
    """All of the hook is one task, as a task group or a timeout around its `yield` needs."""
    steps: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    may_go_on: concurrent.futures.Future[None] = concurrent.futures.Future()
    tasks: list[Any] = []

    async def job() -> None:
        tasks.append(asyncio.current_task())
        try:
            if inspect.iscoroutine(outcome):
                return steps.put(("returned", await outcome))
            async with contextlib.aclosing(outcome if inspect.isasyncgen(outcome) else _inside(outcome)) as values:
                async for value in values:
                    steps.put(("yielded", value))
                    if may_go_on.done():
                        return
                    await asyncio.wrap_future(may_go_on)
                    steps.put(("resumed", None))
            steps.put(("returned", None))
        except BaseException as error:
            steps.put(("raised", error))

    loop.runner.spawn(job)
    try:
        while (step := steps.get())[0] == "yielded":
            yield step[1]
            may_go_on.set_result(None)
            if (step := _next_soon(steps))[0] == "raised":
                break
    except KeyboardInterrupt:
        for task in tasks:
            task.get_loop().call_soon_threadsafe(task.cancel)
            _next_soon(steps)
        raise
    if step[0] == "raised":
        raise RuntimeError("it was cancelled") if isinstance(step[1], asyncio.CancelledError) else step[1]
    return step[1]


def _next_soon(steps: queue.SimpleQueue[tuple[str, Any]]) -> tuple[str, Any]:
    try:
        return steps.get(timeout=_SECONDS_FOR_THE_LOOP)
    except queue.Empty:
        return "raised", TimeoutError("an `async def` function is blocking the event loop")


async def _inside(manager: contextlib.AbstractAsyncContextManager[Any]) -> AsyncGenerator[Any, None]:
    async with manager as entered:
        yield entered
