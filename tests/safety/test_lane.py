"""Who is offered the direct lane, who gets in, and what happens where it cannot be reached."""

import asyncio
import contextlib
import hmac
import socket
import ssl
import struct
import threading
import time

import numpy as np
import pytest
import trustme

import packcall
from packcall._io import handshake
from packcall._protocol import names
from packcall.v1 import exchange_pb2 as pb
from packcall.v1 import service_pb2
from packcall.v1 import value_pb2 as values
from tests.calls.either import on_link as on_link_awaited
from tests.safety.peers import RawStream, call, exchange_server, linux_only, payload, port_of, result
from tests.support import MIB, on_link, wait_until
from tests.support.relay import Relay

pytestmark = [linux_only, pytest.mark.one_link]


def offer_of(server, dialled=None, token=None):
    metadata = [("packcall-dialled", dialled or server.address), ("authorization", f"Bearer {token}")]
    with RawStream(server.address, metadata=metadata) as stream:
        return stream.hello.lane


def transports(client, count=5):
    stats = []
    for _ in range(count):
        client.function("echo").options(on_stats=stats.append)()
        time.sleep(0.02)
    return {each.transport for each in stats}


class RawLane:
    """A client written from the protos' comments alone."""

    def __init__(self, offer, purpose=b"C", key=None, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", offer.port), timeout=30)
        self.socket.sendall(b"PACKLANE\x01")
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self._file = self.socket.makefile("rb")
        mine = offer.key_id + b"n" * 16 + purpose
        self.socket.sendall(mine)
        nonce, proof = self._file.read(16), self._file.read(32)
        self.is_server_proven = proof == hmac.digest(offer.key, b"packcall lane server" + mine + nonce, "sha256")
        self.socket.sendall(hmac.digest(key or offer.key, b"packcall lane client" + mine + nonce, "sha256"))

    def send(self, frame, data=b""):
        frame = frame.SerializeToString()
        self.socket.sendall(struct.pack("<II", len(frame), len(data)) + frame + data)

    def receive(self):
        """The next frame, or None once the server has closed."""
        with contextlib.suppress(ConnectionResetError):
            if sizes := self._file.read(8):
                frame, self.data = (self._file.read(size) for size in struct.unpack("<II", sizes))
                return pb.ExchangeResponse.FromString(frame)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()
        self.socket.close()


def is_closed_by_peer(sock):
    try:
        return sock.recv(100) == b""
    except ConnectionResetError:
        return True


def test_a_client_written_from_the_protos_calls_and_asks(app, server):
    app.function("length")(len)
    offer = offer_of(server)
    with RawLane(offer) as lane, RawLane(offer, b"Q") as queries:
        assert lane.is_server_proven and lane.receive().HasField("hello") and queries.receive().HasField("hello")
        lane.send(call("length", payload(values.Value(binary_segment={"end": 5}), body_size=5)), b"12345")
        assert lane.receive().result.payload.values[0].int64 == 5
        queries.send(pb.ExchangeRequest(query={"method": "GetStatus"}))
        assert service_pb2.GetStatusResponse.FromString(queries.receive().reply.response).direct_streams == 1
        queries.send(call("length"))
        assert "for queries" in queries.receive().failure.error.message


def test_it_is_taken_with_no_setting_and_either_end_may_decline(serve, ran, tmp_path):
    server = serve()
    for address, options, expected in (
        (server.address, {}, "direct"),
        (server.address, {"shared_memory": False}, "direct"),
        (f"localhost:{port_of(server)}", {}, "direct"),
        (serve(listen=f"unix:{tmp_path}/socket").address, {}, "direct"),
        (server.address, {"direct": False}, "grpc"),
        (serve(direct=False).address, {}, "grpc"),
    ):
        with packcall.connect(address, **options) as client:
            assert transports(on_link(client, expected)) == {expected}
            assert bool(client.status().direct_streams) == (expected == "direct")


def test_one_host_takes_a_unix_socket_unless_shared_memory_is_off(server, ran):
    for shared_memory, family in ((True, socket.AF_UNIX), (False, socket.AF_INET)):
        with on_link(packcall.connect(server.address, shared_memory=shared_memory), "direct") as client:
            [replica] = client._core.session.cluster.up
            assert replica.pool.take()._pump.socket.family == family


def test_the_offer_goes_around_no_proxy(server, ran):
    host, port = server.address.split(":")
    own, other_host = offer_of(server), offer_of(server, f"127.0.0.2:{port}")
    assert own.port and own.socket and other_host.port and not other_host.socket
    for dialled in (f"{host}:{int(port) + 1}", "unix:/elsewhere", "nonsense"):
        assert not offer_of(server, dialled).key
    with Relay(server.address) as relay, packcall.connect(relay.address, shared_memory=False) as client:
        assert transports(client) == {"grpc"}
        client.call("echo", bytes(MIB))
        assert relay.up.passed > MIB


@pytest.mark.parametrize(
    ("exempt", "is_proxied"), [("", True), ("*", True), ("other.test", True), (".models.test", False)]
)
def test_it_is_not_asked_for_where_an_http_proxy_applies(monkeypatch, exempt, is_proxied):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", exempt)
    monkeypatch.delenv("no_grpc_proxy", raising=False)
    # Nothing is dialled: a client is lazy.
    [endpoint] = packcall.connect("gpu.models.test:50051")._core.session.cluster.directory.current()
    assert endpoint._wants_lane() != is_proxied


@pytest.mark.parametrize("squatter", ["nothing", "silence", "another server"])
def test_where_its_port_is_not_the_servers_calls_stay_on_grpc(serve, ran, squatter, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 600)  # A call that waited for the lane would time out.
    server, other = serve(), serve()
    with Relay(server.address, server.direct_address) as relay, contextlib.ExitStack() as stack:
        place = relay._listeners[1].getsockname()
        relay._listeners[1].shutdown(socket.SHUT_RDWR)
        wait_until(lambda: relay._listeners[1].fileno() < 0)
        if squatter == "silence":
            stack.enter_context(socket.create_server(place))
        elif squatter == "another server":
            relay._listeners.append(relay._listen("direct", *place, lambda: other.direct_address))
        with packcall.connect(relay.address, timeout=20) as client:
            assert transports(client, 10) == {"grpc"}


def test_a_lane_that_cannot_prove_the_key_is_sent_no_call():
    heard = []

    def impostor():
        with listener.accept()[0] as peer:
            peer.sendall(bytes(48))
            heard.append(b"".join(iter(lambda: peer.recv(1000), b"")))

    def exchange(requests, context):
        offer = {"port": listener.getsockname()[1], "key_id": bytes(16), "key": b"secret", "socket": "not-ours"}
        yield pb.ExchangeResponse(
            hello={"protocol_version": 1, "features": names.SERVER_FEATURES, "replica": "one", "lane": offer}
        )
        for request in requests:
            if pb.ExchangeRequest.FromString(request).HasField("call"):
                yield result(payload(values.Value(int64=1)))

    with socket.create_server(("127.0.0.1", 0)) as listener, exchange_server(exchange) as address:
        threading.Thread(target=impostor, daemon=True).start()
        with packcall.connect(address, timeout=30) as client:
            assert transports(client) == {"grpc"}
            assert len(wait_until(lambda: heard)[0]) == 9 + 33


def test_the_token_never_goes_on_it_and_only_a_token_gets_its_key(serve, ran, monkeypatch):
    server, sent, send = serve(token="sesame-sesame"), [], socket.socket.send
    monkeypatch.setattr(
        socket.socket, "send", lambda self, data, *rest: sent.append(bytes(data)) or send(self, data, *rest)
    )
    with packcall.connect(server.address, token="sesame-sesame") as client:
        on_link(client, "direct").call("echo", "a marker")
    key = offer_of(server, token="sesame-sesame").key
    assert b"a marker" in b"".join(sent) and not any(b"sesame" in data or key in data for data in sent)
    with pytest.raises(Exception, match="UNAUTHENTICATED"):
        offer_of(server, token="wrong")


def test_what_does_not_belong_on_its_port_is_closed_and_disturbs_nobody(server, client, ran, monkeypatch):
    offer = offer_of(server)
    on_link(client, "direct")
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 0.5)
    unknown_key = b"PACKLANE\x01" + bytes(32) + b"C"
    for opening in (b"G", b"GET / HTTP/1.1\r\n\r\n", b"PACKLANE\x02", unknown_key, b"PACK", b"", b"\xff" * 100_000):
        with socket.create_connection(("127.0.0.1", offer.port), timeout=30) as stranger:
            with contextlib.suppress(OSError):
                stranger.sendall(opening)
            assert is_closed_by_peer(stranger)
    monkeypatch.undo()
    with RawLane(offer, key=b"a wrong key") as lane:
        assert lane.receive() is None
    with RawLane(offer) as lane:
        lane.receive()
        lane.socket.sendall(b"\xff" * 8)
        assert "the most is 4194304" in lane.receive().failure.error.message
        assert lane.receive().HasField("goodbye") and lane.receive() is None
    assert transports(client) == {"direct"} and not ran


