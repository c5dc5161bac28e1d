"""Files up by multipart, and back by `Accept`."""

import base64
import io
import re
import shutil
import subprocess
from datetime import date

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.typing import NDArray

from tests.web.client import BOUNDARY, form_body, image_file, npy

Image = pytest.importorskip("PIL.Image")

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)


@pytest.fixture
def received(app):
    calls = []

    @app.function
    def echo(*args, **kwargs):
        calls.append((args, kwargs))
        return (*args, *kwargs.values())[0]

    return calls


@pytest.fixture
def upload(web, app):
    """What a parameter with this annotation gets from these parts, or else the answer that refuses them."""

    def send(annotation, *parts):
        calls = []

        def take(x: annotation):
            calls.append(x)

        app.function("take", override=True)(take)
        answer = web.form("take", *(("x", *part) for part in parts))
        return calls[0] if answer.status == 200 else answer

    return send


@pytest.mark.parametrize(
    "array",
    [MATRIX, np.asfortranarray(MATRIX), MATRIX.astype(">f8"), np.array(["a", "bc"]), np.ones((0, 2), bool),
     np.random.default_rng(0).random((700, 700)).T],
    ids=["plain", "fortran", "big-endian", "text", "empty", "large"],
)  # fmt: skip
def test_a_npy_file_goes_up_and_comes_back(web, received, array):
    answer = web.form("echo", ("x", npy(array), "X.NPY"), accept="application/x-npy")
    assert answer.headers["content-type"] == "application/x-npy"
    np.testing.assert_array_equal(
        np.load(io.BytesIO(answer.body)), array.astype(array.dtype.newbyteorder("=")), strict=True
    )
    assert received[0][1]["x"].flags.writeable


def test_one_file_may_be_the_whole_body(web, received):
    assert web.call("echo", npy(MATRIX), content_type="application/x-npy").result == MATRIX.tolist()


def test_safetensors_keep_bfloat16(web, received):
    data = safetensors.numpy.save({"w": MATRIX.astype(ml_dtypes.bfloat16), "b": MATRIX})
    assert web.form("echo", ("0", data, "m.safetensors"), accept="application/x-safetensors").body == data


def test_the_annotation_says_what_a_file_becomes(upload):
    png = image_file(Image.fromarray(PIXELS))
    np.testing.assert_array_equal(upload(NDArray[np.uint8], (png, "a.png")), PIXELS, strict=True)
    for annotation in (Image.Image, Image.Image | None, object):
        image = upload(annotation, (png, "a.png"))
        assert isinstance(image, Image.Image)
        np.testing.assert_array_equal(image, PIXELS)
    assert upload(Image.Image, (png, "no suffix")).size == (5, 4)
    assert upload(bytes, (png, "a.png")) == png
    assert upload(bytes, (b"[1]", "a.json")) == b"[1]"
    assert upload(object, (b"\xff", "a.dat")) == b"\xff"
    assert upload(str, (b"\xef\xbb\xbf12", "notes.txt")) == "12"
    assert upload(list[int], (b"[1]", "a.json")) == [1]
    np.testing.assert_array_equal(upload(np.ndarray, (safetensors.numpy.save({"x": MATRIX}), "a.safetensors")), MATRIX)
    assert upload(NDArray[np.float64], (npy(MATRIX), "blob")).dtype == np.float64


def test_files_of_one_name_are_a_list(upload):
    for count in (1, 2):
        arrays = upload(list[np.ndarray], *((npy(MATRIX + index), "a.npy") for index in range(count)))
        np.testing.assert_array_equal(arrays, [MATRIX + index for index in range(count)])
    assert "only a list" in upload(np.ndarray, *[(npy(MATRIX), "a.npy")] * 2).refusal(400, "BadArgument")


def test_a_form_is_read_as_a_browser_sends_it(web, app):
    @app.function
    def submit(
        name: str, age: int | None, tags: list[str], size: int = 3, photo: bytes = b"-", day: date | None = None
    ):
        return repr((name, age, tags, size, photo, day))

    blanks = [(name, b"") for name in ("name", "age", "size", "day")]
    answer = web.form("submit", *blanks, ("tags", b"1"), ("tags", b""), ("photo", b"", "", "application/octet-stream"))
    assert answer.result == repr(("", None, ["1", ""], 3, b"-", None))
    answer = web.call("submit", b"name=a+%C3%A9%26&age=&tags=1", content_type="application/x-www-form-urlencoded")
    assert answer.result == repr(("a é&", None, ["1"], 3, b"-", None))


def test_an_image_may_be_base64_in_json(web, app):
    @app.function
    def flip(image: Image.Image):
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    spelling = {"base64": base64.b64encode(image_file(Image.fromarray(PIXELS))).decode()}
    flipped = base64.b64decode(web.call("flip", [spelling]).result["base64"])
    np.testing.assert_array_equal(Image.open(io.BytesIO(flipped)), PIXELS[:, ::-1])


@pytest.mark.parametrize(
    ("annotation", "part", "value"),
    [
        (str, (b"12",), "12"),
        (str | None, (b'["a"',), '["a"'),
        (str, (b'"12"', None, "application/json"), "12"),
        (int, (b"12",), 12),
        (object, (b"two words",), "two words"),
        (object, (b'{"a": true}',), {"a": True}),
        (list[int], (b"[1, 2]",), [1, 2]),
    ],
)
def test_a_field_is_text_or_json(upload, annotation, part, value):
    assert upload(annotation, part) == value


def test_parts_named_by_number_go_by_position(web, received):
    web.form("echo", ("1", b"2"), ("k", b"3"), ("0", b"1"))
    assert received == [((1, 2), {"k": 3})]
    assert "no gap" in web.form("echo", ("1", b"2")).refusal(400, "BadArgument")


