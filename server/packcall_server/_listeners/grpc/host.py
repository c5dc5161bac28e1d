"""The listening server, on its loop: its services, its readiness and its drain."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from packcall._errors import Cancelled, Unavailable
from packcall._io.endpoint import SHARED_OPTIONS
from packcall._protocol import names
from packcall._protocol.framing import MAX_FRAME_BYTES
from packcall_server._dispatch.dispatch import Dispatcher, State
from packcall_server._listeners.grpc import auth, ports
from packcall_server._listeners.grpc.anonymous_health import HEALTH_MESSAGE_BYTES
from packcall_server._listeners.grpc.inference import InferenceService
from packcall_server._listeners.grpc.service import PackcallService
from packcall_server._listeners.grpc.streams import Streams
from packcall_server._services.inference import messages as inference

_OPTIONS = (
    *SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),
    # Never answer a client's keepalive with too_many_pings.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
)
_LAST_WORDS_SECONDS = 1.0
_POLL_SECONDS = 0.01


class Host:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._streams = Streams(dispatcher)
        self.service = PackcallService(dispatcher, self._streams)
        self._health = health.aio.HealthServicer()
        self._servers: list[grpc.aio.Server] = []
        self._chores = [asyncio.create_task(work) for work in (dispatcher.expire_leases(), self._streams.keep_time())]
        self.address = ""
        self.health_address: str | None = None

    async def listen(self) -> None:
        settings = self._dispatcher.settings
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_state(State.STARTING)
        credentials = auth.credentials(settings)
        interceptors = auth.interceptors(settings, self._dispatcher.observer.rpc_refused)
        server = self._new_server(max(settings.max_message_bytes, MAX_FRAME_BYTES), interceptors)
        server.add_generic_rpc_handlers(
            [self.service.handler(), InferenceService(self._dispatcher, self._streams).handler()]
        )
        services = [names.SERVICE, inference.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, server, _BothPools())
        self.address = await self._start(server, settings.listen, credentials)
        if settings.health_listen:
            self.health_address = await self._start(
                self._new_server(HEALTH_MESSAGE_BYTES, []), settings.health_listen, None
            )

    async def set_state(self, state: State) -> None:
        if self._dispatcher.state is State.DRAINING:
            return
        self._dispatcher.state = state
        statuses = health_pb2.HealthCheckResponse
        for service in ("", names.SERVICE, inference.SERVICE):
            await self._health.set(service, statuses.SERVING if state is State.SERVING else statuses.NOT_SERVING)

    async def drain(self, grace: float) -> None:
        """The port stays open meanwhile, for health checks and so that new calls are told why."""
        dispatcher, deadline = self._dispatcher, time.monotonic() + grace
        await self.set_state(State.DRAINING)
        self._streams.end_idle()
        await _until(lambda: all(call._error for call in dispatcher.calls) and not self._streams.count, grace)
        for call in list(dispatcher.calls):
            if call.received_at:
                call.abort(Cancelled("the server shut down before the call finished"))
            else:
                call.abort(Unavailable("the server shut down before the arguments arrived"))
        await _until(lambda: not dispatcher.calls and not self._streams.count, _LAST_WORDS_SECONDS)
        await dispatcher.close(deadline - time.monotonic())
        await asyncio.gather(*(server.stop(_LAST_WORDS_SECONDS / 2) for server in self._servers))
        for chore in self._chores:
            chore.cancel()
        await self._streams.shared_memory.close()

    def _new_server(self, message_bytes: int, interceptors: list[grpc.aio.ServerInterceptor]) -> grpc.aio.Server:
        options = (*_OPTIONS, ("grpc.max_receive_message_length", min(message_bytes, 2**31 - 1)))
        server = grpc.aio.server(interceptors=interceptors, options=options)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        return server

    async def _start(self, server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
        bound = ports.bind(server, address, credentials)
        await server.start()
        self._servers.append(server)
        return bound


class _BothPools:
    """Reflection takes one descriptor pool, and the inference protocol has its own."""

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def find(*args: Any) -> Any:
            try:
                return getattr(inference.POOL, method)(*args)
            except KeyError:
                return getattr(descriptor_pool.Default(), method)(*args)

        return find

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return self.__getattr__("FindFileContainingSymbol")(symbol)
        except KeyError:  # A pool does not know a method as a symbol, but grpcurl asks for one.
            service, _, method = symbol.rpartition(".")
            return self.FindServiceByName(service).methods_by_name[method].containing_service.file


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
