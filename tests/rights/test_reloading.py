"""New tokens, rights and certificates, while calls go on."""

import itertools
import signal
import socket
import ssl
import threading
from pathlib import Path

import grpc
import pytest
import trustme

import packcall
from packcall._protocol.names import SERVICE
from packcall.v1.service_pb2 import CallRequest
from packcall_server import current_call
from tests.rights.team import command, listed, wait_for_link
from tests.support import wait_until

ANY = {"call": ["*"]}


@pytest.fixture
def hold(app):
    event = threading.Event()
    app.function("hold")(lambda: event.wait(30))
    app.function("who")(lambda: current_call().caller)
    app.function("count")(lambda: (number for number in itertools.count()))
    yield event
    event.set()


@pytest.mark.both_links
def test_a_revoked_token_stops_on_warm_streams_and_others_lose_nothing(team, access, connect_as, hold, link):
    server = team({"gone": ANY, "stays": ANY})
    gone, stays = (wait_for_link(connect_as(server, name), link) for name in ("gone", "stays"))
    cut, kept = (client.function("hold").submit() for client in (gone, stays))
    items, ref, job = gone.call("count"), stays.put([1]), gone.function("hold").spawn()
    assert (next(items), gone.call("who")) == (0, "gone")
    wait_until(lambda: stays.status().running_calls == 4)

    access.write({"stays": ANY, "new": ANY})
    server.reload_credentials()
    with pytest.raises(packcall.Cancelled, match="revoked"):
        cut.result(30)
    with pytest.raises(packcall.Cancelled, match="revoked"):
        list(itertools.islice(items, 100_000))
    for attempt in (lambda: gone.call("who"), gone.status, gone.functions):
        with pytest.raises(packcall.Unauthenticated):
            attempt()
    assert (connect_as(server, "new").call("who"), ref.fetch()) == ("new", [1])
    hold.set()
    assert kept.result(30) is True

    access.write({"gone": ANY})
    server.reload_credentials()
    assert (gone.call("who"), job.result(30)) == ("gone", True)


def test_a_revoked_tokens_idle_lanes_are_closed_and_its_key_opens_no_other(team, access, connect_as, hold):
    server = team({"gone": ANY})
    gone = wait_for_link(connect_as(server, "gone"), "direct")
    host = server._listening()
    ((key_id, _),) = host._access._lane_keys.values()
    access.write({})
    server.reload_credentials()
    assert host._access.find_lane_key(key_id) is None
    wait_until(lambda: not host.streams.count)
    with pytest.raises(packcall.Unauthenticated):
        gone.call("who")


@pytest.mark.parametrize("job", [None, {"key": "once"}])
def test_a_unary_call_under_way_gives_a_revoked_token_no_result(team, access, connect_as, hold, job):
    server = team({"gone": ANY, "stays": ANY})
    stays = connect_as(server, "stays")
    with grpc.insecure_channel(server.address) as channel:
        request = CallRequest(function="hold", job=job).SerializeToString()
        headers = [("authorization", "Bearer token-of-gone")]
        answer = channel.unary_unary(f"/{SERVICE}/Call").future(request, timeout=30, metadata=headers)
        wait_until(lambda: stays.status().running_calls)
        access.write({"stays": ANY})
        server.reload_credentials()
        hold.set()
        assert "revoked" in answer.exception().details()


def test_a_new_token_for_a_name_keeps_its_jobs_and_its_quota(team, access, connect_as, hold):
    server = team({"robot": {**ANY, "max_calls": 1}})
    job = connect_as(server, "robot").function("hold").spawn()
    access.path.write_text(access.write({"next": {**ANY, "max_calls": 1}}).read_text().replace("next", "robot"))
    server.reload_credentials()
    renewed = connect_as(server, "next")
    with pytest.raises(packcall.Unavailable, match="max_calls"):
        renewed.call("who")
    hold.set()
    assert renewed.job(job.id).result(30) is True


