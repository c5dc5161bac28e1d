"""The gRPC ports: every service on the main one, and health alone on the other."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from packcall._io.grpc_link import SHARED_OPTIONS
from packcall._protocol import names
from packcall._protocol.framing import MAX_FRAME_BYTES
from packcall_server._access.tls import Certificates
from packcall_server._access.tokens import Access
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._hosting import descriptors
from packcall_server._inference import messages as inference
from packcall_server._transports.grpc import ports
from packcall_server._transports.grpc.anonymous_health import HEALTH_MESSAGE_BYTES
from packcall_server._transports.grpc.auth import TokenCheck
from packcall_server._transports.grpc.exchange import OfferLane, serve_exchange
from packcall_server._transports.grpc.health_port import HealthPort
from packcall_server._transports.grpc.inference import InferenceService
from packcall_server._transports.grpc.reads import window_options
from packcall_server._transports.grpc.status import rpc_handler
from packcall_server._transports.grpc.unary import call_handler, query_handler
from packcall_server._transports.streams import Streams
from packcall_server._transports.unary import prepare_call

_OPTIONS = (
    *SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),
    # Past these, gRPC would cancel RPCs that we have yet to take up, which does not tell that they never ran.
    ("grpc.server.max_pending_requests", 2**31 - 1),
    ("grpc.server.max_pending_requests_hard_limit", 2**31 - 1),
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # Never answer a client's keepalive with too_many_pings.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
)
_HEALTH_OPTIONS = (*_OPTIONS, ("grpc.max_receive_message_length", HEALTH_MESSAGE_BYTES))
_LAST_WORDS_SECONDS = 0.5


class GrpcListener:
    def __init__(
        self,
        dispatcher: Dispatcher,
        streams: Streams,
        access: Access,
        certificates: Certificates | None,
        offer_lane: OfferLane,
    ) -> None:
        self.address = ""
        self.health_address: str | None = None
        self._dispatcher = dispatcher
        self._streams = streams
        self._access = access
        self._certificates = certificates
        self._renewed: collections.deque[grpc.ServerCertificateConfiguration] = collections.deque(maxlen=1)
        self._offer_lane = offer_lane
        self._health = health.aio.HealthServicer()
        self._health_port: HealthPort | None = None
        self._server: grpc.aio.Server | None = None

    async def start(self) -> None:
        dispatcher, access, settings = self._dispatcher, self._access, self._dispatcher.settings
        await self.show_health()
        checks: list[Any] = [] if access.is_open_to_all else [TokenCheck(access, self._streams.note_refusal)]
        options = (
            *_OPTIONS,
            *window_options(settings.max_inflight_bytes),
            ("grpc.max_receive_message_length", min(max(settings.max_message_bytes, MAX_FRAME_BYTES), 2**31 - 1)),
            ("grpc.max_allowed_incoming_connections", descriptors.make_room(settings.max_streams)),
        )
        server = grpc.aio.server(interceptors=checks, options=options)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        server.add_generic_rpc_handlers([self._handler(), InferenceService(dispatcher, self._streams).handler(access)])
        services = [names.SERVICE, inference.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, server, _BothPools())
        with ports.binding(address := settings.listen):
            secrets = self._credentials()
            port = server.add_secure_port(address, secrets) if secrets else server.add_insecure_port(address)
        self.address = ports.with_port(address, port)
        await server.start()
        self._server = server
        if settings.health_listen:
            with ports.binding(settings.health_listen):
                self._health_port = HealthPort(settings.health_listen, _HEALTH_OPTIONS, self._statuses())
                self.health_address = ports.with_port(settings.health_listen, await self._health_port.port())

    async def show_health(self) -> None:
        statuses = self._statuses()
        if self._health_port is not None:
            self._health_port.show(statuses)
        for service, status in statuses.items():
            await self._health.set(service, status)

    async def use_certificates(self, certificates: Certificates) -> None:
        self._renewed.append(_configuration(certificates))

    async def stop(self) -> None:
        if self._health_port is not None:
            self._health_port.close()
        if self._server is not None:
            await self._server.stop(_LAST_WORDS_SECONDS)

    def _statuses(self) -> dict[str, int]:
        yes, no = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
        readiness = dict.fromkeys(("", names.SERVICE, inference.SERVICE), yes if self._dispatcher.is_ready else no)
        return {"liveness": no if self._dispatcher.is_stuck else yes, **readiness}

    def _handler(self) -> grpc.GenericRpcHandler:
        dispatcher, streams, access = self._dispatcher, self._streams, self._access
        prepare = functools.partial(prepare_call, dispatcher.settings.lease_seconds)
        return grpc.method_handlers_generic_handler(
            names.SERVICE,
            {
                "Call": call_handler(prepare, MAX_FRAME_BYTES, dispatcher, streams, access),
                "Exchange": rpc_handler(functools.partial(serve_exchange, streams, access, self._offer_lane)),
                **{name: query_handler(*query, dispatcher, access) for name, query in streams.queries.methods.items()},
            },
        )

    def _credentials(self) -> grpc.ServerCredentials | None:
        if (certificates := self._certificates) is None:
            return None
        renewed = self._renewed
        # gRPC asks before each handshake, on a thread of its own, and takes None for no change.
        return grpc.dynamic_ssl_server_credentials(
            _configuration(certificates),
            lambda: renewed.pop() if renewed else None,  # type: ignore[arg-type,return-value]
            certificates.client_authority is not None,
        )


def _configuration(certificates: Certificates) -> grpc.ServerCertificateConfiguration:
    pairs = [(certificates.pair.key, certificates.pair.chain)]
    return grpc.ssl_server_certificate_configuration(pairs, certificates.client_authority)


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
