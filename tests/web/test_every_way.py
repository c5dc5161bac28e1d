"""One table of values and files, through Python, JSON, a form and the command line. test_page.py adds the page."""

import collections
import dataclasses
import io
import json
import struct
import urllib.parse
import zlib
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packcall
from tests.cli.harness import failure, output
from tests.web.client import image_file

Image = pytest.importorskip("PIL.Image")

from tests.web.cases import FILES, PIXELS, VALUES, fingerprint, serve_cases  # noqa: E402


def test_every_way_gives_the_same_value_and_a_result_can_be_sent_again(web, app, client_of):
    received, client = serve_cases(app, VALUES), client_of(web)
    for name, (_, value, text) in VALUES.items():
        path = urllib.parse.quote(name)
        received.clear()
        client.call(name, value)
        assert web.call(path, f"[{text}]".encode()).body.decode() == text, name
        assert web.form(path, ("x", text.encode(), None, "application/json")).status == 200, name
        assert output("call", name, f"x={text}", "--json", "--server", web.server.address) == f"{text}\n", name
        assert received == [fingerprint(value)] * 4, name


def test_every_way_reads_a_file_alike(web, app, tmp_path):
    cases = {**FILES, "text": (str, "x.json", "\ufeff[é\r\n".encode(), "[é\r\n")}
    received = serve_cases(app, cases)
    for name, (_, filename, data, value) in cases.items():
        received.clear()
        (tmp_path / filename).write_bytes(data)
        assert web.form(urllib.parse.quote(name), ("x", data, filename)).status == 200, name
        output("call", name, f"@{tmp_path / filename}", "--server", web.server.address)
        assert received == [fingerprint(value)] * 2, name


@pytest.mark.parametrize(
    ("annotation", "word", "value"),
    [
        (str, "12", "12"),
        (int, "+012", 12),
        (float, ".5", 0.5),
        (float, "-1.", -1.0),
        (bool, "on", True),
        (Decimal, "1.000000000000000001", Decimal("1.000000000000000001")),
        (int | Decimal, "0.10", Decimal("0.10")),
        (list[str], "12", ["12"]),
        (list[str], "[draft]", ["[draft]"]),
        (list[str], '["a", "b"]', ["a", "b"]),
        (list[int] | None, "12", [12]),
        (object, "007", "007"),
    ],
)
def test_a_field_and_a_word_are_read_alike(web, app, annotation, word, value):
    received = serve_cases(app, {"take": [annotation]})
    web.form("take", ("x", word.encode()))
    web.call("take", urllib.parse.urlencode({"x": word}).encode(), content_type="application/x-www-form-urlencoded")
    output("call", "take", f"x={word}", "--server", web.server.address)
    assert received == [fingerprint(value)] * 3


class Line(NamedTuple):
    price: Decimal


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (Line, '{"price": 0.10}', Line(Decimal("0.10"))),
        (collections.deque[Decimal], "[0.10]", collections.deque([Decimal("0.10")])),
    ],
)
def test_a_word_keeps_its_digits_inside_a_class_that_travels_as_another(web, app, annotation, text, value):
    def take(x):
        return repr(x)

    take.__annotations__["x"] = annotation
    app.function(take)
    printed = output("call", "take", text, "--json", "--server", web.server.address)
    assert json.loads(printed) == web.call("take", f"[{text}]".encode()).result == repr(value)


@dataclasses.dataclass
class Bill:
    amounts: dict[str, list[Decimal]]
    rate: float


@settings(max_examples=25)
@given(st.decimals(-(10**30), 10**30, places=25))
def test_a_number_reaches_a_decimal_with_all_its_digits(web, app, amount):
    @app.function(override=True)
    def pay(bill: Bill, note):
        return [str(bill.amounts["a"][0]), repr(bill.rate), type(note).__name__]

    bill = f'{{"amounts": {{"a": [{amount}]}}, "rate": 0.10}}'
    assert web.call("pay", f"[{bill}, 0.5]".encode()).result == [str(amount), "0.1", "float"]
    printed = output("call", "pay", bill, "0.5", "--json", "--server", web.server.address)
    assert json.loads(printed) == [str(amount), "0.1", "float"]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "F", "I;16"])
def test_an_image_comes_back_as_json_that_can_be_sent_again(web, app, mode):
    image = Image.fromarray(PIXELS).convert("L" if mode == "I;16" else mode).convert(mode)
    received = serve_cases(app, {"take": [Image.Image]})
    app.function("get")(lambda: image)
    assert web.call("take", [web.call("get").result]).status == 200
    assert received == [fingerprint(image)]


class Pose:
    def __init__(self, x):
        self.x = x


