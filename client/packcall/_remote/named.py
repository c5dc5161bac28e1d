"""Named values: versions that a server keeps under a name, for every client."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from packcall._calls.handles import ByName
from packcall._calls.options import Progress
from packcall._errors import BadArgument
from packcall._named.fetch import Fetch, FetchRequest
from packcall._named.operations import Operation
from packcall._named.publish import Publish
from packcall._named.servers import Servers
from packcall._values.manifest import HIGHEST_NUMBER, Version, check_name, check_tag
from packcall.v1.value_pb2 import NamedVersion


class NamedAt(ByName):
    """A version of a named value. It passes wherever the value would. With asyncio, await its methods."""

    def __init__(self, servers: Servers, name: str, version: int | str = 0, digest: str = "") -> None:
        self.name = check_name(name)
        self._servers = servers
        self._version = version
        self._digest = digest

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
        request = FetchRequest(self._version, self._digest, None if keys is None else list(keys), out, delta)
        return Fetch(self._servers, self.name, timeout, progress).run(Fetch.fetch, request)

    def _as_argument(self) -> NamedVersion:
        number, tag = (0, self._version) if isinstance(self._version, str) else (self._version, "")
        floor = self._servers.seen.floor(self.name)
        return NamedVersion(name=self.name, number=number, tag=tag, digest=self._digest, floor=floor)

    def __repr__(self) -> str:
        return f"<packcall.Named {self.name!r}{f' at {self._version!r}' if self._version else ''}>"


class Named(NamedAt):
    """A value in numbered, immutable versions. As an argument, and to `fetch`, it is the newest."""

    def publish(
        self, value: Any, *, delta: bool = False, timeout: float | None = None, progress: Progress = None
    ) -> Any:
        """Make `value` the next version on every replica, and return its Version.

        delta: keep a copy, and send only the elements that differ from the last one.
        """
        return Publish(self._servers, self.name, timeout, progress).run(Publish.publish, value, delta)

    def rollback(self, number: int | str | Version | None = None, *, timeout: float | None = None) -> Any:
        """Publish a kept version again, by default the one before the newest, and return its new Version."""
        which = (None, "") if number is None else self._read(number)
        return Publish(self._servers, self.name, timeout).run(Publish.rollback, *which)

    def at(self, number: int | str | Version) -> NamedAt:
        """Return one version, by its number, its tag or its Version, to fetch or to pass as an argument."""
        return NamedAt(self._servers, self.name, *self._read(number))

    def tag(self, tag: str, version: int | Version, *, timeout: float | None = None) -> Any:
        """Give a version a tag, which leaves any other version, and return it. A tagged version is kept."""
        number, digest = self._read(version if isinstance(version, Version | dict) else operator.index(version))
        return Operation(self._servers, self.name, timeout).run(Operation.tag, check_tag(tag), number, digest)

    def untag(self, tag: str, *, timeout: float | None = None) -> Any:
        """Remove a tag. Its version is dropped if it is not among the newest."""
        return Operation(self._servers, self.name, timeout).run(Operation.untag, check_tag(tag))

    def versions(self, *, timeout: float | None = None) -> Any:
        """Return the Versions that are kept, oldest first."""
        return Operation(self._servers, self.name, timeout).run(Operation.versions)

    def watch(self, *, timeout: float | None = None) -> Any:
        """Yield the newest Version, then each newer one. `timeout` is how long to wait for each."""
        return self._servers.watch(self.name, timeout)

    def delete(self, *, timeout: float | None = None) -> Any:
        """Delete every version, on every replica. Their numbers are not used again."""
        return Operation(self._servers, self.name, timeout).run(Operation.delete)

    def _read(self, number: int | str | Version) -> tuple[int | str, str]:
        """Return a number or a tag, and the digest that goes with it, if any."""
        if isinstance(number, str):
            return check_tag(number), ""
        # A Version that a function returns arrives as a dict, as any dataclass does.
        fields = vars(number) if isinstance(number, Version) else number
        if not isinstance(fields, dict):
            fields = {"name": self.name, "number": number, "digest": ""}
        if not fields.keys() >= {"name", "number", "digest"}:
            raise BadArgument("this dict is no Version: it needs a name, a number and a digest")
        if fields["name"] != self.name:
            raise BadArgument(f"this version is of {fields['name']!r}, not {self.name!r}")
        if not 0 < (whole := operator.index(fields["number"])) <= HIGHEST_NUMBER:
            raise BadArgument(f"versions are numbered from 1, so there is no {whole}")
        return whole, fields["digest"]
