"""Who gets in, and what they may take."""

import contextlib
import gc
import ssl
import threading
import urllib.request
import weakref

import numpy as np
import pytest
import trustme

from packcall_server import Server, current_call
from tests.support import MIB, wait_until
from tests.web.client import head, npy, read, read_from


@pytest.fixture
def ran(app):
    calls = []
    app.function("note")(lambda *args: calls.append(args))
    return calls


def test_all_but_the_page_and_health_need_the_token(serve_web, ran):
    web = serve_web(token="secret")
    for token in (None, "secre", "sécret"):
        for answer in (web.call("note", token=token), web.get("/openapi.json", token=token)):
            assert "Authorization: Bearer" in answer.refusal(401, "Unauthenticated")
            assert answer.headers["www-authenticate"] == "Bearer"
    assert web.get("/page/functions").status == 401
    assert not ran
    assert web.call("note", token="secret").result is None
    assert [web.get(path).status for path in ("/", "/health")] == [200, 200]


@pytest.mark.parametrize(
    ("path", "size", "token", "status"),
    [("/call/note", 99, "wrong", 401), ("/call/nothing", 99, "secret", 404), ("/call/note", 2**40, "secret", 413)],
)
def test_a_refusal_does_not_wait_for_the_body(serve_web, ran, path, size, token, status):
    with serve_web(token="secret").socket() as peer:
        peer.sendall(head(path, size, f"authorization: Bearer {token}"))
        assert read_from(peer).status == status


def test_a_caller_sees_and_reaches_only_what_it_has_the_right_to(serve_web, app, ran, access_file):
    app.function("notes")(lambda: current_call().caller)
    web = serve_web(access_file=access_file)
    assert web.call("notes", token="boss").result == "boss"
    for verb, name in (("call", "notes"), ("spawn", "notes"), ("call", "nothing"), ("call", "packcall.named.list")):
        web.call(name, verb=verb, token="robot").refusal(403, "PermissionDenied")
    for method, path in (("GET", "/calls"), ("DELETE", "/calls/a1")):
        web.send(method, path, token="robot").refusal(403, "PermissionDenied")
    for path in ("/openapi.json", "/page/functions"):
        assert b"notes" in web.get(path, token="boss").body
        assert b"notes" not in web.get(path, token="robot").body
    job = web.call("note", verb="spawn", token="boss").headers["location"]
    for method, path in (("GET", job), ("GET", f"{job}/result"), ("DELETE", job)):
        assert web.send(method, path, token="robot").status == 404
    assert web.get("/jobs", token="robot").result == []


def test_tls_and_client_certificates_guard_this_port_too(serve_web, ran, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    web = serve_web(tls_cert=tmp_path / "cert.pem", tls_key=tmp_path / "key.pem", tls_client_ca=tmp_path / "ca.pem")
    for web.tls in (None, ssl.create_default_context(cafile=tmp_path / "ca.pem")):
        with pytest.raises(OSError):
            web.call("note")
    authority.issue_cert("robot").configure_cert(web.tls)
    web.call("note", [1])
    assert ran == [(1,)]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"origin": "https://app.example.other.example"},
        {"origin": "http://app.example"},
        {"host": "rebound.example:8000", "origin": "http://rebound.example:8000"},
        {"host": "localhost.other.example"},
        {"host": "unix:80"},
    ],
    ids=str,
)
def test_another_site_gets_nothing(serve_web, ran, headers):
    web = serve_web(http_origins="https://app.example")
    for answer in (web.call("note", content_type="text/plain", **headers), web.get("/openapi.json", **headers)):
        assert "--http-origins" in answer.refusal(403, "PermissionDenied")
        assert "access-control-allow-origin" not in answer.headers
    assert not ran


def test_its_own_pages_and_chosen_origins_get_in(serve_web, ran):
    web = serve_web(http_origins="https://App.example/, http://localhost:5173")
    for host in (web.address, "localhost:9999", "[::1]:80", "LOCALHOST", "app.example"):
        assert web.call("note", host=host, origin=f"http://{host}").status == 200
    for origin in ("https://app.example", "http://localhost:5173"):
        asked = {"access_control_request_method": "POST", "access_control_request_headers": "authorization"}
        for answer in (web.send("OPTIONS", "/call/note", origin=origin, **asked), web.call("note", origin=origin)):
            assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"http": "0.0.0.0:0"}, "anyone who can reach 0.0.0.0:0"),
        ({"http": "unix:/tmp/socket"}, "--http takes HOST:PORT"),
        ({"http": "127.0.0.1:0", "http_origins": "*"}, "such as https://"),
        ({"http": "127.0.0.1:0", "http_origins": "https://app.example/path"}, "such as https://"),
    ],
)
def test_settings_that_would_open_the_server_are_refused(app, settings, words):
    with pytest.raises(ValueError, match=words):
        Server(app, **settings)