def lying_npy():
    return npy(MATRIX).replace(b"(2, 3), }" + b" " * 12, b"(2000000000000, 3), }")


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ((npy(MATRIX)[:-1], "a.npy"), "as a NumPy array"),
        ((lying_npy(), "a.npy"), "as a NumPy array"),
        ((npy(np.array([{}])), "a.npy"), "allow_pickle"),
        ((b"nonsense", "a.safetensors"), "as safetensors"),
        ((b"%!PS-Adobe-3.0 EPSF-3.0", "a.png"), "none of PNG"),
        ((image_file(Image.fromarray(PIXELS))[:-40], "a.png"), "as an image"),
        ((b"1,2", "a.csv"), "name it .npy"),
        ((b"[1, 2",), "not JSON"),
    ],
    ids=["cut short", "false shape", "pickle", "safetensors", "postscript", "cut image", "unknown", "bad field"],
)
def test_a_bad_file_is_refused_by_its_parameter(upload, part, words):
    message = upload(np.ndarray, part).refusal(400, "BadArgument")
    assert words in message
    assert '"x"' in message


def test_a_broken_form_is_refused(web, received):
    body, content_type = form_body([("a", b"1"), ("b", b"2")]), f"multipart/form-data; boundary={BOUNDARY}"
    assert "last boundary" in web.call("echo", body[:-20], content_type=content_type).refusal(400, "BadArgument")
    assert "no boundary" in web.call("echo", body, content_type="multipart/form-data").refusal(400, "BadArgument")
    assert "1000 parts" in web.form("echo", *[("a", b"")] * 1001).refusal(413, "LimitExceeded")
    assert not received


def test_a_file_is_held_to_the_limits_before_it_unfolds(serve_web, received):
    web = serve_web(max_call_bytes=2**20, max_rank=1)
    blank = image_file(Image.new("1", (4000, 4000)))
    assert "--max-call-bytes" in web.form("echo", ("x", blank, "a.png")).refusal(413, "LimitExceeded")
    np.savez_compressed(bomb := io.BytesIO(), x=np.zeros(2**20, np.uint8))
    assert "--max-call-bytes" in web.form("echo", ("x", bomb.getvalue(), "a.npz")).refusal(413, "LimitExceeded")
    for descr, shape in (("<U0", (2**40,)), ("|S0", (2**20, 2**20)), ([("a", [("b", "<U0")], (2**30,))], (1,))):
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(empty := io.BytesIO(), header)
        assert "--max-values" in web.form("echo", ("x", empty.getvalue(), "a.npy")).refusal(413, "LimitExceeded")
    assert "--max-rank" in web.form("echo", ("x", npy(MATRIX), "a.npy")).refusal(413, "LimitExceeded")


@pytest.mark.parametrize("value", [PIXELS, Image.fromarray(PIXELS)], ids=["array", "image"])
def test_a_picture_comes_back_as_png(web, app, value):
    app.function("get")(lambda: value)
    np.testing.assert_array_equal(Image.open(io.BytesIO(web.call("get", accept="image/png").body)), PIXELS)


@pytest.mark.parametrize(
    ("value", "accept", "media_type"),
    [
        (MATRIX, "*/*, application/x-npy", "application/x-npy"),
        (MATRIX, "application/x-npy;q=0.5, application/json", "application/json"),
        (MATRIX, "text/html, */*;q=.2", "application/json"),
        ({"a": 1, "b": "c"}, "application/x-npy, application/json", "application/json"),
        (b"\xff", "application/octet-stream", "application/octet-stream"),
        ("<b>", "text/plain", "text/plain; charset=utf-8"),
    ],
)
def test_the_best_accepted_form_that_fits_is_used(web, app, value, accept, media_type):
    app.function("get")(lambda: value)
    answer = web.call("get", accept=accept)
    assert (answer.status, answer.headers["content-type"]) == (200, media_type)


@pytest.mark.parametrize(
    ("value", "accept"), [(MATRIX.astype(ml_dtypes.bfloat16), "application/x-npy"), (MATRIX, "image/png")]
)
def test_a_form_that_would_damage_the_result_is_not_used(web, app, value, accept):
    app.function("get")(lambda: value)
    answer = web.call("get", accept=accept)
    assert (answer.status, answer.json["ran"]) == (406, True)
    assert str(value.dtype) in answer.json["message"]


@pytest.mark.slow
def test_a_huge_tensor_is_not_written_as_text(web, app):
    app.function("get")(lambda: {"x": np.zeros(2**24 + 1, np.uint8)})
    answer = web.call("get")
    assert (answer.status, answer.json["ran"]) == (406, True)
    assert "accept application/x-npy" in answer.json["message"]
    assert web.call("get", accept="application/json, application/x-npy").headers["content-type"] == "application/x-npy"


@pytest.mark.slow
def test_the_example_serves_curl_from_the_command_line(serve_web, serve_process, tmp_path):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    server = serve_process("examples/web/app.py", "--http", "127.0.0.1:0")
    url = re.search(r"http://\S+", server.log)[0]

    def curl(name, *words):
        done = subprocess.run(["curl", "-s", "--noproxy", "*", f"{url}/call/{name}", *words], capture_output=True)
        return done.returncode, done.stdout

    np.save(tmp_path / "x.npy", np.zeros((2, 4), np.float32))
    assert curl("add", "-d", '{"a": 40, "b": 2}') == (0, b"42")
    assert curl("softmax", "-F", f"logits=@{tmp_path}/x.npy", "-H", "Accept: application/x-npy") == (
        0,
        npy(np.full((2, 4), 0.25, np.float32)),
    )
    assert curl("words", "-d", '["a b", 0]') == (0, b'"a "\n"b "\n')
    assert curl("words", "-d", '["a b", -1]')[0] == 18
