"""Named values: versions that a server keeps under a name, for every client."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from packcall._calls.core import ClientCore
from packcall._calls.handles import ByName
from packcall._calls.options import Progress
from packcall._errors import BadArgument
from packcall._named.operations import Operation
from packcall._named.watch import WatchFeed
from packcall._values.manifest import HIGHEST_NUMBER, Version, check_name


class NamedAt(ByName):
    """A version of a named value. It passes wherever the value would. With asyncio, await its methods."""

    def __init__(self, core: ClientCore, name: str, number: int = 0) -> None:
        self._core = core
        self.name = check_name(name)
        self._number = number

    def fetch(
        self,
        *,
        keys: Iterable[Any] | None = None,
        out: Any = None,
        delta: bool = False,
        timeout: float | None = None,
        progress: Progress = None,
    ) -> Any:
        """Return a copy of the value.

        keys: only these keys of a dict.
        out: tensors to receive into, laid out as the value is.
        delta: keep a copy, and get only what differs from the last one.
        """
        if isinstance(keys, str | bytes):
            raise TypeError(f"keys= takes a list; write keys=[{keys!r}]")
        wanted = None if keys is None else list(keys)
        return self._operation(timeout, progress).run(Operation.fetch, self._number, wanted, out, delta)

    def _operation(self, timeout: float | None, progress: Progress = None) -> Operation:
        return Operation(self._core, self.name, timeout, progress)

    def __repr__(self) -> str:
        return f"<packcall.Named {self.name!r}{f' at {self._number}' if self._number else ''}>"


class Named(NamedAt):
    """A value in numbered, immutable versions. As an argument, and to `fetch`, it is the newest."""

    def publish(
        self, value: Any, *, delta: bool = False, timeout: float | None = None, progress: Progress = None
    ) -> Any:
        """Make `value` the next version on every replica, and return its Version.

        delta: keep a copy, and send only the elements that differ from the last one.
        """
        return self._operation(timeout, progress).run(Operation.publish, value, delta)

    def rollback(self, number: int | Version | None = None, *, timeout: float | None = None) -> Any:
        """Publish a kept version again, by default the one before the newest, and return its new Version."""
        return self._operation(timeout).run(Operation.rollback, None if number is None else self._checked(number))

    def at(self, number: int | Version) -> NamedAt:
        """Return one version, to fetch or to pass as an argument."""
        return NamedAt(self._core, self.name, self._checked(number))

    def versions(self, *, timeout: float | None = None) -> Any:
        """Return the Versions that are kept, oldest first."""
        return self._operation(timeout).run(Operation.versions)

    def watch(self, *, timeout: float | None = None) -> Any:
        """Yield the newest Version, then each newer one. `timeout` is how long to wait for each."""
        return self._core.driver.iterate(WatchFeed(self._core, self.name, timeout))

    def delete(self, *, timeout: float | None = None) -> Any:
        """Delete every version, on every replica. Their numbers are not used again."""
        return self._operation(timeout).run(Operation.delete)

    def _checked(self, number: int | Version) -> int:
        if isinstance(number, Version):
            if number.name != self.name:
                raise BadArgument(f"this version is of {number.name!r}, not {self.name!r}")
            return number.number
        if not 0 < (whole := operator.index(number)) <= HIGHEST_NUMBER:
            raise BadArgument(f"versions are numbered from 1, so there is no {whole}")
        return whole
