import json
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import trustme

import packcall
from packcall._version import __version__
from packcall_server import Registry, Server, current_call
from packcall_server._cli.rendering import for_people, to_json
from tests.cli.harness import PACKCALL, PATIENCE, failure, output, run

app = Registry()
began, was_cancelled = threading.Event(), threading.Event()


@app.init
def warm_up():
    """Warm the caches."""


@app.function
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Both are ints.
    """
    return a + b


@app.function
def echo(*args, **kwargs):
    return [args, kwargs]


@app.function
def lines():
    yield from ("two\nlines", np.eye(2, dtype=np.int8), {"n": None})


@app.function
def fail(message):
    raise KeyError(message)


@app.function
def hang():
    began.set()
    while not current_call().cancelled:
        time.sleep(0.01)
    was_cancelled.set()


@app.object
class Counter:
    def increment(self):
        return 1


@pytest.fixture(scope="module")
def address():
    with Server(app, listen="127.0.0.1:0") as server:
        yield server.address


@pytest.fixture(autouse=True)
def default_server(clean_surroundings, monkeypatch, address):
    monkeypatch.setenv("PACKCALL_SERVER", address)


def test_version():
    assert output("--version") == f"library information : runtime=packcall version={__version__}\n"


def test_demo():
    lane, grpc_alone = output("demo", "--size", "8MiB").split("Over gRPC alone:")
    for text in lane, grpc_alone:
        assert "add(1, b=2) -> 3\n" in text
        assert re.search(r"echo\(8 MiB of float32\) -> .* [\d.]+ .iB/s", text)


def test_list():
    assert "add(a: int, b: int = 1) -> int\n    Add two numbers.\n" in output("list")
    [entry] = [each for each in json.loads(output("list", "--json")) if each["name"] == "add"]
    assert entry["signature"] == "(a: int, b: int = 1) -> int"
    assert entry["doc"].endswith("Both are ints.")


def test_health():
    assert output("health") == "SERVING\n"
    assert json.loads(output("health", "--json", "--service", "liveness")) == {"status": "SERVING"}
    assert run("health", "--service", "unheard-of").exit_code == 1


def test_status():
    assert re.search(r"^state +serving$", output("status"), re.M)
    assert json.loads(output("status", "--json"))["state"] == "serving"


def test_info():
    text = output("info")
    assert text.startswith(f"packcall {__version__}, protocol 1\n")
    assert re.search(r"max_message_bytes +128 MiB", text)
    assert re.search(r"warm_up +normal +done +Warm the caches\.", text)
    info = json.loads(output("info", "--json"))
    assert info["limits"]["max_message_bytes"] == 128 << 20
    assert info["engines"][0]["engine"] == "cpu:0"
    assert info["hooks"] == [{"name": "warm_up", "description": "Warm the caches.", "early": False, "state": "done"}]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("1", 1),
        ("1.0", 1.0),
        ("null", None),
        ('{"a": [true, "b=c"]}', {"a": [True, "b=c"]}),
        ('"42"', "42"),
        ('"a=b"', "a=b"),
        ('"@x.npy"', "@x.npy"),
        ("007", "007"),
        ("[draft", "[draft"),
        ("", ""),
        ("is x=2?", "is x=2?"),
        ("https://example.org/?q=1", "https://example.org/?q=1"),
    ],
)
def test_an_argument_is_json_or_else_text(word, value):
    printed = output("call", "echo", word, f"key={word}", "--json")
    assert repr(json.loads(printed)) == repr([[value], {"key": value}])


def test_keywords_may_have_any_name():
    names = ["name", "timeout", "self", "input.1", "x:0", "/block/conv-1"]
    result = output("call", "echo", *(f"{name}=1" for name in names), '"petal width"=1', "--json")
    assert json.loads(result) == [[], dict.fromkeys([*names, "petal width"], 1)]


def test_negative_numbers_and_words_after_two_dashes_are_arguments():
    assert output("call", "add", "-1", "b=-2") == "-3\n"
    result = output("call", "echo", "-1.5e3", "--json", "-Infinity", "-", "-2 hours", "--", "--json", "-v")
    assert json.loads(result)[0] == [-1500.0, "-Infinity", "-", "-2 hours", "--json", "-v"]


def test_a_generator_prints_an_item_a_line():
    assert output("call", "lines") == 'two\\nlines\nint8[2, 2] [[1, 0], [0, 1]]\n{"n": null}\n'
    assert output("call", "lines", "--json") == '"two\\nlines"\n[[1, 0], [0, 1]]\n{"n": null}\n'


def test_a_ref_is_described():
    assert "Counter" in json.loads(output("call", "Counter", "--json"))["ref"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((float("nan"), -float("inf"), 2**64 - 1), ["NaN", "-Infinity", 2**64 - 1]),
        (np.array([[1.5, np.inf]], "bfloat16"), [[1.5, "Infinity"]]),
        (np.array(np.nan, np.float32), "NaN"),
        (np.array([1 + 2j]), [{"real": 1, "imag": 2}]),
        (b"\xff", {"base64": "/w=="}),
        ([np.dtype("int4"), packcall.Engine("cuda:1")], ["int4", "cuda:1"]),
        ({1: "a", None: "b", (1, 2): "c"}, {"1": "a", "null": "b", "[1, 2]": "c"}),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        (packcall.Extension("geo.Pose", (1, 2)), {"type": "geo.Pose", "value": [1, 2]}),
    ],
)
def test_what_json_lacks_is_still_strict_json(value, expected):
    assert json.loads(to_json(value), parse_constant=pytest.fail) == expected


def test_people_see_text_as_it_is_and_long_tensors_in_short():
    assert for_people("two\nlines") == "two\nlines"
    assert for_people({"y": np.zeros(10**6, np.int8)}) == '{"y": int8[1000000] [0, 0, 0, ..., 0, 0, 0]}'
    assert for_people(np.eye(2, dtype=np.int8)) == "int8[2, 2]\n[[1, 0],\n [0, 1]]"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ad", "1"], "FunctionNotFound: "),
        (["add", "one"], "BadArgument: add(a: int, b: int = 1) -> int: expected int"),
        (["add", r'"\ud800"'], "UnsupportedValue: "),
        (["add", "[" * 100_000], "cannot read the argument"),
        (["add", "a=1", "a=2"], "the keyword 'a' is given twice"),
        (["add", "1", "--otu", "y.npy"], "no such option: --otu"),
        (["add", "1", "--timeout", "soon"], "not a number of seconds"),
        (["add", "1", "--server", "50051"], "is not an address"),
        (["add", "1", "--token-file", "absent"], "absent"),
        (["add", "1", "--server", "127.0.0.1:1,nowhere"], "is not an address"),
        (["add", "1", "E=mc2"], """goes in quotes: '"a=b"'"""),
        (["fail", "oops"], "Error: KeyError: 'oops'\n"),
        (["hang", "--timeout", "0.1"], "DeadlineExceeded: "),
    ],
)
def test_a_failure_is_one_message(words, message):
    assert message in failure("call", *words)


def test_the_remote_traceback_on_request():
    result = run("call", "fail", "oops", "--traceback")
    assert result.exit_code == 1
    assert "raise KeyError(message)" in result.stderr


@pytest.mark.parametrize("command", [["list"], ["health"], ["status"], ["info"], ["call", "add", "1"]])
def test_no_server(command, tmp_path):
    assert "Unavailable: " in failure(*command, "--server", f"unix:{tmp_path}/none")


def test_tokens():
    Path("token").write_text("secret\r\n", "utf-8-sig")
    with Server(app, listen="127.0.0.1:0", token="secret") as server:
        call = ["call", "add", "1", "--server", server.address]
        assert "Unauthenticated: " in failure(*call)
        assert output(*call, env={"PACKCALL_TOKEN": "secret"}) == "2\n"
        assert output(*call, "--token-file", "token", env={"PACKCALL_TOKEN": "wrong"}) == "2\n"
        assert output("health", "--server", server.address, env={"PACKCALL_TOKEN_FILE": "absent"}) == "SERVING\n"


def test_mutual_tls():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    for name in ("server", "client"):
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(f"{name}.pem")
        certificate.private_key_pem.write_to_path(f"{name}.key")
    with Server(
        app, listen="127.0.0.1:0", tls_cert="server.pem", tls_key="server.key", tls_client_ca="ca.pem"
    ) as server:
        call = ["call", "add", "1", "--server", server.address, "--tls-ca", "ca.pem"]
        assert output(*call, "--tls-cert", "client.pem", "--tls-key", "client.key") == "2\n"
        assert "go together" in failure(*call, "--tls-cert", "client.pem")
        # The server's own variables, as `docker exec` would pass them on, give the client no identity.
        failure(*call, env={"PACKCALL_TLS_CERT": "server.pem", "PACKCALL_TLS_KEY": "server.key"})


def test_ctrl_c_cancels_the_call_and_exits_quietly():
    began.clear()
    was_cancelled.clear()
    with subprocess.Popen([*PACKCALL, "call", "hang"], stderr=subprocess.PIPE, text=True) as process:
        assert began.wait(PATIENCE)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 130)
    assert was_cancelled.wait(PATIENCE)
