"""Where a running call is in its code. Calls record nothing for this: it looks through every thread and task."""

from __future__ import annotations

import asyncio
import gc
import itertools
import linecache
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from packcall._errors import PackcallError
from packcall.v1 import service_pb2 as pb
from packcall_server._context import CallContext
from packcall_server._dispatch.call import Call
from packcall_server._dispatch.execution import Execution
from packcall_server._runners.loop import LoopRunner
from packcall_server._runners.runner import Runner
from packcall_server._workers.process import WorkerProcess
from packcall_server._workers.runner import ProcessRunner

# Users' code runs beneath one of these, and each has a variable `call`.
_ENTRANCES = {each.__code__ for each in (Execution.__call__, Runner.invoke, ProcessRunner.invoke, LoopRunner.resolve)}
_PLUMBING = ("packcall", "packcall_server", "asyncio", "concurrent", "contextlib", "queue", "threading")
_MOST_FRAMES, _LINE_CHARACTERS = 200, 200
_WORKER_SECONDS = 2.0


async def stack_of(call: Call, functions_loop: LoopRunner) -> list[pb.Frame]:
    """Outermost first, from the first frame that is not ours."""
    stacks = [*map(_thread_stack, sys._current_frames().values()), *map(_task_stack, functions_loop.tasks())]
    entered = [entry for stack in stacks if (entry := _entry_of(call, stack))]
    worker = next((context._worker for context, _ in entered if context._worker is not None), None)
    deepest = max((_users_part(frames) for _, frames in entered), key=len, default=[])
    described = list(map(_describe, deepest[-_MOST_FRAMES:]))
    del stacks, entered, deepest  # Frames would keep their variables alive.
    return described if worker is None else await asyncio.to_thread(_stack_in, worker)


def _stack_in(worker: WorkerProcess) -> list[pb.Frame]:
    def ask(call_id: str) -> Any:
        assert worker.client is not None
        request = pb.ListCallsRequest(id=call_id)
        (answer,) = worker.client._ask_each("ListCalls", request, pb.ListCallsResponse, _WORKER_SECONDS).values()
        if isinstance(answer, PackcallError):
            raise answer
        return answer.calls

    try:
        # A worker runs one call at a time, but a generator may have paused for it.
        running = [each.id for each in ask("") if each.state in ("running", "cancelled")]
        return list(ask(running[-1])[0].stack) if running else []
    except PackcallError:
        return [pb.Frame(function="(its worker process does not answer)")]


def _thread_stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _task_stack(task: asyncio.Task[Any]) -> list[FrameType]:
    return list(_awaiting(task.get_coro()))


def _awaiting(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        # These have no attribute for what they wrap.
        while type(awaitable).__name__ in ("anext_awaitable", "async_generator_asend"):
            awaitable = gc.get_referents(awaitable)[0]
        if (frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None)) is None:
            return
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)


def _entry_of(call: Call, stack: list[FrameType]) -> tuple[CallContext, list[FrameType]] | None:
    """The call, or the batch that it has joined, and the frames that run for that."""
    for depth, frame in enumerate(stack):
        if frame.f_code in _ENTRANCES:
            context = frame.f_locals.get("call")
            if context is not None and call in getattr(context, "_calls", (context,)):
                return context, stack[depth:]
    return None


def _users_part(frames: list[FrameType]) -> list[FrameType]:
    return list(itertools.dropwhile(lambda frame: _package(frame) in _PLUMBING, frames))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _describe(frame: FrameType) -> pb.Frame:
    code, line = frame.f_code, frame.f_lineno or 0
    text = linecache.getline(code.co_filename, line).strip()[:_LINE_CHARACTERS]
    file = code.co_filename.encode(errors="replace").decode()
    return pb.Frame(file=file, line=line, function=code.co_name, text=text)
