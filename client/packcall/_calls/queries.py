"""What a client can ask a server about itself."""

from __future__ import annotations

import inspect
import math
import time
from dataclasses import dataclass, fields
from typing import Any

from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from packcall._calls.call import Target
from packcall._calls.core import ClientCore, Waiter
from packcall._cluster.replica import new_route
from packcall._errors import DeadlineExceeded, PackcallError, ProtocolError, Unavailable, fresh
from packcall._io.waiter import Mailbox, deadline_after, seconds_until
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


async def functions(core: ClientCore, waiter: Waiter) -> list[FunctionInfo]:
    response = await _ask(core, waiter, "ListFunctions", pb.ListFunctionsRequest(), pb.ListFunctionsResponse)
    return [_function_info(function) for function in response.functions]


async def describe(core: ClientCore, target: Target, waiter: Waiter) -> FunctionInfo:
    request = pb.ListFunctionsRequest(function=target.name)
    if target.handle is None:
        response = await _ask(core, waiter, "ListFunctions", request, pb.ListFunctionsResponse)
    else:
        core.session.check_usable()
        replica, deadline = target.handle.replica, deadline_after(core.session.timeout)
        request.ref, request.lease = target.handle.id, replica.lease.id
        response = await replica.endpoint.unary(
            "ListFunctions", request, pb.ListFunctionsResponse, replica.route, waiter.next_event, deadline
        )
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
    request = health_pb2.HealthCheckRequest(service=service)
    response = await _ask(core, waiter, "/grpc.health.v1.Health/Check", request, health_pb2.HealthCheckResponse)
    return "SERVING" if response.status == response.SERVING else "NOT_SERVING"


async def _ask(core: ClientCore, waiter: Waiter, method: str, request: Message, response_class: type[M]) -> M:
    """Ask the first server that answers, beginning with the one that holds this client's stored values."""
    session = core.session
    session.check_usable()
    deadline = deadline_after(session.timeout)
    routes = [(replica.endpoint, replica.route) for replica in session.cluster.up()[:1]]
    endpoints = await session.cluster.directory.refreshed(waiter.next_event, deadline)
    routes += [(endpoint, new_route()) for endpoint in endpoints if not routes or endpoint is not routes[0][0]]
    answers, unanswered = Mailbox(), 0
    while True:
        if routes:
            endpoint, route = routes.pop(0)
            endpoint.start_unary(method, request, response_class, route, seconds_until(deadline), answers.put)
            unanswered += 1
        next_turn = min(time.monotonic() + _HEAD_START_SECONDS, deadline or math.inf) if routes else deadline
        try:
            outcome: M | PackcallError = await waiter.next_event(answers, next_turn)
        except DeadlineExceeded:
            if next_turn == deadline:
                raise
            continue
        unanswered -= 1
        if not isinstance(outcome, PackcallError):
            return outcome
        if not (isinstance(outcome, Unavailable) and (routes or unanswered)):
            raise fresh(outcome)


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
