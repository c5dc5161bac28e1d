"""TLS, tokens, health, and what is refused by default."""

import hmac
import logging
import threading
import types

import grpc
import numpy as np
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import packcall
from packcall.v1 import service_pb2
from packcall_server import Server
from tests.safety.peers import SERVICE, linux_only, memory, port_of
from tests.support import MIB, wait_until

TOKEN = "correct-horse-battery"
METHODS = [f"/{SERVICE}/{method.name}" for method in service_pb2.DESCRIPTOR.services_by_name["PackcallService"].methods]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")

    def write(name, blob):
        blob.write_to_path(folder / name)
        return folder / name

    def issue(name, authority, *identities):
        leaf = authority.issue_cert(*identities)
        return write(f"{name}.crt", leaf.cert_chain_pems[0]), write(f"{name}.key", leaf.private_key_pem)

    ours, theirs = trustme.CA(), trustme.CA()
    cert, key = issue("server", ours, "127.0.0.1")
    return types.SimpleNamespace(
        ca=write("ca.crt", ours.cert_pem),
        other_ca=write("other.crt", theirs.cert_pem),
        server={"tls_cert": cert, "tls_key": key},
        named=dict(zip(("tls_cert", "tls_key"), issue("named", ours, "replicas.test"), strict=True)),
        local=dict(zip(("tls_cert", "tls_key"), issue("local", ours, "localhost"), strict=True)),
        client=issue("client", ours, "client.test"),
        stranger=issue("stranger", theirs, "client.test"),
    )


def echoes(address, **options):
    with packcall.connect(address, timeout=30, **options) as client:
        array = np.arange(MIB, dtype=np.int32)
        return np.array_equal(client.call("echo", array), array)


def health(address, service=""):
    with grpc.insecure_channel(address) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


def status_of(address, method, message=b"", metadata=()):
    with grpc.insecure_channel(address) as channel:
        return channel.unary_unary(method).future(message, timeout=30, metadata=metadata).code()


def test_tls_needs_the_right_authority_and_name(serve, ran, pki):
    address = serve(**pki.server).address
    assert echoes(address, tls=packcall.TLS(ca=pki.ca))
    assert echoes(address, tls=packcall.TLS(ca=pki.ca.read_bytes()))
    for tls in (None, True, packcall.TLS(ca=pki.other_ca)):
        with pytest.raises(packcall.Unavailable, match=address):
            echoes(address, tls=tls)
    with pytest.raises(packcall.Unavailable, match=r"another name; give that as TLS\(server_name=\)"):
        echoes(serve(**pki.named).address, tls=packcall.TLS(ca=pki.ca))


def test_a_dns_name_is_what_the_certificate_must_show(serve, ran, pki, dns):
    dns.append("127.0.0.1")
    tls = packcall.TLS(ca=pki.ca)
    assert echoes(f"dns:///replicas.test:{port_of(serve(token=TOKEN, **pki.named))}", tls=tls, token=TOKEN)
    with pytest.raises(packcall.Unavailable):
        echoes(f"dns:///replicas.test:{port_of(serve(**pki.server))}", tls=tls)


def test_mutual_tls_admits_only_the_authoritys_certificates(serve, ran, pki):
    address = serve(tls_client_ca=pki.ca, **pki.server).address
    assert echoes(address, tls=packcall.TLS(pki.ca, *pki.client))
    for identity in ((), pki.stranger):
        with pytest.raises(packcall.Unavailable):
            echoes(address, tls=packcall.TLS(pki.ca, *identity))


def test_bad_certificate_files_are_named_at_the_start(serve, pki, tmp_path):
    with pytest.raises(ValueError, match="--tls-cert and --tls-key are not a certificate and its"):
        serve(tls_cert=pki.server["tls_cert"], tls_key=pki.client[1])
    with pytest.raises(ValueError, match="--tls-client-ca holds no certificate"):
        serve(tls_client_ca=pki.client[1], **pki.server)
    (tmp_path / "notes").write_text("hello")
    with pytest.raises(ValueError, match="notes is not in PEM format"):
        packcall.connect("127.0.0.1:0", tls=packcall.TLS(ca=tmp_path / "notes"))


@pytest.mark.parametrize("name", ["tls_client_ca", "token_file", "access_file"])
def test_a_file_named_by_an_unset_shell_variable_is_refused(serve, name):
    with pytest.raises(ValueError, match=f"--{name.replace('_', '-')} is empty"):
        serve(**{name: ""})


def test_a_path_is_no_token(tmp_path):
    with pytest.raises(TypeError, match="token= takes the token's own text"):
        packcall.connect("127.0.0.1:0", token=tmp_path / "token")


