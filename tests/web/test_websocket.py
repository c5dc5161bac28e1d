"""`/ws`, and what every WebSocket shares."""

import base64
import concurrent.futures
import contextlib
import hashlib
import os
import ssl
import threading

import numpy as np
import pytest
import trustme

import packcall
from packcall._protocol import failures
from packcall._protocol.framing import MAX_FRAME_BYTES, write_chunk
from packcall.v1 import exchange_pb2 as pb
from packcall_server import current_call
from tests.support import wait_until

websockets = pytest.importorskip("websockets")
connect = pytest.importorskip("websockets.sync.client").connect


def open_stream(web, token=None, kind="packcall.v1", **options):
    offered = [kind]
    if token is not None:
        offered.append("packcall.bearer." + base64.urlsafe_b64encode(token.encode()).decode().rstrip("="))
    return connect(f"ws://{web.address}/ws", subprotocols=offered, proxy=None, max_size=None, **options)


def receive(socket):
    while (frame := pb.ExchangeResponse.FromString(socket.recv(30))).HasField("heartbeat"):
        pass
    return frame


def send(socket, **frame):
    socket.send(pb.ExchangeRequest(**frame).SerializeToString())


def failure(socket):
    return failures.read_error(receive(socket).failure.error)


def close_code(socket):
    with pytest.raises(websockets.ConnectionClosed):
        receive(socket)
    return socket.close_code


@pytest.fixture
def waiting(app):
    started, cancelled = threading.Event(), threading.Event()

    @app.function
    def wait():
        started.set()
        wait_until(lambda: current_call().cancelled)
        cancelled.set()

    return started, cancelled


def test_a_body_of_many_messages_goes_both_ways(web, app):
    app.function("echo")(lambda data: data)
    data, step = os.urandom(9 << 20), 1 << 20
    with open_stream(web) as socket:
        assert (socket.subprotocol, receive(socket).hello.protocol_version) == ("packcall.v1", 1)
        arguments = {"values": [{"binary_segment": {"end": len(data)}}], "body_size": len(data)}
        send(socket, call={"function": "echo", "arguments": arguments})
        for begin in range(0, len(data), step):
            chunk = write_chunk(begin, begin + step, [data[begin : begin + step]])
            socket.send([chunk[:100], chunk[100:]])  # In fragments, as a browser sends it.
        assert receive(socket).result.payload.body_size == len(data)
        echoed = b""
        while len(echoed) < len(data):
            echoed += receive(socket).chunk.data
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(data).digest()


def test_the_token_comes_in_a_subprotocol_or_a_header_and_a_refusal_in_a_frame(serve_web):
    token = 'a/"token,~~~?'
    web = serve_web(token=token, max_streams=1)
    for wrong in (None, "wrong", "é"):
        with open_stream(web, wrong) as socket:
            assert isinstance(failure(socket), packcall.Unauthenticated)
            assert close_code(socket) == 1000
    with open_stream(web, token) as first, open_stream(web, token) as second:
        assert (first.subprotocol, receive(first).HasField("hello")) == ("packcall.v1", True)
        assert "--max-streams" in str(failure(second))
    header = {"Authorization": f"Bearer {token}"}
    with open_stream(web, kind="packcall.v1.queries", additional_headers=header) as socket:
        assert receive(socket).HasField("hello")
        send(socket, query={"method": "GetInfo"})
        assert receive(socket).HasField("reply")


def test_tls_guards_it(serve_web, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    web = serve_web(tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem")
    with pytest.raises((OSError, websockets.InvalidHandshake)), open_stream(web):
        pass
    with connect(f"wss://{web.address}/ws", ssl=context, subprotocols=["packcall.v1"], proxy=None) as socket:
        assert receive(socket).HasField("hello")


def test_a_handshake_of_another_site_or_protocol_is_refused(serve_web):
    web = serve_web(http_origins="https://app.example")
    for options, status in (({"origin": "https://other.example"}, 403), ({"kind": "chat"}, 400)):
        with pytest.raises(websockets.InvalidStatus) as refusal, open_stream(web, **options):
            pass
        assert refusal.value.response.status_code == status
    assert "WebSocket" in web.get("/ws", sec_websocket_protocol="packcall.v1").refusal(400, "BadArgument")
    with open_stream(web, origin="https://app.example") as socket:
        assert receive(socket).HasField("hello")


@pytest.mark.parametrize("is_orderly", [True, False])
def test_closing_cancels_the_call(web, waiting, is_orderly):
    started, cancelled = waiting
    with open_stream(web) as socket:
        send(socket, call={"function": "wait"})
        assert started.wait(30)
        socket.close() if is_orderly else socket.socket.shutdown(2)
        assert cancelled.wait(30)


def test_text_and_a_message_past_the_limit_end_the_stream(web):
    with open_stream(web) as socket:
        receive(socket)
        socket.send("hello")
        assert "only binary" in str(failure(socket))
        assert (receive(socket).HasField("goodbye"), close_code(socket)) == (True, 1000)
    with open_stream(web) as socket:
        receive(socket)
        with contextlib.suppress(websockets.ConnectionClosed):
            socket.send(bytes(MAX_FRAME_BYTES + 1))
        assert close_code(socket) == 1009


def test_a_drain_lets_the_call_end_and_says_goodbye(serve_web, app):
    started, may_end = threading.Event(), threading.Event()
    app.function("slow")(lambda: started.set() or may_end.wait(30))
    web = serve_web(grace=30)
    with open_stream(web) as busy, open_stream(web) as idle, concurrent.futures.ThreadPoolExecutor() as pool:
        receive(busy), receive(idle)
        send(busy, call={"function": "slow"})
        assert started.wait(30)
        pool.submit(web.server.stop)
        assert receive(idle).HasField("goodbye")
        with open_stream(web) as late:
            assert failure(late).reason == "draining"
        may_end.set()
        assert receive(busy).HasField("result")
        assert (receive(busy).goodbye.calls_started, close_code(busy)) == (1, 1000)


def test_a_client_that_stalls_or_does_not_read_is_dropped(serve_web, app):
    app.function("big")(lambda: np.zeros(64 << 20, np.uint8))
    web = serve_web(min_upload_rate=1 << 30)
    with open_stream(web) as stalled, open_stream(web, max_queue=1, close_timeout=0) as deaf:
        stalled.socket.sendall(b"\x82\xfe\x10\x00" + bytes(100))
        send(deaf, call={"function": "big"})
        wait_until(lambda: web.get("/calls").json)
        assert (receive(stalled).HasField("hello"), close_code(stalled)) == (True, 1006)
        wait_until(lambda: not web.get("/calls").json)
