"""Which blocks go in one call, and how many calls are in flight."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from packcall._values.manifest import BLOCK_BYTES, Manifest

T = TypeVar("T")

_MOST_BYTES = 16 << 20
_MOST_BLOCKS = 1024
# A cut loses the calls in flight, so each is a small share of the value.
_FEWEST_BATCHES = 32


def batched(manifest: Manifest, numbers: Iterable[int]) -> list[list[int]]:
    most = max(BLOCK_BYTES, min(_MOST_BYTES, manifest.size // _FEWEST_BATCHES))
    batches: list[list[int]] = []
    room = 0
    for number in numbers:
        size = manifest.blocks[number].size
        if size > room or len(batches[-1]) == _MOST_BLOCKS:
            batches.append([])
            room = most
        batches[-1].append(number)
        room -= size
    return batches


async def each_in_flight(items: Iterable[T], move: Callable[[T], Awaitable[None]], most: int) -> None:
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            await move(item)

    await side_by_side(work() for _ in range(most))


async def on_a_thread(work: Callable[..., T], *args: Any) -> T:
    """Even a cancellation waits for it, so it never runs beside what comes next."""
    running = asyncio.get_running_loop().run_in_executor(None, work, *args)
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
        del running  # The error's traceback holds this frame.


async def side_by_side(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """If one raises, the others have been cancelled, and have ended, by the time that this does."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        tasks.clear()  # A task keeps its error, whose traceback keeps this frame.