def test_a_clients_tls_slips_are_named_before_it_connects(pki):
    for tls, error, message in [
        (str(pki.ca), TypeError, "tls= takes True or packcall.TLS"),
        (packcall.TLS(ca=pki.client[1]), ValueError, "authority holds no certificate"),
        (packcall.TLS(pki.ca, pki.client[0], pki.stranger[1]), ValueError, "not a certificate and its unencrypted key"),
    ]:
        with pytest.raises(error, match=message):
            packcall.connect("127.0.0.1:0", tls=tls)


def test_pem_may_be_given_as_text_and_a_unix_socket_is_localhost(serve, ran, pki, tmp_path_factory):
    server = serve(listen=f"unix:{tmp_path_factory.mktemp('s')}/s", tls_client_ca=pki.ca, **pki.local)
    assert echoes(server.address, tls=packcall.TLS(*(path.read_text() for path in (pki.ca, *pki.client))))


@pytest.mark.parametrize(
    "header", [None, "", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", TOKEN, f"Basic {TOKEN}"]
)
def test_the_token_covers_every_rpc_but_health(serve, header):
    address = serve(token=TOKEN).address
    metadata = () if header is None else (("authorization", header),)
    for method in (
        *METHODS,
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        "/inference.GRPCInferenceService/ModelInfer",
        "/no.such.Service/Method",
    ):
        assert status_of(address, method, metadata=metadata) == grpc.StatusCode.UNAUTHENTICATED, method
    assert health(address) == "SERVING"


def test_a_client_with_the_wrong_token_is_told_so_and_runs_nothing(serve, ran):
    address = serve(token=TOKEN).address
    for token in (None, "wrong"):
        with packcall.connect(address, token=token) as client:
            for attempt in (lambda: client.call("note"), client.info, client.functions, lambda: client.put(1)):
                with pytest.raises(packcall.Unauthenticated, match="token is missing or wrong"):
                    attempt()
    assert not ran
    assert echoes(address, token=TOKEN)


def test_a_token_file_may_come_from_any_editor(serve, ran, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    address = serve(token_file=tmp_path / "token").address
    assert echoes(address, token=TOKEN)
    with pytest.raises(packcall.Unauthenticated):
        echoes(address)


def test_an_empty_secret_never_means_an_open_server(serve, pki, tmp_path):
    (tmp_path / "empty").write_text("\n")
    # An unset shell variable makes an empty argument.
    for settings in (
        {"token": ""},
        {"token_file": ""},
        {"token_file": tmp_path / "empty"},
        {"token_file": tmp_path / "missing"},
        {"tls_client_ca": ""},
        {"tls_client_ca": "", **pki.server},
        {"tls_cert": "", "tls_key": ""},
    ):
        with pytest.raises((ValueError, OSError)):
            serve(**settings)


def test_tokens_are_compared_in_constant_time_and_at_one_length(serve, monkeypatch):
    compared, compare = [], hmac.compare_digest
    monkeypatch.setattr(hmac, "compare_digest", lambda a, b: compared.append((len(a), len(b))) or compare(a, b))
    address = serve(token=TOKEN).address
    for guess in ("x", "x" * 500):
        status_of(address, METHODS[0], metadata=(("authorization", f"Bearer {guess}"),))
    assert compared == [(32, 32)] * 2


@linux_only
def test_a_token_is_never_logged_and_a_refusal_buffers_no_message(spawn, caplog, background):
    caplog.set_level(logging.DEBUG)
    server = spawn("--log-level", "debug", env={"PACKCALL_TOKEN": TOKEN})
    with packcall.connect(server.address, token=TOKEN) as client, pytest.raises(packcall.FunctionNotFound):
        shown = f"{client!r} {client.info()}"
        client.call("missing")
    with pytest.raises(packcall.Unauthenticated) as refusal:
        echoes(server.address, token=TOKEN + "-typo")

    peak, message = memory(server.pid, "VmHWM"), bytes(100 * MIB)
    for method in (f"/{SERVICE}/Call", f"/{SERVICE}/Release", "/inference.GRPCInferenceService/ModelInfer"):
        assert status_of(server.address, method, message) == grpc.StatusCode.UNAUTHENTICATED
    assert memory(server.pid, "VmHWM") - peak < 50 * MIB

    assert server.stop() == 0
    assert "function_not_found" in server.log
    assert TOKEN not in f"{server.log} {caplog.text} {shown} {refusal.value}"


def test_health_without_the_token_is_the_whole_standard_service(serve):
    server = serve(token=TOKEN)
    check = "/grpc.health.v1.Health/Check"
    unknown = health_pb2.HealthCheckRequest(service="unheard-of").SerializeToString()
    assert status_of(server.address, check, unknown) == grpc.StatusCode.NOT_FOUND
    assert status_of(server.address, check, bytes(MIB)) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert status_of(server.address, check, b"\xff") == grpc.StatusCode.INTERNAL
    with grpc.insecure_channel(server.address) as channel:
        watches = [health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()) for _ in range(5)]
        assert {next(watch).status for watch in watches} == {health_pb2.HealthCheckResponse.SERVING}
        server.stop()
        assert {next(watch).status for watch in watches} == {health_pb2.HealthCheckResponse.NOT_SERVING}


@linux_only
@pytest.mark.slow
def test_strangers_who_stall_in_large_health_checks_hold_little_and_not_for_long(spawn, relay_to, background):
    server = spawn(env={"PACKCALL_TOKEN": TOKEN})
    peak, message = memory(server.pid, "VmHWM"), bytes(50 * MIB)
    relays = [relay_to(server) for _ in range(16)]
    for relay in relays:
        relay.up.hold_after(48 * MIB)
    sent = [background(status_of, relay.address, "/grpc.health.v1.Health/Check", message) for relay in relays]
    assert {each.result() for each in sent} == {grpc.StatusCode.UNAVAILABLE}
    assert memory(server.pid, "VmHWM") - peak < 8 * len(message)
    assert health(server.address) == "SERVING"


def test_the_health_port_is_plaintext_and_answers_nothing_else(serve, pki):
    address = serve(health_listen="127.0.0.1:0", token=TOKEN, tls_client_ca=pki.ca, **pki.server).health_address
    wait_until(lambda: health(address) == health(address, "liveness") == "SERVING")
    for method in METHODS:
        assert (
            status_of(address, method, metadata=(("authorization", f"Bearer {TOKEN}"),))
            == grpc.StatusCode.UNIMPLEMENTED
        )
    assert status_of(address, "/grpc.health.v1.Health/Check", bytes(MIB)) == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_liveness_serves_through_init_and_drain_and_readiness_does_not(app, gate, background):
    entered, loaded = threading.Event(), threading.Event()

    @app.init(name="slow")
    def load(argv):
        entered.set()
        loaded.wait(60)

    def states():
        return {(health(each, "liveness"), health(each)) for each in (server.address, server.health_address)}

    server = Server(app, listen="127.0.0.1:0", health_listen="127.0.0.1:0")
    starting = background(server.start)
    try:
        assert entered.wait(30)
        assert states() == {("SERVING", "NOT_SERVING")}
        with packcall.connect(server.address) as client:
            with pytest.raises(packcall.Unavailable, match="starting"):
                client.call("hold")
            loaded.set()
            starting.result(30)
            wait_until(lambda: states() == {("SERVING", "SERVING")})
            running = client.function("hold").submit()
            wait_until(lambda: client.status().running_calls)
            background(server.stop)
            wait_until(lambda: states() == {("SERVING", "NOT_SERVING")})
            gate.set()
            assert running.result(30)
    finally:
        loaded.set()
        server.stop(0)


# These servers are only made, never started.
@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "localhost.test:0", "127.0.0.1.test:0"])
def test_listening_beyond_loopback_takes_credentials_or_insecure(app, pki, listen):
    for not_enough in ({}, pki.server):
        with pytest.raises(ValueError, match="PACKCALL_TOKEN.*--tls-client-ca.*--insecure"):
            Server(app, listen=listen, **not_enough)
    for enough in ({"token": TOKEN}, {"insecure": True}, {"tls_client_ca": pki.ca, **pki.server}):
        Server(app, listen=listen, **enough)


