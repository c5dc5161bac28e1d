import dataclasses
import datetime
import enum
import math
import pathlib
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, TypedDict

import numpy as np
import pytest
from numpy.typing import NDArray

from packcall_server._binding import TensorSpec

validator = pytest.importorskip("openapi_spec_validator")
jsonschema = pytest.importorskip("jsonschema")
pydantic = pytest.importorskip("pydantic")


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Options(TypedDict):
    size: Size


class Pair(NamedTuple):
    left: int
    right: str = ""


@dataclasses.dataclass
class Tree:
    label: str
    children: "list[Tree]" = dataclasses.field(default_factory=list)


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0, alias="Count")
    note: str = None
    extra: dict = pydantic.Field({})
    parts: "list[Order]" = pydantic.Field([])
    size: Size = Size.SMALL


class Sample(pydantic.BaseModel, arbitrary_types_allowed=True):
    x: np.ndarray


Json = int | list["Json"]

# An annotation, what fits it, and what does not.
CASES = [
    (int, 1, "1"),
    (float | None, None, "x"),
    (bool, True, 1),
    (Literal["a", 2], 2, "b"),
    (Size, 2, 3),
    (list[str], ["a"], [1]),
    (set[int], [1], {}),
    (tuple[int, str], [1, "a"], [1]),
    (dict[str, float], {"a": 1.5}, {"a": "b"}),
    (dict[int, str], {"1": "a"}, {"a": "a"}),
    (Options, {"size": 1}, {"size": 1, "more": 2}),
    (Pair, [1, "a"], {"right": "a"}),
    (Tree, {"label": "a", "children": [{"label": "b"}]}, {"label": "a", "children": [{}]}),
    (Order, {"Count": 1, "note": "", "parts": [{"Count": 2, "note": ""}]}, {"Count": 0}),
    (Sample, {"x": [1]}, {"x": "1"}),
    (pathlib.Path, "a", 1),
    (Json, [1, [2]], [1, ["2"]]),
    (bytes, {"base64": "aGk="}, "hi"),
    (datetime.date, "2030-01-31", 5),
    (NDArray[np.float32], [[1.5]], "x"),
    (Annotated[np.ndarray, TensorSpec(np.dtype("int32"), ("rows", 2))], [[1, 2]], [[1, 2, 3]]),
]


def fits(value, schema, document):
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]}).is_valid(value)


def test_the_schemas_accept_and_refuse_what_the_server_does(web, app):
    def identity_of(annotation):
        def same(x: annotation) -> annotation:
            return x

        return same

    for index, (annotation, _, _) in enumerate(CASES):
        app.function(f"same{index}")(identity_of(annotation))
    document = web.get("/openapi.json").result
    validator.validate(document)
    for index, (annotation, right, wrong) in enumerate(CASES):
        operation = document["paths"][f"/call/same{index}"]["post"]
        arguments = operation["requestBody"]["content"]["application/json"]["schema"]
        assert [fits(each, arguments, document) for each in ({"x": right}, {"x": wrong}, {})] == [True, False, False]
        assert web.call(f"same{index}", {"x": wrong}).status == 400, annotation
        result = web.call(f"same{index}", {"x": right}).result
        assert fits(result, operation["responses"]["200"]["content"]["application/json"]["schema"], document), (
            annotation
        )


def test_a_field_that_never_goes_out_is_not_named(web, app):
    class User(pydantic.BaseModel):
        name: str
        password_hash: str = pydantic.Field(exclude=True)

    @app.function
    def user() -> User: ...

    assert b"password_hash" not in web.get("/openapi.json").body + web.get("/page/functions").body


def test_odd_functions_leave_the_document_valid(serve_web, app):
    @app.function("{odd} name/é")
    def odd(a, /, b: int = "no int", *rest: int, c: float = math.nan, d: Literal["x"] = "x", **more: Tree):
        """<b>Bold</b>."""

    @app.function
    def frames(seed: np.ndarray, count: int = 2) -> Iterator[int]:
        yield count

    app.function("builtin")(max)
    app.object(Tree)
    document = serve_web(token="secret").get("/openapi.json", token="secret").result
    validator.validate(document)
    calls = {path: item["post"] for path, item in document["paths"].items() if path.startswith("/call/")}
    assert list(calls) == ["/call/builtin", "/call/frames", "/call/%7Bodd%7D%20name%2F%C3%A9"]
    assert document["security"] == [{"token": []}]
    form = calls["/call/frames"]["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    assert form == {"seed": {"type": "string", "format": "binary"}, "count": {"type": "integer", "default": 2}}
    assert calls["/call/frames"]["responses"]["200"]["content"]["application/x-ndjson"] == {
        "schema": {"type": "integer"}
    }
