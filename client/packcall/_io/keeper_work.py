"""Work that a caller has the keeper do for it, and that the keeper has a thread do."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from packcall._errors import Cancelled, PackcallError, copy_error
from packcall._io.keeper import KEEPER
from packcall._io.loop import next_event
from packcall._io.waiter import Mailbox, T, Waiter, Work


async def on_keeper(
    start: Callable[[], Work[T]], waiter: Waiter, deadline: float | None, undo: Callable[[T], object] | None = None
) -> T:
    """Return what `start()` does on the keeper. If the caller stops waiting it goes on, and `undo` gets its result."""
    mailbox, tasks = Mailbox(), list[asyncio.Task[Any]]()

    def withdraw() -> None:
        if tasks and undo is not None:
            tasks[0].add_done_callback(lambda task: task.result()[1] or undo(task.result()[0]))

    try:
        KEEPER.later(lambda: tasks.append(KEEPER.spawn(_run(start, mailbox))))
        result: T
        result, error = await waiter.next_event(mailbox, deadline)
    except BaseException:
        KEEPER.later(withdraw)
        raise
    if error is not None:
        raise copy_error(error)
    return result


async def _run(start: Callable[[], Work[Any]], mailbox: Mailbox) -> tuple[Any, PackcallError | None]:
    outcome: tuple[Any, PackcallError | None]
    try:
        outcome = await start(), None
    except PackcallError as error:
        outcome = None, copy_error(error)
    except asyncio.CancelledError:
        outcome = None, Cancelled("the client is closed")
    except Exception as error:
        outcome = None, PackcallError(f"packcall failed while it was reaching the server: {error!r}")
    mailbox.put(outcome)
    return outcome


async def off_keeper(work: Callable[[], T]) -> T:
    """For work that may block for ever, so not in a pool that Python waits for at exit. Any failure is an OSError."""
    answer = Mailbox()

    def run() -> None:
        try:
            answer.put((work(), None))
        except Exception as error:
            answer.put((None, str(error)))

    KEEPER.aside(run)
    result: T
    result, problem = await next_event(answer, None)
    if problem is not None:
        raise OSError(problem)
    return result


async def resolve(host: str, port: int) -> list[tuple[int, Any]]:
    """Each of a name's addresses, with its family."""
    places = await off_keeper(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return [(place[0], place[4]) for place in places]
