"""`/mcp`, with the SDK's client in the old revisions and the new."""

import asyncio
import base64
import contextlib
import dataclasses
import decimal
import io
import itertools
import json
import threading

import numpy as np
import pytest

from packcall_server import current_call
from tests.support import wait_until
from tests.web.client import head, image_file, read_from

mcp = pytest.importorskip("mcp")
httpx2 = pytest.importorskip("httpx2")
Image = pytest.importorskip("PIL.Image")
streamable_http_client = pytest.importorskip("mcp.client.streamable_http").streamable_http_client

ACCEPT = {"accept": "application/json, text/event-stream", "content_type": "application/json"}


@dataclasses.dataclass
class Tree:
    label: str
    children: list["Tree"]


@pytest.fixture
def web(serve_web):
    return serve_web(mcp=True)


@pytest.fixture(params=["2025-06-18", "2025-11-25", "2026-07-28"])
def revision(request, monkeypatch):
    if request.param < "2026":
        monkeypatch.setattr("mcp.client.session.LATEST_HANDSHAKE_VERSION", request.param)
    return request.param


@contextlib.asynccontextmanager
async def agent(web, revision="2026-07-28", token=None):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=30) as http:
        transport = streamable_http_client(f"{web.url}/mcp", http_client=http)
        async with mcp.Client(transport, mode="legacy" if revision < "2026" else "auto") as client:
            assert client.protocol_version == revision
            yield client


def value_of(result):
    assert not result.is_error, result.content
    return json.loads(result.content[0].text)


def error_of(result):
    assert result.is_error, result.content
    return json.loads(result.content[0].text)


def picture(content):
    return Image.open(io.BytesIO(base64.b64decode(content.data)))


def post(web, method, params, number=None, **headers):
    message = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if number is None else {"id": number})
    return web.send("POST", "/mcp", json.dumps(message).encode(), **ACCEPT, **headers)


async def test_functions_are_tools(web, app, revision):
    @app.function("tree.size")
    def size(tree: Tree, scale: int = 1) -> int:
        """Count the labels."""
        return scale * (1 + sum(map(size, tree.children)))

    app.function("negate")(lambda x, /: -x)
    app.function("count")(lambda: (f"é{number}" for number in range(3)))
    app.function("fail")(lambda: 1 / 0)
    app.object("Counter")(type("Counter", (), {}))
    async with agent(web, revision) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert (sorted(tools), tools["tree.size"].description) == (
            ["count", "fail", "negate", "tree.size"],
            "Count the labels.",
        )
        tree = {"label": "a", "children": [{"label": "b", "children": []}]}
        validator = pytest.importorskip("jsonschema").Draft202012Validator(tools["tree.size"].input_schema)
        assert validator.is_valid({"tree": tree})
        assert not validator.is_valid({"tree": tree | {"children": [{"label": 1, "children": []}]}})
        assert value_of(await client.call_tool("tree.size", {"tree": tree, "scale": 2})) == 4
        assert list(tools["negate"].input_schema["properties"]) == ["args"]
        assert value_of(await client.call_tool("negate", {"args": [1 << 70]})) == -1 << 70
        assert (await client.call_tool("count")).content[0].text == '["é0", "é1", "é2"]'
        failure = error_of(await client.call_tool("fail"))
        assert (failure["kind"], failure["ran"]) == ("ZeroDivisionError", True)
        for name, arguments, words in (
            ("tree.size", {"tree": 1}, "tree"),
            ("negate", {"x": 1}, "by position"),
            ("Counter", {}, "makes an object"),
            ("negat", {}, "negate"),
        ):
            refusal = error_of(await client.call_tool(name, arguments))
            assert (words in refusal["message"], refusal["ran"]) == (True, False), refusal


async def test_an_image_comes_as_an_image(web, app, revision):
    small = Image.new("RGB", (30, 20), "red")
    noise = np.random.default_rng(0).integers(0, 256, (1000, 1700, 3), np.uint8)

    @app.function
    def look(photo: Image.Image):
        return {"photo": photo, "frames": [noise], "table": np.eye(2, dtype=np.uint8)}

    async with agent(web, revision) as client:
        result = await client.call_tool("look", {"photo": {"base64": base64.b64encode(image_file(small)).decode()}})
    assert value_of(result) == {
        "photo": {"image": 1, "width": 30, "height": 20},
        "frames": [{"image": 2, "width": 1700, "height": 1000}],
        "table": [[1, 0], [0, 1]],
    }
    _, first, second = result.content
    assert (first.mime_type, picture(first).tobytes()) == ("image/png", small.tobytes())
    assert picture(second).width / picture(second).height == pytest.approx(1.7, abs=0.01)


