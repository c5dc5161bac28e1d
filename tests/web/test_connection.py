"""What clients do to a connection, whatever they ask for."""

import io

import numpy as np
import pytest

from tests.support import wait_until
from tests.web.client import head, read_from

OFFER = "connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAEAAEAA"


@pytest.mark.parametrize("offer", [OFFER, ("connection: upgrade", "upgrade: websocket"), ("upgrade: h2c",)])
@pytest.mark.parametrize("step", [1, 1000])
def test_an_offer_to_upgrade_is_ignored_and_the_connection_goes_on(web, app, offer, step):
    app.function("add")(lambda a, b: a + b)
    sized = head("/call/add", 7, *offer) + b"[40, 2]"
    chunked = head("/call/add", 0, *offer).replace(b"content-length: 0", b"transfer-encoding: chunked")
    with web.socket() as socket:
        for request in (sized, chunked + b"7\r\n[40, 2]\r\n0\r\n\r\n", sized):
            for begin in range(0, len(request), step):
                socket.sendall(request[begin : begin + step])
            assert read_from(socket).result == 42


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (head("/call/add", 30 << 20, "connection: close"), 401),
        (head("/call/add", 30 << 20).replace(b"HTTP/1.1", b"HTTP/1.0"), 401),
        (head("/call/add", 30 << 20, "connection: close, upgrade", "upgrade: h2c"), 401),
        (head("/nowhere", 30 << 20, "connection: close"), 404),
        (head("/call/add", 30 << 20, "no header"), 400),
        (b"POST / HTTP/1.1\r\ncookie: ", 431),
    ],
)
def test_a_client_that_sends_all_before_it_reads_gets_an_early_refusal(serve_web, start, status):
    with serve_web(token="secret").socket() as socket:
        socket.sendall(start + b"x" * (30 << 20))
        answer = read_from(socket)
        assert (answer.status, answer.json["ran"], socket.recv(1)) == (status, False, b"")


def test_a_refusal_of_a_body_that_waits_for_permission_ends_the_connection(web):
    with web.socket() as socket:
        socket.sendall(head("/call/nothing", 1000, "expect: 100-continue"))
        assert (read_from(socket).status, socket.recv(1)) == (404, b"")


@pytest.mark.parametrize("is_item", [False, True])
def test_replies_that_nobody_reads_count_against_the_budget(serve_web, app, is_item):
    web, text = serve_web(max_inflight_bytes=8 << 20, max_call_bytes=1 << 20), "x" * (24 << 20)
    app.function("large")(lambda: iter([text]) if is_item else text)
    app.function("small")(lambda: "x")
    with web.socket() as idle:
        idle.sendall(head("/call/large", 0))
        assert idle.recv(12) == b"HTTP/1.1 200"
        refused = web.call("large").json
        assert (refused["kind"], refused["ran"]) == ("LimitExceeded", True)
        assert "--max-inflight-bytes" in refused["message"] and web.call("small").result == "x"
    wait_until(lambda: web.call("large").json == text)


@pytest.mark.parametrize("form", ["result", "item", "async item"])
def test_a_result_is_counted_before_it_is_copied(serve_web, app, form):
    web = serve_web(max_inflight_bytes=8 << 20, max_call_bytes=1 << 20)

    def result(rows):
        return {"x": np.broadcast_to(np.arange(1024, dtype=">i4"), (rows, 1024))}

    async def items(rows):
        yield result(rows)

    app.function("rows")({"result": result, "item": lambda rows: iter([result(rows)]), "async item": items}[form])
    refused = web.call("rows", [1 << 40]).json
    assert (refused["kind"], refused["ran"]) == ("LimitExceeded", True)
    assert f"a reply of {1 << 52} bytes does not fit --max-inflight-bytes" in refused["message"]


def test_a_strided_result_within_the_budget_arrives_whole(serve_web, app):
    web = serve_web(max_inflight_bytes=8 << 20, max_call_bytes=1 << 20)
    rows = np.broadcast_to(np.arange(1024, dtype=">i4"), (1280, 1024))
    app.function("rows")(lambda: rows)
    for _ in range(2):  # The first gives its share back.
        assert np.array_equal(np.load(io.BytesIO(web.call("rows", accept="application/x-npy").body)), rows)
