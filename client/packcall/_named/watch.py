"""`watch`: a name's versions as they come. Each call waits a few seconds, and any replica may answer the next."""

from __future__ import annotations

from typing import Any

from packcall._calls.call import Call
from packcall._calls.core import ClientCore
from packcall._calls.invoke import iterator_closed
from packcall._calls.options import check_timeout
from packcall._errors import DeadlineExceeded, copy_error
from packcall._io.waiter import deadline_after, pause
from packcall._named.calls import answer_to, new_call
from packcall._named.retries import PASSING, Retries
from packcall._named.servers import version_in
from packcall._values.problems import quoted

_POLL_SECONDS = 5.0
# A server that is stopping answers at once.
_PAUSE_SECONDS = 0.02


class WatchFeed:
    def __init__(self, core: ClientCore, name: str, timeout: float | None) -> None:
        check_timeout(timeout)
        self._core = core
        self._name = name
        self._timeout = timeout
        self._after = 0
        self._has_begun = False
        self._is_closed = False
        self._call: Call | None = None

    async def more(self) -> list[Any]:
        deadline = deadline_after(self._timeout)
        retries = Retries(self._core.driver, deadline)
        while True:
            try:
                if versions := await self._ask(deadline):
                    return versions
            except PASSING as error:
                failure = copy_error(error)
            except DeadlineExceeded:
                raise DeadlineExceeded(f"no new version of {quoted(self._name)} came within the timeout") from None
            else:
                retries.progressed()
                await pause(self._core.driver, _PAUSE_SECONDS)
                continue
            retries.has_begun = self._has_begun
            await retries.pause(failure)

    def interrupt(self) -> None:
        self._is_closed = True
        if (call := self._call) is not None:
            call.stop(iterator_closed())

    close = interrupt

    async def _ask(self, deadline: float | None) -> list[Any]:
        seen, name = self._core.named, self._name
        after = self._after or max(0, seen.floor(name) - 1)
        self._call = call = new_call(self._core, self._core.driver, "watch", deadline)
        if self._is_closed:
            raise iterator_closed()
        try:
            answer = await answer_to(call, name, after, _POLL_SECONDS * self._has_begun)
        finally:
            self._call = None
        versions = [version_in(name, fields) for fields in answer["versions"]]
        if not (self._after or self._has_begun):
            del versions[:-1]
        self._has_begun = True
        if versions:
            self._after = versions[-1].number
            seen.saw(name, self._after, answer["hooked"])
        return versions