async def test_a_large_result_is_cut_and_says_so(web, app):
    results = {
        "tensor": np.zeros((3000, 3000), np.float32),
        "empty rows": np.zeros((1 << 30, 0)),
        "texts": np.array(["x" * 100_000]),
        "text": "x" * 1_000_000,
        "bytes": bytes(1_000_000),
        "int": 1 << 200_000,
        "nested": [[list(range(40))] * 40] * 40,
        "keys": {"k" * 100_000: 1},
        "set": set(range(50_000)),
        "images": [Image.new(mode, (4, 4)) for mode in ("1", "LA", "P", "CMYK", "F", "I;16")] * 3,
    }
    app.function("big")(lambda name: {"big": results[name], "answer": 42})
    app.function("whole")(lambda: list(range(5000)))
    app.function("endless")(lambda: (yield from itertools.count()))
    async with agent(web) as client:
        for name in results:
            result = await client.call_tool("big", {"name": name})
            assert len(result.content[0].text) <= 40_000
            assert value_of(result).get("answer") == 42, name
            assert "was cut" in result.content[-1].text
        whole = await client.call_tool("whole")
        assert (value_of(whole), len(whole.content)) == (list(range(5000)), 1)
        endless = await client.call_tool("endless")
        assert value_of(endless) == list(range(max(5000, len(value_of(endless)))))
        assert "was stopped" in endless.content[-1].text


@pytest.mark.parametrize("fails", [False, True])
async def test_reports_come_as_rising_progress_and_the_last_for_sure(web, app, revision, fails):
    seen = []

    @app.function
    def train():
        for count, fields in enumerate(({"step": 0}, {"step": 0, "loss": np.float32(0.5)}, {"phase": "eval"}), 1):
            current_call().report(**fields)
            wait_until(lambda count=count: len(seen) == count)
        for step in range(2, 1001):
            current_call().report(step=step, total=1000)
        return 1 / (not fails)

    async def note(progress, total, message):
        seen.append((progress, total, json.loads(message)))

    async with agent(web, revision) as client:
        assert (await client.call_tool("train", progress_callback=note)).is_error == fails
        await asyncio.to_thread(wait_until, lambda: seen[-1] == (1000, 1000, {"step": 1000, "total": 1000}))
    assert [fields for _, _, fields in seen[:3]] == [{"step": 0}, {"step": 0, "loss": 0.5}, {"phase": "eval"}]
    assert all(earlier[0] < later[0] for earlier, later in itertools.pairwise(seen))


async def test_cancelling_cancels_only_that_call(web, app, revision):
    started, cancelled, may_end = [], [], threading.Event()

    @app.function
    def wait(name):
        started.append(name)
        wait_until(lambda: current_call().cancelled or may_end.is_set())
        cancelled.extend([name] * current_call().cancelled)

    async with agent(web, revision) as first, agent(web, revision) as second:
        calls = [asyncio.create_task(each.call_tool("wait", {"name": n})) for n, each in enumerate((first, second))]
        await asyncio.to_thread(wait_until, lambda: len(started) == 2)
        calls[0].cancel()
        await asyncio.to_thread(wait_until, lambda: cancelled)
        may_end.set()
        assert (value_of(await calls[1]), cancelled) == (None, [0])


async def test_a_caller_sees_only_its_own_tools(serve_web, app, access_file, revision):
    app.function("note")(lambda: current_call().caller)
    app.function("secret")(lambda: None)
    web = serve_web(mcp=True, access_file=access_file)
    async with agent(web, revision, "robot") as robot, agent(web, revision, "boss") as boss:
        assert [len((await each.list_tools()).tools) for each in (boss, robot)] == [2, 1]
        assert [value_of(await each.call_tool("note")) for each in (boss, robot)] == ["boss", "robot"]
        assert error_of(await robot.call_tool("secret"))["error"] == "PermissionDenied"


def test_a_number_that_json_lacks_is_never_changed(web, app):
    got = []
    app.function("note")(lambda x: got.append(x))
    for number in ("NaN", "1e999", "0.1", "123456789012345678901234567890"):
        text = '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "note", "arguments": {"x": %s}}}'
        got.clear()
        answer = web.send("POST", "/mcp", (text % number).encode(), **ACCEPT)
        assert repr(got) == repr([json.loads(number)]) or (not got and b"rror" in answer.body)


