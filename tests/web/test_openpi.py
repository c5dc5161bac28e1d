"""openpi's protocol, by a client of a few lines. test_openpi_client.py has the real one."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import threading
import urllib.request
import weakref

import ml_dtypes
import numpy as np
import pytest

from packcall_server import Server, current_call
from tests.support import wait_until
from tests.web.client import Web

msgpack = pytest.importorskip("msgpack")
websockets = pytest.importorskip("websockets")
connect = pytest.importorskip("websockets.sync.client").connect


def array(dtype, shape, data):
    return {b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data}


def packed(value):
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"dtype": value.dtype.str, b"data": value.item()}
    return array(value.dtype.str, value.shape, value.tobytes())


def unpacked(fields):
    is_array = b"__ndarray__" in fields
    return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"]) if is_array else fields


class Robot:
    def __init__(self, socket):
        self.socket = socket
        self.metadata = self.answer()

    def ask(self, observation):
        is_raw = isinstance(observation, bytes | str)
        self.socket.send(observation if is_raw else msgpack.packb(observation, default=packed))

    def answer(self):
        return msgpack.unpackb(self.socket.recv(30), object_hook=unpacked)

    def infer(self, observation):
        self.ask(observation)
        return self.answer()

    def error(self, observation=None):
        if observation is not None:
            self.ask(observation)
        text = self.socket.recv(30)
        assert (type(text), self.closing().code) == (str, 1011)
        return text

    def closing(self):
        with pytest.raises(websockets.ConnectionClosed) as closed:
            self.socket.recv(30)
        return closed.value.rcvd


@pytest.fixture
def robot():
    with contextlib.ExitStack() as sockets:

        def start(web, path="/openpi/policy", key=None, **options):
            headers = {"Authorization": f"Api-Key {key}"} if key else None
            url = f"ws://{web.address}{path}"
            return Robot(sockets.enter_context(connect(url, additional_headers=headers, proxy=None, **options)))

        yield start


def test_values_arrive_and_return_as_they_are(serve_web, app, robot):
    @app.function
    def policy(observation):
        observation["image"] += 1
        assert (observation["swapped"].dtype.isnative, type(observation["grip"])) == (True, np.float32)
        return observation

    app.function("policy.metadata")(lambda: {"reset_pose": np.ones(2)})
    web = serve_web(openpi="policy")
    client = robot(web, "/")
    image = np.arange(224 * 224 * 3).astype(np.uint8).reshape(224, 224, 3)
    others = {"swapped": np.arange(3, dtype=">i4"), "none": np.zeros((0, 2)), "flags": np.array([True, False])}
    others |= {"words": np.array(["é", "ab"]), "point": np.array(1.5), "grip": np.float32(0.1), "on": np.True_}
    answer = client.infer({"image": image, "nested": [{"prompt": "fold", "id": b"1", "n": None}], **others})
    assert np.array_equal(answer.pop("image"), image + 1)
    assert answer.pop("nested") == [{"prompt": "fold", "id": b"1", "n": None}]
    changed = {"swapped": np.arange(3, dtype=np.int32), "grip": float(np.float32(0.1)), "on": True}
    assert repr(answer) == repr(others | changed)
    assert client.metadata["reset_pose"].tolist() == [1, 1]
    assert (web.get("/healthz").status, web.get("/").headers.get_content_type()) == (200, "text/html")
    assert web.get("/healthz", host="0.0.0.0:8000").status == 200


def test_annotations_bind_an_observation(web, app, robot):
    @dataclasses.dataclass
    class Observation:
        state: np.ndarray

    def policy(observation):
        return Observation(observation.state * 2)

    policy.__annotations__["observation"] = Observation
    app.function(policy)
    assert robot(web).infer({"state": np.ones(2)})["state"].tolist() == [2, 2]
    assert "BadArgument" in robot(web).error({})


def test_each_connection_has_an_object_that_outlasts_a_lease_and_closes_with_it(serve_web, app, robot):
    closed = []

    @app.object("policy", expose="metadata")
    class Policy:
        metadata = property(lambda self: {"horizon": 10})
        steps = 0

        def infer(self, observation):
            self.steps += 1
            return Policy() if observation else {"steps": self.steps}

        def close(self):
            closed.append(self.steps)

    web = serve_web(lease_seconds=1)
    first, second = robot(web), robot(web)
    assert [each.infer({})["steps"] for each in (first, first, second)] == [1, 2, 1]
    assert first.metadata == {"horizon": 10}
    threading.Event().wait(1.3)
    assert (first.infer({}), closed) == ({"steps": 3}, [])
    first.socket.close()
    wait_until(lambda: closed == [3])
    assert "only a packcall client" in second.error({"wants": "an object"})
    wait_until(lambda: sorted(closed) == [0, 2, 3])


@pytest.mark.parametrize("as_list", [True, False])
def test_four_robots_share_a_batch(web, app, robot, as_list):
    sizes = []

    def of_list(observations: list[dict]):
        sizes.append(len(observations))
        return [{"actions": each["state"] * 2} for each in observations]

    def of_rows(observations: dict):
        sizes.append(len(observations["state"]))
        return {"actions": observations["state"] * 2}

    app.function("policy", batch=4, batch_wait=20, rows="observations")(of_list if as_list else of_rows)
    robots, shape = [robot(web) for _ in range(4)], (7,) if as_list else (1, 7)
    for number, each in enumerate(robots):
        each.ask({"state": np.full(shape, number)})
    for number, each in enumerate(robots):
        assert np.array_equal(each.answer()["actions"], np.full(shape, 2 * number))
    assert sizes[0] == 4


@pytest.mark.parametrize(
    ("observation", "words"),
    [
        (b"\xc1", "not valid msgpack"),
        (b"\x81\xa1a", "not valid msgpack"),
        (b"\x80\x80", "not valid msgpack"),
        (b"\xdd\xff\xff\xff\xff", "not valid msgpack"),
        (b"\x81\x90\x01", "not valid msgpack"),
        ("text", "only binary"),
        (b"\x91" * 5000, "--max-depth"),
        (b"\x91" * 200 + b"\x01", "--max-depth"),
        ([[0] * 600] * 2, "--max-values"),
        ({"a": [array("|O", [1], bytes(8))]}, 'the dtype "|O" at observation["a"][0]'),
        (array("O8", [1], bytes(8)), "never objects"),
        (array("i4,O", [1], bytes(12)), "never objects"),
        (array("<f3", [1], bytes(3)), 'the dtype "<f3"'),
        (array(None, [1], bytes(8)), "the dtype that is not text"),
        (array("<f4", [2, 3], bytes(20)), "the shape [2, 3] of float32 takes 24"),
        (array("<f4", [2], bytes(20)), "takes 8"),
        (array("<f4", [-1], bytes(4)), "a list of sizes"),
        (array("<f4", [0, 1 << 63], b""), "cannot hold"),
        (array("<f4", [1] * 40, bytes(4)), "--max-rank"),
        ({b"__npgeneric__": True, b"dtype": "|u1", b"data": 256}, "no uint8"),
        ({b"__npgeneric__": True, b"dtype": "<i4", b"data": 1.5}, "no int32"),
        ({b"__npgeneric__": True, b"dtype": "|S1", b"data": 1 << 40}, "a scalar whose data"),
        ({"a": msgpack.ExtType(1, b"")}, "extension type"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_observation_gets_its_reason(serve_web, app, robot, observation, words):
    ran = []
    app.function("policy")(ran.append)
    assert words in robot(serve_web(max_values=1000, max_rank=32)).error(observation)
    assert not ran


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (np.ones(2, ml_dtypes.bfloat16), "cannot carry bfloat16"),
        (np.ones(2, ml_dtypes.float8_e5m2), "cannot carry float8_e5m2"),
        (np.array(["a"], object), "cannot carry object"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        ({1}, "this set"),
        (1 << 70, "cannot carry"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_result_that_the_protocol_would_change_is_refused(web, app, robot, result, words):
    app.function("policy")(lambda observation: {"actions": result})
    assert words in robot(web).error({})


def test_failures_and_refusals_say_why(serve_web, app, robot, access_file):
    app.function("spin")(lambda observation: 1 / 0)
    app.object("Idle")(type("Idle", (), {}))
    web = serve_web(access_file=access_file, max_message_bytes=4 << 20, max_call_bytes=1 << 20)
    assert robot(web, "/openpi/spin", "robot").error({}).endswith("ZeroDivisionError: division by zero")
    assert "--max-call-bytes" in robot(web, "/openpi/spin", "robot").error({"a": bytes(3 << 20)})
    for name, words in (("spun", "FunctionNotFound"), ("Idle", "no method infer")):
        with pytest.raises(websockets.ConnectionClosed, match=words):
            robot(web, f"/openpi/{name}", "boss")
    for path, key, options, status in (
        ("/openpi/spin", "wrong", {}, 401),
        ("/openpi/Idle", "robot", {}, 403),
        ("/openpi/spin", "robot", {"origin": "https://other.example"}, 403),
        ("/", "robot", {}, 404),
    ):
        with pytest.raises(websockets.InvalidStatus, match=str(status)):
            robot(web, path, key, **options)
    idle = robot(web, "/openpi/spin", "robot")
    access_file.write_text(access_file.read_text().partition("[callers.robot]")[0])
    web.server.reload_credentials()
    assert "revoked" in idle.closing().reason


def test_leaving_and_a_timeout_cancel_the_step(web, app, robot):
    events = []

    @app.function
    def policy(observation):
        events.append("started")
        wait_until(lambda: current_call().cancelled)
        events.append("cancelled")

    leaving = robot(web)
    leaving.ask({})
    wait_until(lambda: events)
    assert leaving.socket.ping().wait(30)
    leaving.socket.close()
    wait_until(lambda: events == ["started", "cancelled"])
    assert "DeadlineExceeded" in robot(web, "/openpi/policy?timeout=0.05").error({})


def test_a_drain_ends_the_step_first(serve_web, app, robot):
    started, may_end = threading.Event(), threading.Event()
    app.function("policy")(lambda observation: started.set() or may_end.wait(30))
    web = serve_web(grace=30)
    busy, idle = robot(web), robot(web)
    busy.ask({})
    assert started.wait(30)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(web.server.stop)
        assert idle.closing().code == 1001
        with pytest.raises(websockets.InvalidStatus, match="503"):
            robot(web)
        may_end.set()
        assert (busy.answer(), busy.closing().code) == (True, 1001)


def test_a_robot_waits_for_a_server_that_is_loading(serve_web, app, robot):
    server = Server(app, listen="127.0.0.1:0", http="127.0.0.1:0")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        early = []

        @app.init("load")
        def load(argv):
            early.append(pool.submit(robot, Web(server)))
            assert not concurrent.futures.wait(early, 0.3).done
            app.function("policy")(lambda observation: "loaded")

        with server:
            assert early[0].result(30).infer({}) == "loaded"


def test_robots_count_in_max_streams_and_in_the_metrics(serve_web, app, robot):
    app.function("policy")(lambda observation: {})
    web = serve_web(max_streams=1, metrics="127.0.0.1:0")
    robot(web).infer({})
    with pytest.raises(websockets.ConnectionClosed, match="--max-streams"):
        robot(web)

    def metrics():
        with urllib.request.urlopen(f"http://{web.server.metrics_address}/metrics") as response:
            return response.read().decode()

    wait_until(lambda: 'packcall_transport_calls_total{transport="openpi"} 1.0' in metrics())
    wait_until(lambda: 'packcall_refused_rpcs_total{reason="max_streams"} 1.0' in metrics())


@pytest.mark.parametrize("divisor", [1, 0])
def test_an_observation_is_freed_with_its_step_and_without_the_collector(web, app, robot, divisor):
    seen = []
    app.function("policy")(lambda observation: seen.append(weakref.ref(observation["image"])) or 1 / divisor)
    client = robot(web)
    gc.disable()
    try:
        client.ask({"image": np.zeros(1 << 16)})
        client.socket.recv(30)
        wait_until(lambda: seen[0]() is None)
    finally:
        gc.enable()
