"""The blocking client, and what it shares with the asyncio one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from typing_extensions import Self

from packcall._calls import queries
from packcall._calls.call import Target
from packcall._calls.core import ClientCore
from packcall._calls.options import Options, Progress
from packcall._cluster.config import Config
from packcall._errors import BadArgument
from packcall._io.blocking import BlockingDriver, run_now
from packcall._io.credentials import TLS
from packcall._io.waiter import Driver
from packcall._jobs import finding
from packcall._named.operations import Operation
from packcall._named.replicas import Replicas
from packcall._protocol import names
from packcall._remote.function import Function, builtin
from packcall._remote.job import Job
from packcall._remote.named import Named
from packcall._remote.ref import Ref
from packcall._remote.wrapping import wrap_ref
from packcall._values.engine import Engine
from packcall.v1 import service_pb2 as pb


class BaseClient:
    _new_driver: Callable[[], Driver]

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool | TLS | None = None,
        insecure: bool = False,
        shared_memory: bool = True,
        tensors: Literal["numpy", "torch"] = "numpy",
        timeout: float | None = None,
        direct: bool = True,
        wait: float | None = None,
    ) -> None:
        given = [address] if isinstance(address, str) else list(address)
        if not all(isinstance(each, str) for each in given):
            raise TypeError(f'an address is a text, such as "host:50051", and several are a list, not {address!r}')
        addresses = tuple(each.strip() for each in given)
        config = Config(addresses, token, tls, insecure, shared_memory, tensors, timeout, direct, wait)
        if config.tensors == "torch":
            import torch  # noqa: F401  (Fail here, not after a call has run.)
        self._options = Options(config.timeout)
        self._core = ClientCore(config, type(self)._new_driver, wrap_ref)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function by its name. Every keyword belongs to that function."""
        return Function(self._core, Target(name), self._options)(*args, **kwargs)

    def function(self, name: str) -> Function:
        """Return a function by its name. Nothing is sent until it is called or inspected."""
        return Function(self._core, Target(name), self._options)

    def named(self, name: str) -> Named:
        """Return a named value, whether or not it has been published. Nothing is sent yet."""
        return Named(Replicas(self._core), name)

    def names(self, prefix: str = "", *, timeout: float | None = None) -> Any:
        """Return the names that have a version and begin with `prefix`."""
        return Operation(Replicas(self._core), prefix, timeout).run(Operation.names)

    def job(self, job_id: str) -> Job:
        """Return one of this caller's jobs by its id. Nothing is sent until it is asked something."""
        return Job(self._core, job_id)

    def _put(self, value: Any, engine: Engine | str | None, timeout: float | None, progress: Progress) -> Any:
        try:
            place = Engine(engine) if isinstance(engine, str) else engine
        except ValueError as error:
            raise BadArgument(str(error)) from None
        return builtin(self._core, names.PUT, timeout, progress)(value, place)

    def _load_library(self, path: str | PathLike[str], timeout: float | None, progress: Progress) -> Any:
        return builtin(self._core, names.LOAD_LIBRARY, timeout, progress)(Path(path).name, Path(path).read_bytes())

    def __repr__(self) -> str:
        return f"<packcall client of {self._core.session.cluster.directory.description}>"


class Client(BaseClient):
    """A lazy connection to one server or to several replicas. It is safe to use from many threads.

    `address` is HOST:PORT, unix:PATH, dns:///NAME:PORT, or a list of those. `timeout` is each call's default.
    `direct=False` keeps calls on gRPC. With `wait`, a call waits that many seconds for a server that is not ready.
    It works in a forked child, and pickles as its settings; with a token, only through multiprocessing.
    """

    _new_driver = BlockingDriver

    def put(
        self, value: Any, *, engine: Engine | str | None = None, timeout: float | None = None, progress: Progress = None
    ) -> Ref:
        """Store a value on the server, and return a ref that passes wherever the value would."""
        ref: Ref = self._put(value, engine, timeout, progress)
        return ref

    def load_library(
        self, path: str | PathLike[str], *, timeout: float | None = None, progress: Progress = None
    ) -> dict[str, Function]:
        """Upload a tvm-ffi library to a server that allows it, and return its functions by name."""
        functions: dict[str, Function] = self._load_library(path, timeout, progress)
        return functions

    def functions(self) -> list[queries.FunctionInfo]:
        """List the functions that this caller may call, with their signatures and docstrings."""
        return run_now(queries.functions(self._core, self._core.driver))

    def info(self) -> queries.ServerInfo:
        """Return the server's version, limits and devices."""
        return run_now(queries.info(self._core, self._core.driver))

    def engines(self) -> list[queries.EngineInfo]:
        return self.info().engines

    def status(self) -> queries.ServerStatus:
        """Return how busy the server is, and how much it holds."""
        return run_now(queries.status(self._core, self._core.driver))

    def jobs(self) -> list[finding.JobStatus]:
        """List this caller's jobs and keyed calls, newest first."""
        return run_now(finding.jobs(self._core, self._core.driver))

    def close(self) -> None:
        """Cancel what is running, and release every ref."""
        run_now(self._core.session.close(self._core.driver))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


connect = Client


# These are for the command line and the server, and are no part of a client's interface.


def listing(client: Client, name: str) -> list[pb.FunctionInfo]:
    """A function as its server lists it, with the types of its parameters."""
    return run_now(queries.listing(client._core, name, client._core.driver))


def health_of(client: Client, service: str = "") -> str:
    return run_now(queries.health(client._core, service, client._core.driver))


def ask_each(client: Client, method: str, request: Any, response: type[Any], timeout: float | None) -> dict[str, Any]:
    return run_now(queries.ask_each(client._core, method, request, response, timeout, client._core.driver))