def test_a_reset_that_comes_with_the_last_bytes_frees_the_stream(server, gate):
    offer = offer_of(server)
    with packcall.connect(server.address, direct=False) as observer:
        for _ in range(20):
            with RawLane(offer) as lane:
                lane.receive()
                lane.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                lane.send(call("hold"))
        wait_until(lambda: not observer.status().direct_streams)


def test_silent_peers_are_bounded_and_keep_nobody_out(server, ran, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 600)
    monkeypatch.setattr("packcall_server._transports.lane_listener._MOST_UNPROVEN", 8)
    with contextlib.ExitStack() as stack:
        place = "127.0.0.1", offer_of(server).port
        silent = [stack.enter_context(socket.create_connection(place, timeout=30)) for _ in range(30)]
        assert all(map(is_closed_by_peer, silent[:22]))
        with packcall.connect(server.address, shared_memory=False) as client:
            assert transports(on_link(client, "direct")) == {"direct"}


def test_it_counts_as_a_stream_and_a_full_server_still_takes_calls_on_grpc(serve, ran):
    server = serve(max_streams=1)
    with packcall.connect(server.address) as client:
        assert transports(client) == {"grpc"} and client.status().streams == 1


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    own, clients = authority.issue_cert("127.0.0.1", "localhost"), authority.issue_cert("robot.test")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    own.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    own.private_key_pem.write_to_path(tmp_path / "key.pem")
    settings = {
        "tls_cert": tmp_path / "cert.pem",
        "tls_key": tmp_path / "key.pem",
        "tls_client_ca": tmp_path / "ca.pem",
    }
    return settings, packcall.TLS(
        tmp_path / "ca.pem", clients.cert_chain_pems[0].bytes(), clients.private_key_pem.bytes()
    )


