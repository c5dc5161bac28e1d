"""What a client can ask a server about itself."""

from __future__ import annotations

import asyncio
import functools
import inspect
import operator
from dataclasses import dataclass, fields
from typing import Any

from google.protobuf.message import Message

from packcall._calls.call import Target
from packcall._calls.core import ClientCore
from packcall._calls.readiness import on_keeper_when_ready
from packcall._cluster.cluster import Cluster
from packcall._cluster.endpoint import Endpoint
from packcall._cluster.replica import new_route
from packcall._errors import PackcallError, ProtocolError, Unavailable, copy_error
from packcall._io.keeper import KEEPER
from packcall._io.keeper_work import on_keeper
from packcall._io.waiter import Waiter, deadline_after, seconds_until
from packcall._protocol.framing import M
from packcall._values.decode import Decoder
from packcall._values.engine import Engine
from packcall.v1 import service_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

# After this long, a server that may be frozen is not the only one that is asked.
_HEAD_START_SECONDS = 1.0


@dataclass(frozen=True)
class FunctionInfo:
    name: str
    signature: inspect.Signature
    doc: str


@dataclass(frozen=True)
class EngineInfo:
    engine: Engine
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class HookInfo:
    name: str
    description: str
    early: bool
    state: str


@dataclass(frozen=True)
class ArtifactInfo:
    name: str
    kind: str
    sha256: str


@dataclass(frozen=True)
class ServerInfo:
    runtime: str
    version: str
    protocol_version: int
    limits: dict[str, int]
    engines: list[EngineInfo]
    hooks: list[HookInfo]
    artifacts: list[ArtifactInfo]


@dataclass(frozen=True)
class ServerStatus:
    state: str
    leases: int
    refs: int
    stored_bytes: int
    running_calls: int
    queued_calls: int
    streams: int
    inflight_bytes: int
    direct_streams: int = 0


async def functions(core: ClientCore, waiter: Waiter) -> list[FunctionInfo]:
    found: list[FunctionInfo] = []
    while True:
        request = pb.ListFunctionsRequest(after=found[-1].name if found else "")
        page = await _ask(core, waiter, "ListFunctions", request, pb.ListFunctionsResponse)
        found += map(_function_info, page.functions)
        if not (page.more and page.functions and found[-1].name > request.after):
            return found


async def listing(core: ClientCore, name: str, waiter: Waiter) -> list[pb.FunctionInfo]:
    request = pb.ListFunctionsRequest(function=name)
    return list((await _ask(core, waiter, "ListFunctions", request, pb.ListFunctionsResponse)).functions)


async def describe(core: ClientCore, target: Target, waiter: Waiter) -> FunctionInfo:
    request = pb.ListFunctionsRequest(function=target.name)
    if target.handle is None:
        response = await _ask(core, waiter, "ListFunctions", request, pb.ListFunctionsResponse)
    else:
        core.session.check_usable()
        replica, request.ref = target.handle.locate(core)
        request.lease, timeout = replica.lease.id, core.session.timeout
        ask = functools.partial(replica.ask, "ListFunctions", request, pb.ListFunctionsResponse, timeout)
        response = await on_keeper(ask, waiter, deadline_after(timeout))
    if not response.functions:
        raise ProtocolError(f"the server did not describe {target.name!r}")
    return _function_info(response.functions[0])


async def info(core: ClientCore, waiter: Waiter) -> ServerInfo:
    response = await _ask(core, waiter, "GetInfo", pb.GetInfoRequest(), pb.GetInfoResponse)
    return ServerInfo(
        response.runtime,
        response.version,
        response.protocol_version,
        dict(sorted(response.limits.items())),
        [EngineInfo(Engine(e.engine.kind, e.engine.index), e.name, e.memory_bytes) for e in response.engines],
        [_copy_fields(hook, HookInfo) for hook in response.hooks],
        [_copy_fields(artifact, ArtifactInfo) for artifact in response.artifacts],
    )


async def status(core: ClientCore, waiter: Waiter) -> ServerStatus:
    response = await _ask(core, waiter, "GetStatus", pb.GetStatusRequest(), pb.GetStatusResponse)
    server_status: ServerStatus = _copy_fields(response, ServerStatus)
    return server_status


async def health(core: ClientCore, service: str, waiter: Waiter) -> str:
    from grpc_health.v1 import health_pb2

    request = health_pb2.HealthCheckRequest(service=service)
    response = await _ask(core, waiter, "/grpc.health.v1.Health/Check", request, health_pb2.HealthCheckResponse)
    return "SERVING" if response.status == response.SERVING else "NOT_SERVING"


