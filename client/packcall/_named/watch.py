"""`watch`: a name's versions as they come. Each call waits a few seconds, and any replica may answer the next."""

from __future__ import annotations

import functools
from typing import Any

from packcall._calls.call import Call, Target
from packcall._calls.core import ClientCore
from packcall._calls.invoke import conduct, iterator_closed
from packcall._calls.options import Options, check_timeout
from packcall._errors import DeadlineExceeded
from packcall._io.waiter import deadline_after, pause
from packcall._named.retries import Retries
from packcall._named.servers import version_in
from packcall._protocol import names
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
        waiter, deadline = self._core.driver, deadline_after(self._timeout)
        ask = functools.partial(self._ask, deadline)
        while not (versions := await Retries(waiter, deadline, has_begun=self._has_begun).run(ask)):
            await pause(waiter, _PAUSE_SECONDS)
        return versions

    def interrupt(self) -> None:
        self._is_closed = True
        if (call := self._call) is not None:
            call.stop(iterator_closed())

    close = interrupt

    async def _ask(self, deadline: float | None) -> list[Any]:
        core, name = self._core, self._name
        after = self._after or max(0, core.named.floor(name) - 1)
        self._call = call = Call(core, core.driver, Target(names.NAMED_PREFIX + "watch"), Options(), deadline)
        if self._is_closed:
            raise iterator_closed()
        try:
            call.add_arguments((name, after, _POLL_SECONDS * self._has_begun), {})
            answer = await conduct(call, core)
        except BaseException as error:
            call.close(error)
            if isinstance(error, DeadlineExceeded):
                raise DeadlineExceeded(f"no new version of {quoted(name)} came within the timeout") from None
            raise
        finally:
            self._call = None
        versions = [version_in(name, fields) for fields in answer["versions"]]
        if not (self._after or self._has_begun):
            del versions[:-1]
        self._has_begun = True
        if versions:
            self._after = versions[-1].number
            core.named.saw(name, self._after, answer["hooked"])
        return versions