@pytest.mark.slow
def test_models_tables_and_registered_types_can_be_sent_again(web, app):
    pandas, pydantic, sparse = (pytest.importorskip(name) for name in ("pandas", "pydantic", "scipy.sparse"))
    packcall.register_type("tests.web.Pose", Pose, lambda pose: pose.x, Pose)

    class Upload(pydantic.BaseModel, strict=True):
        data: bytes
        amount: Decimal
        score: float

    values = {
        Upload: Upload(data=b"\xff", amount=Decimal("1.10"), score=float("inf")),
        pandas.DataFrame: pandas.DataFrame({"score": [0.5, np.inf], "word": ["NaN", "NaN"], "raw": [b"a", b"b"]}),
        sparse.csr_array: sparse.csr_array(np.array([[0, np.inf]])),
        Pose: Pose(1),
    }
    for cls, value in values.items():
        received = serve_cases(app, {cls.__name__: [cls]})
        app.function("get", override=True)(lambda value=value: value)
        result = web.call("get").result
        assert web.call(cls.__name__, [result]).result == result
        assert cls is Pose or received == [fingerprint(value)]


def test_a_field_is_read_alike_under_each_of_its_aliases(web, app):
    pydantic, digits = pytest.importorskip("pydantic", "2.11"), "0.12345678901234567890123"
    aliases = pydantic.AliasChoices("cost", pydantic.AliasPath("offers", 1, "net"))

    class Price(pydantic.BaseModel, serialize_by_alias=True):
        amount: Decimal = pydantic.Field(Decimal(0), validation_alias=aliases, serialization_alias="Amount")

    received = serve_cases(app, {"take": [list[Price]]})
    for spelling in ('{"amount": %s}', '{"cost": %s}', '{"offers": [0, {"net": %s}]}', '{"Amount": %s}'):
        result = web.call("take", f"[[{spelling % digits}]]".encode()).result
        assert web.call("take", [result]).result == result == [{"Amount": digits}]
        output("call", "take", f"[{spelling % digits}]", "--server", web.server.address)
    assert set(received) == {fingerprint([Price(cost=digits)])}


@pytest.mark.slow
def test_a_nan_in_a_column_of_lists_can_be_sent_again(web, app):
    received = serve_cases(app, {"take": [(pandas := pytest.importorskip("pandas")).DataFrame]})
    web.call("take", [{"vector": [[0.5, "NaN"]]}])
    assert received == [fingerprint(pandas.DataFrame({"vector": [[0.5, np.nan]]}))]


@pytest.mark.slow
def test_an_arrow_table_keeps_its_every_digit_in_json(web, app):
    pyarrow = pytest.importorskip("pyarrow")
    serve_cases(app, {"take": [pyarrow.Table]})
    columns = {"at": pyarrow.array([1], "time64[ns]"), "count": pyarrow.array([2**63 + 1], "uint64")}
    app.function("get")(lambda: pyarrow.table(columns))
    result = web.call("get").result
    assert result == {"at": ["00:00:00.000000001"], "count": [2**63 + 1]} == web.call("take", [result]).result


@pytest.mark.slow
def test_a_sparse_torch_tensor_can_be_sent_again(web, app):
    torch = pytest.importorskip("torch")
    serve_cases(app, {"take": [torch.Tensor]})
    app.function("get")(lambda: torch.eye(2).to_sparse())
    assert web.call("take", [result := web.call("get").result]).result == result


def deep_png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(7))) + chunk(b"IEND", b"")


def pages(file_format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    return image_file(first, file_format, save_all=True, append_images=[second])


@pytest.mark.parametrize(
    ("filename", "data", "words"),
    [
        ("x.png", deep_png(), "16-bit samples to uint8"),
        ("x.tif", image_file(Image.new("RGBX", (2, 2)), "TIFF"), "4 channels to 3"),
        ("x.tif", image_file(Image.new("L", (2, 2)), "TIFF", tiffinfo={339: 2}), "signed samples to uint8"),
        *((f"x.{each}", pages(each), "several pages") for each in ("TIFF", "GIF", "PNG")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_would_be_changed_is_refused(web, app, tmp_path, filename, data, words):
    received = serve_cases(app, {"take": [np.ndarray]})
    (tmp_path / filename).write_bytes(data)
    assert words in web.form("take", ("x", data, filename)).refusal(400, "BadArgument")
    assert words in failure("call", "take", f"@{tmp_path / filename}", "--server", web.server.address)
    assert not received


def test_a_photo_with_a_preview_inside_is_one_image(web, app):
    serve_cases(app, {"take": [Image.Image]})
    answer = web.form("take", ("x", pages("MPO"), "x.jpg"), accept="image/png")
    assert Image.open(io.BytesIO(answer.body)).getpixel((0, 0))[0] > 250