async def ask_each(
    core: ClientCore, method: str, request: Message, response_class: type[M], timeout: float | None, waiter: Waiter
) -> dict[str, M | PackcallError]:
    """The answer or the error of every address, also of one that is starting or draining."""
    session = core.session

    async def ask(endpoint: Endpoint) -> tuple[str, M | PackcallError]:
        try:
            return endpoint.address, await endpoint.ask(method, request, response_class, new_route(), timeout)
        except PackcallError as error:
            return endpoint.address, copy_error(error)

    async def ask_all() -> dict[str, M | PackcallError]:
        return dict(await asyncio.gather(*map(ask, await session.cluster.directory.refreshed())))

    session.check_usable()
    return await on_keeper(ask_all, waiter, None)


async def _ask(core: ClientCore, waiter: Waiter, method: str, request: Message, response_class: type[M]) -> M:
    deadline = deadline_after(core.session.timeout)
    ask = functools.partial(_ask_any, core.session.cluster, (method, request, response_class), deadline)
    response: M = await on_keeper_when_ready(core.session, ask, waiter, deadline)
    return response


async def _ask_any(cluster: Cluster, rpc: tuple[str, Message, Any], deadline: float | None) -> Any:
    """Ask the first server that answers, beginning with the one that holds this client's stored values."""
    is_away = functools.partial(operator.is_not, cluster.home)
    routes = [(replica.endpoint, replica.route) for replica in sorted(cluster.up, key=is_away)[:1]]
    endpoints = await cluster.directory.refreshed()
    routes += [(endpoint, new_route()) for endpoint in endpoints if not routes or endpoint is not routes[0][0]]

    async def ask(endpoint: Endpoint, route: str) -> Any:
        try:
            return await endpoint.ask(*rpc, route, seconds_until(deadline))
        except PackcallError as error:
            return copy_error(error)

    unanswered: set[asyncio.Task[Any]] = set()
    while True:
        if routes:
            unanswered.add(KEEPER.spawn(ask(*routes.pop(0))))
        patience = _HEAD_START_SECONDS if routes else None
        done, unanswered = await asyncio.wait(unanswered, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        for outcome in sorted((task.result() for task in done), key=lambda outcome: isinstance(outcome, Unavailable)):
            if not isinstance(outcome, PackcallError):
                return outcome
            if not (isinstance(outcome, Unavailable) and (routes or unanswered)):
                raise copy_error(outcome)


def _copy_fields(message: Message, cls: Any) -> Any:
    return cls(*(getattr(message, field.name) for field in fields(cls)))


class _Text(str):
    """Stands for an annotation or default that stayed on the server, and prints as it does there."""

    def __repr__(self) -> str:
        return str(self)


_PLAIN_TYPES = {cls.__name__: cls for cls in (bool, int, float, complex, str, bytes, list, tuple, dict)}

_KINDS = {
    pb.PARAMETER_KIND_POSITIONAL_ONLY: inspect.Parameter.POSITIONAL_ONLY,
    pb.PARAMETER_KIND_KEYWORD_ONLY: inspect.Parameter.KEYWORD_ONLY,
    pb.PARAMETER_KIND_VAR_POSITIONAL: inspect.Parameter.VAR_POSITIONAL,
    pb.PARAMETER_KIND_VAR_KEYWORD: inspect.Parameter.VAR_KEYWORD,
}


def _function_info(message: pb.FunctionInfo) -> FunctionInfo:
    try:
        parameters = [_parameter(parameter) for parameter in message.parameters]
        signature = inspect.Signature(parameters, return_annotation=_annotation(message.returns))
    except ValueError as error:
        raise ProtocolError(f"the signature of {message.name!r} is malformed: {error}") from None
    return FunctionInfo(message.name, signature, message.doc)


def _parameter(message: pb.Parameter) -> inspect.Parameter:
    default: Any = _Text(message.default_text) if message.default_text else inspect.Parameter.empty
    if message.HasField("default_value"):
        default = Decoder(Payload(), {}).value(message.default_value, "default")
    kind = _KINDS.get(message.kind, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameter = inspect.Parameter("_", kind, default=default, annotation=_annotation(message.annotation))
    # A model's inputs may have names such as "input.1", which the constructor would refuse.
    parameter._name = message.name  # type: ignore[attr-defined]
    return parameter


def _annotation(text: str) -> Any:
    return _PLAIN_TYPES.get(text) or (_Text(text) if text else inspect.Parameter.empty)
