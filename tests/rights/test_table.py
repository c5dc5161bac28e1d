"""Every way in, against every right."""

import base64
import contextlib
import inspect
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from importlib.util import find_spec

import grpc
import numpy as np
import pytest

import packcall
from packcall._client import ask_each
from packcall._protocol import failures
from packcall._protocol.names import SERVICE
from packcall.v1 import exchange_pb2 as frames
from packcall.v1 import service_pb2 as pb
from packcall_server._inference import messages as inference
from tests.rights.team import wait_for_link

CALLERS = {
    "nothing": {},
    "call": {"call": ["policy.*", "Counter"]},
    "call-others": {"call": ["other*", "Policy.*", "policy", "Counter.*", "packcall.*"]},
    "read": {"read": ["team/*"]},
    "publish": {"publish": ["team/*"]},
    "other-names": {"read": ["team", "mine/*"], "publish": ["team", "mine/*"]},
    "call-and-read": {"call": ["policy.*", "Counter"], "read": ["team/*"]},
    "admin": {"admin": True},
    "upload": {"upload": True},
}
# It has the server's single token.
OWNER = "owner"
MAY_CALL, MAY_READ = {"call", "call-and-read"}, {"read", "call-and-read"}
MAY_STORE = {*MAY_CALL, "call-others", "upload"}
IDLE_FRAMES = "hello", "heartbeat"
HAS_HTTP = all(
    map(find_spec, ("httptools", "PIL", "python_multipart", "starlette", "uvicorn", "websockets", "msgpack"))
)
HAS_MCP = HAS_HTTP and find_spec("mcp") is not None


class Refused(Exception):
    """Whatever a way in has for PermissionDenied."""