@pytest.mark.parametrize("shared_memory", [True, False])
def test_with_tls_it_has_the_same_certificates_on_either_socket(serve, ran, certificates, shared_memory):
    settings, tls = certificates
    array = np.random.default_rng(0).integers(0, 256, 5 * MIB + 1, np.uint8)
    with packcall.connect(serve(**settings).address, tls=tls, shared_memory=shared_memory) as client:
        for value in (array[:20_000], array):
            assert np.array_equal(on_link(client, "direct").call("echo", value), value)
        [replica] = client._core.session.cluster.up
        assert isinstance(replica.pool.take()._pump.socket, ssl.SSLSocket)
        offer = replica.pool._dialler.offer
        # The key alone is not enough: neither in clear, nor without a client certificate.
        for context in (None, ssl.create_default_context(cafile=tls.ca)):
            with contextlib.suppress(OSError), RawLane(offer, tls=context) as lane:
                assert not lane.is_server_proven and lane.receive() is None


def test_an_address_that_was_chosen_must_be_free(serve):
    server = serve(direct_listen="127.0.0.1:0")
    with pytest.raises(OSError, match=f"cannot listen on {server.direct_address}"):
        serve(direct_listen=server.direct_address)
    moved = serve(direct_listen=server.direct_address.removeprefix("127.0.0.1")).direct_address
    assert moved.startswith("127.0.0.1:") and moved != server.direct_address
    with pytest.raises(ValueError, match="--direct-listen takes HOST:PORT"):
        serve(direct_listen="unix:/tmp/lane")


def test_a_broken_lane_sends_calls_back_to_grpc_and_is_found_again(server, ran, relay_to):
    relay = relay_to(server)
    with on_link(packcall.connect(relay.address, timeout=30), "direct") as client:
        lane_port = int(server.direct_address.rpartition(":")[2])
        for near, far in list(relay._links):
            if near.getsockname()[1] == lane_port:
                relay._end((near, far))
        wait_until(lambda: not client.status().direct_streams)
        assert client.call("echo", 1) == 1
        on_link(client, "direct")
        assert relay.connections_made == 1


async def test_calls_in_flight_on_asyncio_take_no_thread(app, server):
    everyone, threads = asyncio.Event(), []
    app.function("meet")(lambda arrive: arrive())

    async def arrive():
        threads.append([each.name for each in threading.enumerate() if each.name.startswith("packcall-stream")])
        if len(threads) == 64:
            everyone.set()
        await everyone.wait()

    async with packcall.aio.connect(server.address, shared_memory=False) as client:
        await on_link_awaited(client, "direct")
        before = sum(each.name.startswith("packcall-stream") for each in threading.enumerate())
        await asyncio.gather(*(client.call("meet", arrive) for _ in range(64)))
    assert max(map(len, threads)) <= before


async def test_a_blocked_loop_does_not_stall_its_transfer(app, serve):
    sizes = []
    app.function("take")(lambda array: sizes.append(len(array)))
    async with packcall.aio.connect(serve().address, shared_memory=False) as client:
        await on_link_awaited(client, "direct")
        upload = client.function("take").submit(np.zeros(200 * MIB, np.uint8))
        await asyncio.sleep(0)
        wait_until(lambda: sizes)
        await upload
