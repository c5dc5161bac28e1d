"""JSON in and out, and what an error looks like."""

import dataclasses
import datetime
import decimal
import enum
import gzip
import json
import math
import threading
import time
import tracemalloc
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.typing import NDArray

import packcall
from packcall._values.decode import Importer, ValueLimits
from packcall_server import current_call
from packcall_server._formats import json_text
from tests.support import wait_until


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float
    colour: Colour = Colour.RED


@pytest.fixture
def ran(app):
    calls = []

    @app.function
    def add(a: int, b: int = 1) -> int:
        calls.append((a, b))
        return a + b

    @app.function
    def echo(value=None):
        calls.append(value)
        return value

    return calls


def test_an_object_is_keywords_and_an_array_is_positions(web, ran):
    assert web.call("add", {"b": 2, "a": 40}).result == 42
    assert web.call("add", [40]).result == 41
    assert web.call("echo", b"").result is None
    assert ran == [(40, 2), (40, 1), None]


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "Application/JSON; charset=utf-8"])
@pytest.mark.parametrize("body", [b'["\xc3\xa9"]', b'\xef\xbb\xbf["\xc3\xa9"]\r\n', b' [\r\n"\\u00e9" ]'])
def test_json_is_read_as_people_save_and_send_it(web, ran, content_type, body):
    assert web.call("echo", body, content_type=content_type).result == "é"


def test_a_name_may_hold_any_printable_character(web, app):
    app.function("a/b c?é")(lambda: 7)
    assert web.call("a%2Fb%20c%3F%C3%A9").result == 7


def test_annotations_convert_as_for_any_caller(web, app):
    @app.function
    def inspect(x: NDArray[np.float32], point: Point, pair: tuple[int, float], mode: Literal["a", "b"] = "a"):
        return [str(x.dtype), x.shape, repr(point), repr(pair), mode]

    answer = web.call("inspect", {"x": [[1, 2.5]], "point": {"x": 1}, "pair": [1, 2]})
    assert answer.result == ["float32", [1, 2], repr(Point(1.0)), "(1, 2.0)", "a"]


@pytest.mark.parametrize("number", [2**53 + 1, -(2**63), 2**64 - 1, 10**40 + 1, -(7**9000)], ids=int.bit_length)
def test_ints_keep_their_digits(web, ran, number):
    digits = str(decimal.Decimal(number)).encode()
    assert web.call("add", b"[%s, 0]" % digits).body == digits
    assert web.call("echo", b'[{"n": [%s]}]' % digits).body == b'{"n": [%s]}' % digits
    assert ran == [(number, 0), {"n": [number]}]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text() | st.just("base64"), inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=60)
@given(JSON_VALUES)
def test_any_json_comes_back_as_it_went(web, ran, value):
    assert repr(web.call("echo", [value]).result) == repr(value)


def test_large_values_come_back_whole(web, ran):
    value = {"text": "é" * 300_000, "numbers": list(range(20_000))}
    assert web.call("echo", [value]).result == value


@pytest.mark.parametrize(
    ("value", "spelling"),
    [
        ([math.nan, math.inf, np.array([-math.inf, 0.5])], ["NaN", "Infinity", ["-Infinity", 0.5]]),
        (np.arange(40_000, dtype=">i4").reshape(200, 200).T, np.arange(40_000).reshape(200, 200).T.tolist()),
        (np.float32(0.5), 0.5),
        (Point(1.5), {"x": 1.5, "colour": "red"}),
        ({3, 1, 2}, [1, 2, 3]),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        (np.array(["2030-01-31", "NaT"], "datetime64[ns]"), ["2030-01-31T00:00:00.000000000", None]),
    ],
    ids=["not finite", "strided", "scalar", "dataclass", "set", "keys that clash", "times"],
)
def test_a_result_that_json_lacks_has_a_spelling(web, app, value, spelling):
    app.function("get")(lambda: value)
    assert web.call("get").result == spelling


