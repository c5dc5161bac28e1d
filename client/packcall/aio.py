"""The asyncio client: the same names as the blocking one, awaited."""

from __future__ import annotations

from collections.abc import Generator
from os import PathLike
from typing import Any

from typing_extensions import Self

from packcall._calls import queries
from packcall._calls.jobs import finding
from packcall._calls.options import Progress
from packcall._client import BaseClient
from packcall._io.loop import LoopDriver, PendingCall
from packcall._remote.function import Function
from packcall._remote.ref import Ref, release
from packcall._values.engine import Engine

__all__ = ["Client", "connect", "release"]


class Client(BaseClient):
    """Takes the arguments of `packcall.connect`. Generators and `map` are read with `async for`."""

    _new_driver = LoopDriver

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