def test_the_port_guards_it_as_any_other_path(serve_web):
    web = serve_web(mcp=True, token="secret")
    assert post(web, "ping", {}, 1, token="secret").status == 200
    post(web, "ping", {}, 1).refusal(401, "Unauthenticated")
    post(web, "ping", {}, 1, token="secret", origin="https://other.example").refusal(403, "PermissionDenied")
    post(web, "ping", {}, 1, token="secret", host="rebound.example").refusal(403, "PermissionDenied")
    post(web, "ping", {"a": "x" * (4 << 20)}, 1, token="secret").refusal(413, "LimitExceeded")
    assert web.send("POST", "/mcp", b"{", token="secret", **ACCEPT).status == 400
    assert web.get("/mcp").status == 405
    assert "--mcp" in post(serve_web(), "ping", {}, 1).refusal(404, "FunctionNotFound")


async def test_a_drain_lets_a_call_end_and_still_hears_a_cancellation(serve_web, app):
    started, may_end = [], threading.Event()
    app.function("wait")(lambda: started.append(1) or wait_until(lambda: current_call().cancelled or may_end.is_set()))
    web = serve_web(mcp=True, grace=30)
    calls = [
        asyncio.create_task(asyncio.to_thread(post, web, "tools/call", {"name": "wait"}, number, mcp_session_id="s"))
        for number in (1, 2)
    ]
    await asyncio.to_thread(wait_until, lambda: len(started) == 2)
    stopping = asyncio.create_task(asyncio.to_thread(web.server.stop))
    await asyncio.to_thread(wait_until, lambda: post(web, "ping", {}, 3).status == 503)
    assert post(web, "notifications/cancelled", {"requestId": 1}, mcp_session_id="s").status == 202
    assert b"Cancelled" in (await calls[0]).body
    may_end.set()
    assert b'"text":"true"' in (await calls[1]).body
    await stopping


def test_numbers_are_read_as_over_http(web, app):
    @app.function
    def show(amount: decimal.Decimal) -> str:
        return str(amount)

    def answer_to(arguments):
        message = '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "show", "arguments": %s}}'
        return web.send("POST", "/mcp", (message % arguments).encode(), **ACCEPT).body.decode()

    assert "1234567890123456789.10" in answer_to('{"amount": 1234567890123456789.10}')
    assert "too large for a float" in answer_to('{"amount": 1e400}')
    assert "twice in one object" in answer_to('{"amount": 1, "amount": 2}')


@pytest.mark.parametrize("package", ["pandas", "pyarrow"])
async def test_a_large_table_is_cut_before_it_is_written(web, app, package):
    library, columns = pytest.importorskip(package), {"id": np.arange(200_000), "twice": 2 * np.arange(200_000)}
    app.function("table")(lambda: (library.DataFrame if package == "pandas" else library.table)(columns))
    async with agent(web) as client:
        found = value_of(await client.call_tool("table"))
    rows = len(found["first"]["id"])
    assert rows > 100 and found["first"] == {name: column[:rows].tolist() for name, column in columns.items()}
    assert (found["shape"], found["rest"]) == ([200_000, 2], f"[cut: {200_000 - rows} more rows]")


async def test_a_large_sparse_tensor_counts_as_its_elements(serve_web, app):
    sparse, web = pytest.importorskip("scipy.sparse"), serve_web(mcp=True, max_call_bytes=1 << 20)
    app.function("eye")(lambda: sparse.eye(100_000, format="csr"))
    assert "300001 elements are too many for JSON" in web.call("eye").json["message"]
    async with agent(web) as client:
        assert value_of(await client.call_tool("eye"))["rest"] == "[cut: 300001 elements]"


def test_the_end_of_a_message_leaves_the_next_request_of_its_connection_alone(web, app):
    calls = []
    app.function("spin")(lambda: calls.append(current_call()) or wait_until(lambda: current_call().cancelled, 60))
    ping = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
    start = head("/mcp", len(ping), f"accept: {ACCEPT['accept']}", "content-type: application/json")
    with web.socket() as peer:
        peer.sendall(start + ping + head("/call/spin", 0))
        assert read_from(peer).status == 200
        [call] = wait_until(lambda: calls)
        assert post(web, "ping", {}, 2).status == 200
    wait_until(lambda: call.cancelled, 10)