def test_a_port_in_use_stops_the_start(web, serve):
    with pytest.raises(OSError, match=f"cannot serve HTTP on {web.address}"):
        serve(http=web.address)


def test_calls_count_in_max_streams_and_idle_connections_give_way(serve_web, app, ran):
    started, finish = threading.Event(), threading.Event()
    app.function("wait")(lambda: started.set() or finish.wait(60))
    web = serve_web(max_streams=1)
    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(web.socket())
        busy.sendall(head("/call/wait", 0))
        assert started.wait(60)
        idle = [stack.enter_context(web.socket()) for _ in range(5)]
        assert "--max-streams" in web.call("note").refusal(503, "Unavailable")
        with contextlib.suppress(ConnectionResetError):
            assert any(each.recv(1) == b"" for each in idle)
        finish.set()
        assert read_from(busy).result is True


def test_a_chunked_body_is_held_to_the_limits(serve_web, ran):
    web = serve_web(max_call_bytes=MIB)
    assert web.send("POST", "/call/note", iter([b"[1", b", 2]"])).status == 200
    endless = iter([b" " * (MIB // 4)] * 8)
    assert "--max-call-bytes" in web.send("POST", "/call/note", endless).refusal(413, "LimitExceeded")
    assert ran == [(1, 2)]


def test_headers_have_a_limit(web):
    with web.socket() as peer:
        peer.sendall(b"GET / HTTP/1.1\r\nx: " + b"y" * 66_000)
        assert "headers" in read_from(peer).refusal(431, "LimitExceeded")


@pytest.mark.slow
def test_a_client_that_stalls_is_dropped(serve_web, app, ran, client_of):
    app.function("big")(lambda: bytes(64 * MIB))
    web = serve_web(min_upload_rate=64 * MIB)
    with web.socket() as mute, web.socket() as uploading, web.socket() as deaf:
        mute.sendall(b"POST /ca")
        uploading.sendall(head("/call/note", 100) + b"[")
        deaf.sendall(head("/call/big", 0, "accept: application/octet-stream"))
        assert "--min-upload-rate" in read_from(uploading).refusal(408, "LimitExceeded")
        with contextlib.suppress(ConnectionResetError):
            assert mute.recv(1) == b""
        with contextlib.suppress(ConnectionResetError):
            assert not read_from(deaf).is_whole
    assert not ran
    client = client_of(web)
    wait_until(lambda: client.status().inflight_bytes == 0)


def test_calls_and_refusals_are_in_the_metrics(serve_web, app):
    app.function("pair")(lambda: (yield from (10, 20)))
    web = serve_web(metrics="127.0.0.1:0", token="secret")
    web.call("pair")
    web.call("pair", token="secret")

    def metrics():
        with urllib.request.urlopen(f"http://{web.server.metrics_address}/metrics") as response:
            text = response.read().decode()
        return 'packcall_calls_total{function="pair",outcome="ok"} 1.0' in text and text

    text = wait_until(metrics)
    assert 'packcall_refused_rpcs_total{reason="unauthenticated"} 1.0' in text
    assert 'packcall_bytes_total{direction="sent",function="pair"} 6.0' in text


@pytest.mark.parametrize("ending", ["returns", "raises", "yields"])
def test_an_upload_is_freed_with_its_call_and_without_the_collector(web, app, ending):
    seen = []

    @app.function
    def take(x):
        seen.append(weakref.ref(x))
        if ending == "raises":
            raise ValueError
        return iter([x]) if ending == "yields" else x

    gc.disable()
    try:
        with contextlib.closing(web.connect()) as connection:
            connection.request("POST", "/call/take", npy(np.ones(9)), {"content-type": "application/x-npy"})
            read(connection.getresponse())
            wait_until(lambda: seen[0]() is None)
    finally:
        gc.enable()
