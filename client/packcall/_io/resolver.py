"""Names to addresses, for the keeper. getaddrinfo has no timeout, so it runs where it can delay nothing."""

from __future__ import annotations

import socket
from typing import Any

from packcall._io.keeper import KEEPER
from packcall._io.loop import next_event
from packcall._io.waiter import Mailbox


async def resolve(host: str, port: int) -> list[tuple[int, Any]]:
    """Return each address with its family, or raise OSError."""
    answer = Mailbox()

    def look_up() -> None:
        try:
            answer.put([(found[0], found[4]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)])
        except (OSError, UnicodeError) as error:
            answer.put(str(error))

    KEEPER.aside(look_up)
    outcome: list[tuple[int, Any]] | str = await next_event(answer, None)
    if isinstance(outcome, str):
        raise OSError(outcome)
    return outcome
