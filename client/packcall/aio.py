"""The asyncio client: the same names as the blocking one, awaited."""

from __future__ import annotations

from collections.abc import Generator
from os import PathLike
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from packcall._calls import queries
from packcall._calls.options import Progress
from packcall._client import BaseClient
from packcall._io.loop import LoopDriver, PendingCall
from packcall._jobs import finding
from packcall._remote.ref import Ref, release
from packcall._values.engine import Engine

if TYPE_CHECKING:
    import asyncio

    from typing_extensions import Unpack

    from packcall._calls.live_mapping import AnyIterable
    from packcall._io.loop import AsyncItems
    from packcall._remote import function as blocking
    from packcall._remote.job import Job

    class Function(blocking.Function):
        """For annotations: a `packcall.Function` of the asyncio client. At run time the two are one class."""

        def __call__(self, /, *args: Any, **kwargs: Any) -> PendingCall[Any]: ...
        def submit(self, /, *args: Any, **kwargs: Any) -> asyncio.Task[Any]: ...  # type: ignore[override]
        def spawn(self, /, *args: Any, **kwargs: Any) -> PendingCall[Job]: ...  # type: ignore[override]
        def map(self, first: AnyIterable, /, *others: AnyIterable) -> AsyncItems: ...  # type: ignore[override]
        def options(self, **options: Unpack[blocking.CallOptions]) -> Function: ...
else:
    from packcall._remote.function import Function

__all__ = ["Client", "Function", "connect", "release"]


class Client(BaseClient):
    """Takes the arguments of `packcall.connect`. Generators and `map` are read with `async for`."""

    _new_driver = LoopDriver

    if TYPE_CHECKING:

        def function(self, name: str) -> Function: ...

    def put(
        self, value: Any, *, engine: Engine | str | None = None, timeout: float | None = None, progress: Progress = None
    ) -> PendingCall[Ref]:
        pending: PendingCall[Ref] = self._put(value, engine, timeout, progress)
        return pending

    async def load_library(
        self, path: str | PathLike[str], *, timeout: float | None = None, progress: Progress = None
    ) -> dict[str, Function]:
        functions: dict[str, Function] = await self._load_library(path, timeout, progress)
        return functions

    async def functions(self) -> list[queries.FunctionInfo]:
        return await queries.functions(self._core, self._core.driver)

    async def info(self) -> queries.ServerInfo:
        return await queries.info(self._core, self._core.driver)

    async def engines(self) -> list[queries.EngineInfo]:
        return (await self.info()).engines

    async def status(self) -> queries.ServerStatus:
        return await queries.status(self._core, self._core.driver)

    async def jobs(self) -> list[finding.JobStatus]:
        return await finding.jobs(self._core, self._core.driver)

    async def close(self) -> None:
        await self._core.session.close(self._core.driver)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


connect = Client