@pytest.mark.parametrize(
    ("annotation", "spelling"),
    [
        (bytes, {"base64": "not base64"}),
        (datetime.timedelta, "P1M"),
        (dict[int, int], {"1": 1, "01": 2}),
    ],
)
def test_a_wrong_spelling_is_refused_with_its_place(web, app, annotation, spelling):
    @app.function
    def take(items: list[annotation]): ...

    assert 'at kwargs["items"][0]; write it like' in web.call("take", {"items": [spelling]}).refusal(400, "BadArgument")


@pytest.mark.slow
def test_tables_come_as_columns(web, app):
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    columns = {"n": pandas.array([2**60 + 1, None], "Int64"), "at": pandas.to_datetime(["2030-01-31", None])}
    app.function("get")(lambda: [pandas.DataFrame(columns, index=["a", "b"]), pyarrow.table({"n": [1, None]})])
    assert web.call("get").result == [
        {"index": ["a", "b"], "n": [2**60 + 1, None], "at": ["2030-01-31T00:00:00", None]},
        {"n": [1, None]},
    ]
    groups = {"month": pandas.period_range("2030-01", periods=1, freq="M"), "bin": pandas.cut([1], [0, 2])}
    app.function("groups")(lambda: pandas.DataFrame(groups))
    app.function("missing")(lambda: [pandas.NA, pandas.NaT, pyarrow.table({"n": [[1], [2, 3]]}).to_pandas()])
    assert web.call("missing").result == [None, None, {"n": [[1], [2, 3]]}]
    assert web.call("groups").result == {"month": ["2030-01"], "bin": ["(0, 2]"]}


@pytest.mark.slow
def test_a_sparse_tensor_comes_in_its_wire_form(web, app):
    torch = pytest.importorskip("torch")
    app.function("get")(lambda: torch.eye(2).to_sparse())
    result = web.call("get").result
    assert (result["type"], result["value"]["values"]) == ("packcall.torch_sparse", [1.0, 1.0])


def test_nan_goes_in_as_a_bare_word(web, app):
    app.function("show")(lambda *values: repr(values))
    assert web.call("show", b'[NaN, -Infinity, "NaN"]').result == "(nan, -inf, 'NaN')"


