"""Unary requests in a burst. gRPC buffers each whole before its size is known, so only a few are read at a time."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

_SHARE_OF_BUDGET = 0.25
_FEWEST_AT_ONCE = 2
# A slow sender then goes on without its turn, so that it holds nobody up.
_TURN_SECONDS = 0.25
_LEAST_WINDOW_BYTES, _USUAL_WINDOW_BYTES = 64 << 10, 4 << 20
_WINDOWS_IN_BUDGET = 256


def window_options(inflight_bytes: int) -> list[tuple[str, int]]:
    """gRPC takes in a window of each RPC before we read any of it. A small budget gets small, fixed ones."""
    window = max(_LEAST_WINDOW_BYTES, inflight_bytes // _WINDOWS_IN_BUDGET)
    return (
        [] if window >= _USUAL_WINDOW_BYTES else [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", window)]
    )


class ReadTurns:
    def __init__(self, inflight_bytes: int, message_bytes: int) -> None:
        self._turns = asyncio.Semaphore(max(_FEWEST_AT_ONCE, int(inflight_bytes * _SHARE_OF_BUDGET) // message_bytes))

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self._turns.acquire()
        releases = [self._turns.release]

        def release() -> None:
            if releases:
                releases.pop()()

        timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()
