"""Where a running call is in its code."""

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
from packcall_server._dispatch.call import Call

_WORKER_SECONDS = 2.0
_PLUMBING = ("packcall", "packcall_server", "asyncio", "concurrent", "contextlib", "queue", "threading")
_MOST_FRAMES, _LINE_CHARACTERS = 200, 200


async def stack_of(call: Call) -> list[pb.Frame]:
    """Outermost first, from the first frame that is not ours."""
    state = call.runs_in or call
    if call.is_over or not call.has_run:
        return []
    if (worker := state.worker) is not None:
        return await asyncio.to_thread(_stack_in, worker)
    task = state.code_task
    if task is None:
        frames = _thread_stack(sys._current_frames().get(call.code_thread))
    elif asyncio.current_task(task.get_loop()) is task:
        frames = _thread_stack(sys._current_frames().get(state.task_thread))
    else:
        frames = list(_awaiting(task.get_coro()))
    described = list(map(_describe, _users_part(frames)[-_MOST_FRAMES:]))
    del frames  # They would keep their variables alive.
    return described


def _stack_in(worker: Any) -> list[pb.Frame]:
    def ask(call_id: str) -> Any:
        answer = worker.list_calls(pb.ListCallsRequest(id=call_id), _WORKER_SECONDS)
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


def _awaiting(awaitable: Any) -> Iterator[FrameType]:
    while awaitable is not None:
        # These have no attribute for what they wrap.
        while type(awaitable).__name__ in ("anext_awaitable", "async_generator_asend"):
            awaitable = gc.get_referents(awaitable)[0]
        if (frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None)) is None:
            return
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)


def _users_part(frames: list[FrameType]) -> list[FrameType]:
    return list(itertools.dropwhile(lambda frame: _package(frame) in _PLUMBING, frames))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _describe(frame: FrameType) -> pb.Frame:
    code, line = frame.f_code, frame.f_lineno or 0
    text = linecache.getline(code.co_filename, line).strip()[:_LINE_CHARACTERS]
    file = code.co_filename.encode(errors="replace").decode()
    return pb.Frame(file=file, line=line, function=code.co_name, text=text)