@pytest.mark.parametrize(
    ("body", "status", "error", "words"),
    [
        (b'{"value": 1,}', 400, "BadArgument", "line 1 column"),
        (b"value=1", 400, "BadArgument", "not JSON"),
        (b'["\xff"]', 400, "BadArgument", "byte 2 is not UTF-8"),
        (b"3", 400, "BadArgument", "object of keywords"),
        (b'[{"a": 1, "a": 2}]', 400, "BadArgument", 'the key "a" twice'),
        (b"[1e999]", 400, "BadArgument", "too large for a float"),
        (b"[" + b"9" * 400_000 + b"]", 400, "BadArgument", "digits"),
        (b'["\\ud800"]', 400, "UnsupportedValue", "args[0]"),
        (b'{"valeu": 1}', 400, "BadArgument", 'did you mean "value"'),
        (b"[" * 8 + b"]" * 8, 413, "LimitExceeded", "--max-depth (5)"),
        (b"[" * 100 + b"]" * 100, 400, "UnsupportedValue", "nested over 30 deep"),
        (b"[" * 3000, 413, "LimitExceeded", "--max-depth (5)"),
        (json.dumps([list(range(101))]).encode(), 413, "LimitExceeded", "--max-values (100)"),
        (b"[[" + b"0," * 100_000, 413, "LimitExceeded", "--max-values (100)"),
        (b" " * (2**20 + 1), 413, "LimitExceeded", "--max-message-bytes"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_json_is_refused_with_its_cause(serve_web, ran, body, status, error, words):
    web = serve_web(max_depth=5, max_values=100, max_message_bytes=2**20)
    assert words in web.call("echo", body).refusal(status, error)
    assert not ran


def test_commas_in_text_are_not_values(serve_web, ran):
    text = '\\",' * 5000
    assert serve_web(max_values=100).call("echo", [text]).result == text


def test_json_is_refused_by_what_it_would_unfold_to(serve_web, ran):
    body = b"[[" + b"[]," * 100_000 + b"[]]]"
    assert "--max-call-bytes" in serve_web(max_call_bytes=2**20).call("echo", body).refusal(413, "LimitExceeded")


def test_checking_json_takes_no_more_than_was_counted():
    class Counting(Importer):
        limits, reserved = ValueLimits(max_values=1000), 0

        def reserve(self, size):
            self.reserved += size

    body, importer = b"[" + b'"","\\\\",' * 300_000 + b"0]", Counting()
    tracemalloc.start()
    try:
        with pytest.raises(packcall.LimitExceeded, match="--max-values"):
            json_text.parse(body, "it", importer)
        assert tracemalloc.get_traced_memory()[1] < importer.reserved <= 3 * len(body)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(100_000,), (2**40, 0)])
def test_a_result_is_counted_before_it_becomes_text(serve_web, app, shape):
    app.function("get")(lambda: np.zeros(shape, np.uint8))
    web = serve_web(max_call_bytes=2**20)
    answer = web.call("get")
    assert (answer.status, answer.json["ran"]) == (406, True)
    assert web.call("get", accept="application/json, application/x-npy").headers["content-type"] == "application/x-npy"


def test_a_request_in_the_wrong_shape_says_what_is_right(web, ran):
    assert 'did you mean "add"' in web.call("ad").refusal(404, "FunctionNotFound")
    assert "/call/NAME" in web.send("POST", "/add").refusal(404, "FunctionNotFound")
    assert "arguments go in the body" in web.call("echo?value=1").refusal(400, "BadArgument")
    assert "positive number" in web.call("echo?timeout=nan").refusal(400, "BadArgument")
    assert "multipart/form-data" in web.call("echo", content_type="text/csv").refusal(415, "UnsupportedValue")
    assert "compressed" in web.call("echo", gzip.compress(b"[]"), content_encoding="gzip").json["message"]
    assert "application/x-npy" in web.call("echo", accept="text/html").refusal(406, "UnsupportedValue")
    wrong_method = web.get("/call/add")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST")
    assert not ran


@pytest.mark.parametrize("tracebacks", [True, False])
def test_an_exception_says_that_the_function_ran(serve_web, app, tracebacks):
    app.function("fail")(lambda: {}["<b>\r\nkey"])
    answer = serve_web(tracebacks=tracebacks).call("fail")
    error = answer.json
    assert ("in <lambda>" in error.pop("traceback", "")) == tracebacks
    assert answer.status == 500
    assert error == {
        "error": "RemoteError",
        "kind": "KeyError",
        "message": repr("<b>\r\nkey"),
        "ran": True,
        "reason": "",
    }


def test_a_timeout_reaches_the_function_and_ends_the_call(web, app):
    app.function("time_left")(lambda: current_call().time_left)

    @app.function
    def spin():
        while not current_call().cancelled:
            time.sleep(0.01)

    assert 0 < web.call("time_left?timeout=100").result <= 100
    answer = web.call("spin?timeout=0.05")
    assert (answer.status, answer.json["error"]) == (504, "DeadlineExceeded")
    assert answer.json["ran"] is not True


def test_a_large_body_is_not_parsed_on_the_loop_of_async_functions(web, app, monkeypatch):
    parse, threads = json_text.parse, []
    monkeypatch.setattr(json_text, "parse", lambda *args: threads.append(threading.get_ident()) or parse(*args))

    @app.function
    async def thread(text):
        return threading.get_ident()

    assert web.call("thread", ["x"]).result == threads[0]
    assert web.call("thread", ["x" * 100_000]).result != threads[1]


def test_objects_need_a_client_and_are_not_left_behind(web, app):
    closed = []

    @app.object
    class Counter:
        def close(self):
            closed.append(True)

    app.function("make")(lambda: {"counter": Counter()})
    assert "packcall client" in web.call("Counter").refusal(400, "BadArgument")
    error = web.call("make").json
    assert error["ran"] is True
    assert 'over HTTP at result["counter"]' in error["message"]
    assert wait_until(lambda: closed) == [True]
