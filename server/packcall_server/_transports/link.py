"""What carries one stream's messages."""

from __future__ import annotations

import abc
import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any

from packcall._io.loop import call_soon
from packcall._protocol.framing import Framing


class ServerLink(abc.ABC):
    """It calls its exchange's `on_input` when it has received, and `on_output` when a tagged payload has gone.

    One owner at a time drives the exchange: the server's loop, unless `post` says otherwise. But for `post` and
    `attend`, these methods are for that owner.
    """

    transport: str
    framing: Framing
    _loop: asyncio.AbstractEventLoop

    def post(self, work: Callable[..., object], *args: Any) -> None:
        """Have the owner do this, from any thread."""
        call_soon(self._loop, work, *args)

    def attend(self, signal: concurrent.futures.Future[Any], seconds: float) -> bool:
        """As `Conversation.attend`."""
        return bool(seconds and concurrent.futures.wait([signal], seconds).done)

    def look(self) -> None:  # noqa: B027
        """On the loop, at each tick: find an end that went unreported."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Write what the connection has, now or as soon as can be."""

    @abc.abstractmethod
    def pause_reading(self) -> None: ...

    @abc.abstractmethod
    def resume_reading(self) -> None: ...

    @abc.abstractmethod
    def close(self, is_orderly: bool) -> None:
        """If orderly, all has been written, and the link may wait for the client to close first."""