def test_the_single_token_can_be_replaced(serve, tmp_path, connect_as, hold):
    (file := tmp_path / "token").write_text("token-of-old")
    server = serve(token_file=file)
    old = wait_for_link(connect_as(server, "old"), "direct")
    file.write_text("token-of-new")
    server.reload_credentials()
    with pytest.raises(packcall.Unauthenticated):
        old.call("who")
    assert connect_as(server, "new").call("who") is None


@pytest.mark.parametrize("damage", [lambda path: path.write_text("[callers.robot"), Path.unlink])
def test_after_a_wrong_file_the_old_rules_stay(team, access, connect_as, hold, damage):
    server = team({"robot": ANY})
    damage(access.path)
    with pytest.raises(ValueError, match="the old rights stay, because of .*access.toml"):
        server.reload_credentials()
    assert connect_as(server, "robot").call("who") == "robot"


@pytest.mark.parametrize("with_http", [False, True])
def test_new_certificates_serve_new_connections_on_every_port(serve, tmp_path, hold, with_http):
    for module in ("httptools", "PIL", "python_multipart", "starlette", "uvicorn") if with_http else ():
        pytest.importorskip(module)
    files = {name: tmp_path / name for name in ("tls_cert", "tls_key", "tls_client_ca")}

    def issue():
        authority = trustme.CA()
        own, client = authority.issue_cert("127.0.0.1", "localhost"), authority.issue_cert("client.test")
        for name, blob in zip(files, (own.cert_chain_pems[0], own.private_key_pem, authority.cert_pem), strict=True):
            blob.write_to_path(files[name])
        context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        client.configure_cert(context)
        parts = authority.cert_pem, client.cert_chain_pems[0], client.private_key_pem
        return dict(zip(("ca", "cert", "key"), (part.bytes() for part in parts), strict=True)), context

    def shake_hands(context):
        for address in filter(None, (server.address, server.http_address)):
            host, port = address.rsplit(":", 1)
            context.set_alpn_protocols(["h2", "http/1.1"])
            with socket.create_connection((host, int(port)), 30) as raw, context.wrap_socket(raw, server_hostname=host):
                pass

    old, _ = issue()
    server = serve(**files, http="127.0.0.1:0" if with_http else None)
    with packcall.connect(server.address, tls=packcall.TLS(**old), timeout=30) as before:
        running = wait_for_link(before, "direct").function("hold").submit()
        wait_until(lambda: before.status().running_calls)
        new, context = issue()
        server.reload_credentials()
        files["tls_key"].write_text("half written")
        with pytest.raises(ValueError, match="the old certificates stay"):
            server.reload_credentials()
        shake_hands(context)
        with packcall.connect(server.address, tls=packcall.TLS(**new), timeout=30) as after:
            assert wait_for_link(after, "direct").call("who") is None
        stale = packcall.connect(server.address, tls=packcall.TLS(**{**old, "ca": new["ca"]}), timeout=30)
        with stale, pytest.raises(packcall.Unavailable):
            stale.call("who")
        hold.set()
        assert running.result(30) is True


@pytest.mark.slow
def test_sighup_names_in_the_log_and_worker_processes(serve_process, access, connect_as):
    callers = {"robot": ANY, "boss": {"admin": True}}
    server = serve_process(Path(__file__).with_name("served.py"), "--access-file", access.write(callers))
    robot = connect_as(server, "robot")
    assert robot.call("who") == robot.call("who_in_a_worker") == "robot"
    wait_until(lambda: "app [robot]: asked who" in server.log and "app [robot]: asked in a worker" in server.log)

    stuck = robot.function("stuck_in_a_worker").submit()
    (call,) = wait_until(lambda: listed(server, "boss", "calls"))
    wait_until(lambda: "in stuck_in_a_worker" in command(server, "boss", "calls", call["id"]).output)

    access.path.write_text("[callers.robot]\nadmn = true")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "the old rights stay" in server.log and "callers.robot: unknown key" in server.log)
    assert robot.call("who") == "robot"
    assert not stuck.done()

    access.write({"boss": {"admin": True}})
    server.process.send_signal(signal.SIGHUP)
    with pytest.raises(packcall.Cancelled, match="revoked"):
        stuck.result(30)
    with pytest.raises(packcall.Unauthenticated):
        robot.call("who")
    assert "token-of" not in server.log