@dataclass
class Caller:
    server: object
    token: str
    client: packcall.Client
    channel: grpc.Channel

    def rpc(self, method, request, service=SERVICE):
        try:
            return self.channel.unary_unary(f"/{service}/{method}")(
                request.SerializeToString(), timeout=30, metadata=[("authorization", f"Bearer {self.token}")]
            )
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise Refused from None
            raise

    def model(self, method, request):
        return self.rpc(method, request, inference.SERVICE)

    def http(self, path, body=None):
        headers = {"authorization": f"Bearer {self.token}", "content-type": "application/json"}
        headers["accept"] = "application/json, text/event-stream" if path == "/mcp" else "*/*"
        request = urllib.request.Request(f"http://{self.server.http_address}{path}", body, headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                assert (error.code, json.load(error)["error"]) == (403, "PermissionDenied")
            raise Refused from None

    def socket(self, path, **options):
        from websockets.sync.client import connect

        return connect(f"ws://{self.server.http_address}{path}", proxy=None, **options)

    def exchange(self, kind, **frame):
        token = base64.urlsafe_b64encode(self.token.encode()).decode().rstrip("=")
        with self.socket("/ws", subprotocols=[kind, f"packcall.bearer.{token}"]) as socket:
            socket.send(frames.ExchangeRequest(**frame).SerializeToString())
            while (answer := frames.ExchangeResponse.FromString(socket.recv(30))).WhichOneof("frame") in IDLE_FRAMES:
                pass
        if answer.HasField("failure"):
            raise failures.read_error(answer.failure.error)
        return answer.reply.response

    def openpi(self, name):
        from websockets import InvalidStatus

        try:
            with self.socket(
                f"/openpi/{name}", additional_headers={"authorization": f"Api-Key {self.token}"}
            ) as socket:
                socket.send(b"\x80")
                assert [type(socket.recv(30)) for _ in range(2)] == [bytes, bytes]
        except InvalidStatus as error:
            raise Refused if error.response.status_code == 403 else error from None

    def mcp(self, method, **params):
        answer = self.http("/mcp", json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode())
        result = json.loads(answer.partition("data:")[2])["result"]
        if result.get("isError"):
            assert json.loads(result["content"][0]["text"])["error"] == "PermissionDenied"
            raise Refused
        return json.dumps(result)

    def operate(self, method, request, response_class):
        (answer,) = ask_each(self.client, method, request, response_class, 30).values()
        if isinstance(answer, packcall.PermissionDenied):
            raise answer
        assert isinstance(answer, response_class | packcall.NotFound)


def shows(listing, name):
    if name not in listing:
        raise Refused


def upload(caller):
    with pytest.raises(packcall.BadArgument, match="missing"):  # It got as far as its arguments.
        caller.client.call("packcall.load_library")


def delete(caller):
    with contextlib.suppress(packcall.NotFound):
        caller.client.named("team/scratch").delete()


CLIENT_WAYS = {
    "call": (MAY_CALL, lambda c: c.client.call("policy.act")),
    "large call": (MAY_CALL, lambda c: c.client.call("policy.act", np.zeros(1 << 17))),
    "submit": (MAY_CALL, lambda c: c.client.function("policy.act").submit().result(30)),
    "map": (MAY_CALL, lambda c: list(c.client.function("policy.act").map([1, 2]))),
    "timer": (MAY_CALL, lambda c: c.client.function("policy.act").timer(repeat=1)()),
    "generator": (MAY_CALL, lambda c: list(c.client.call("policy.steps"))),
    "method": (MAY_CALL, lambda c: c.client.call("Counter").add()),
    "returned function": (MAY_CALL, lambda c: c.client.call("policy.maker")()),
    "spawn": (MAY_CALL, lambda c: c.client.function("policy.act").spawn().result(30)),
    "key": (MAY_CALL, lambda c: c.client.function("policy.act").options(key="k")()),
    "signature": (MAY_CALL, lambda c: inspect.signature(c.client.function("policy.act"))),
    "listing": (MAY_CALL, lambda c: shows([each.name for each in c.client.functions()], "policy.act")),
    "put and fetch": (MAY_STORE, lambda c: c.client.put(np.ones(3)).fetch()),
    "upload": ({"upload"}, upload),
    "fetch a name": (MAY_READ, lambda c: c.client.named("team/weights").fetch()),
    "versions": (MAY_READ, lambda c: c.client.named("team/weights").versions()),
    "watch": (MAY_READ, lambda c: next(iter(c.client.named("team/weights").watch()))),
    "list names": (MAY_READ, lambda c: shows(c.client.call("packcall.named.list", ""), "team/weights")),
    "name as argument": ({"call-and-read"}, lambda c: c.client.call("policy.act", [c.client.named("team/weights")])),
    "name in a job": (
        {"call-and-read"},
        lambda c: c.client.function("policy.act").spawn(c.client.named("team/weights")).result(30),
    ),
    "name put in a ref": ({"call-and-read"}, lambda c: c.client.put(c.client.named("team/weights"))),
    "publish": ({"publish"}, lambda c: c.client.named("team/scratch").publish(np.ones(3))),
    "abort a publish": ({"publish"}, lambda c: c.client.call("packcall.named.abort", "team/weights", "t" * 16)),
    "delete": ({"publish"}, delete),
    "hooks": ({"admin"}, lambda c: shows([hook.name for hook in c.client.info().hooks], "warm")),
    "calls": ({"admin"}, lambda c: c.operate("ListCalls", pb.ListCallsRequest(), pb.ListCallsResponse)),
    "stack": ({"admin"}, lambda c: c.operate("ListCalls", pb.ListCallsRequest(id="a"), pb.ListCallsResponse)),
    "cancel": ({"admin"}, lambda c: c.operate("CancelCall", pb.CancelCallRequest(id="a"), pb.CancelCallResponse)),
    "clear": ({"admin"}, lambda c: c.operate("ClearCaller", pb.ClearCallerRequest(caller="a"), pb.ClearCallerResponse)),
    "holders": ({"admin"}, lambda c: c.operate("ListHolders", pb.ListHoldersRequest(), pb.ListHoldersResponse)),
}
RPC_WAYS = {
    "unary": (MAY_CALL, lambda c: c.rpc("Call", pb.CallRequest(function="policy.act"))),
    "unary with a key": (MAY_CALL, lambda c: c.rpc("Call", pb.CallRequest(function="policy.act", job={"key": "k"}))),
    "listing": (MAY_CALL, lambda c: shows(c.rpc("ListFunctions", pb.ListFunctionsRequest()), b"policy.act")),
    "calls": ({"admin"}, lambda c: c.rpc("ListCalls", pb.ListCallsRequest())),
    "infer": (MAY_CALL, lambda c: c.model("ModelInfer", inference.ModelInferRequest(model_name="policy.act"))),
    "ready": (MAY_CALL, lambda c: c.model("ModelReady", inference.ModelReadyRequest(name="policy.act"))),
    "metadata": (MAY_CALL, lambda c: c.model("ModelMetadata", inference.ModelMetadataRequest(name="policy.act"))),
    "config": (MAY_CALL, lambda c: c.model("ModelConfig", inference.ModelConfigRequest(name="policy.act"))),
}
HTTP_WAYS = {
    "call": (MAY_CALL, lambda c: c.http("/call/policy.act", b"[]")),
    "openapi": (MAY_CALL, lambda c: shows(c.http("/openapi.json"), "policy.act")),
    "page": (MAY_CALL, lambda c: shows(c.http("/page/functions"), "policy.act")),
    "list names": (MAY_READ, lambda c: shows(c.http("/call/packcall.named.list", b'[""]'), "team/weights")),
}
WEBSOCKET_WAYS = {
    "call": (MAY_CALL, lambda c: c.exchange("packcall.v1", call={"function": "policy.act"})),
    "listing": (
        MAY_CALL,
        lambda c: shows(c.exchange("packcall.v1.queries", query={"method": "ListFunctions"}), b"policy.act"),
    ),
    "calls": ({"admin"}, lambda c: c.exchange("packcall.v1.queries", query={"method": "ListCalls"})),
    "openpi's function": (MAY_CALL, lambda c: c.openpi("policy.act")),
    "openpi's object": (MAY_CALL, lambda c: c.openpi("Counter")),
}
MCP_WAYS = {
    "call": (MAY_CALL, lambda c: c.mcp("tools/call", name="policy.act")),
    "generator": (MAY_CALL, lambda c: c.mcp("tools/call", name="policy.steps")),
    "listing": (MAY_CALL, lambda c: shows(c.mcp("tools/list"), "policy.act")),
    "list names": (
        MAY_READ,
        lambda c: shows(c.mcp("tools/call", name="packcall.named.list", arguments={"args": [""]}), "team/weights"),
    ),
}


@pytest.fixture
def ran(app):
    runs = []
    app.function("policy.act")(lambda value=None: runs.append(value) or np.ones(2))
    app.function("policy.steps")(lambda: (runs.append(step) for step in range(2)))
    app.function("policy.maker")(lambda: lambda: runs.append("closure"))
    app.init("warm")(lambda argv: None)

    @app.object("Counter")
    class Counter:
        def add(self):
            runs.append("method")

        def infer(self, observation):
            runs.append("infer")

    return runs


@pytest.fixture
def check(team, connect_as, link, ran):
    http = "127.0.0.1:0" if HAS_HTTP else None
    server = team(CALLERS, token=f"token-of-{OWNER}", allow_upload=True, http=http, mcp=HAS_MCP)
    connect_as(server, OWNER).named("team/weights").publish({"w": np.ones(3)})

    def outcome(attempt, caller):
        ran.clear()
        try:
            attempt(caller)
        except (Refused, packcall.PermissionDenied):
            assert not ran
            return False
        return True

    def check_ways(ways, with_link=False):
        with grpc.insecure_channel(server.address) as channel:
            callers = {
                name: Caller(server, f"token-of-{name}", connect_as(server, name), channel)
                for name in (*CALLERS, OWNER)
            }
            for caller in callers.values() if with_link else ():
                wait_for_link(caller.client, link)
            found = {
                way: {name for name, caller in callers.items() if outcome(attempt, caller)}
                for way, (_, attempt) in ways.items()
            }
        assert found == {way: {*allowed, OWNER} for way, (allowed, _) in ways.items()}

    return check_ways


@pytest.mark.both_links
def test_the_client_against_every_right(check):
    check(CLIENT_WAYS, with_link=True)


def test_plain_grpc_and_the_inference_protocol_against_every_right(check):
    check(RPC_WAYS)


@pytest.mark.skipif(not HAS_HTTP, reason="needs the http extra")
def test_http_against_every_right(check):
    check(HTTP_WAYS)


@pytest.mark.skipif(not HAS_HTTP, reason="needs the http extra")
def test_websockets_against_every_right(check):
    check(WEBSOCKET_WAYS)


@pytest.mark.skipif(not HAS_MCP, reason="needs the mcp extra")
def test_mcp_against_every_right(check):
    check(MCP_WAYS)


def test_no_rpc_is_missing_from_the_tests():
    """Whoever adds one decides here who may use it."""
    methods = {method.name for method in pb.DESCRIPTOR.services_by_name["PackcallService"].methods}
    by_right = {"Call", "Exchange", "ListFunctions", "GetInfo", "ListCalls", "CancelCall", "ListHolders", "ClearCaller"}
    own_things_only = {"RenewLease", "Release", "CloseLease", "GetJob", "CancelJob", "ListJobs"}
    assert methods == {*by_right, *own_things_only, "GetStatus"}