def test_a_token_goes_in_clear_beyond_loopback_only_when_told_to(serve, ran, dns):
    dns.append("127.0.0.1")
    server = serve(token=TOKEN)
    named = f"dns:///replicas.test:{port_of(server)}"
    for address in (named, named.removeprefix("dns:///"), [server.address, named]):
        with pytest.raises(packcall.Unauthenticated, match="in clear.*insecure=True"):
            packcall.connect(address, token=TOKEN)
    assert echoes(named, token=TOKEN, insecure=True)
    assert echoes(f"localhost:{port_of(server)}", token=TOKEN)


@pytest.mark.parametrize("tracebacks", [True, False])
@pytest.mark.parametrize("length", [10, 100_000])
def test_no_tracebacks_keeps_source_lines_from_callers(app, serve, tracebacks, length):
    @app.function
    def fail():
        raise KeyError("x" * length)  # a telling line

    @app.function
    def fail_later():
        yield 1
        fail()

    address = serve(tracebacks=tracebacks).address
    with packcall.connect(address) as client:
        for attempt in (lambda: client.call("fail"), lambda: list(client.call("fail_later"))):
            with pytest.raises(KeyError) as raised:
                attempt()
            assert ("a telling line" in f"{vars(raised.value)}") == tracebacks
    with grpc.insecure_channel(address) as channel:
        rpc = channel.unary_unary(f"/{SERVICE}/Call").future(
            service_pb2.CallRequest(function="fail").SerializeToString()
        )
        assert ("a telling line" in f"{rpc.details()} {rpc.trailing_metadata()}") == (tracebacks and length == 10)
