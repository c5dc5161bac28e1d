"""Which arguments a callable takes, how it is described, and annotations that are strings, as all in this file are."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import typing
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import pytest

import packcall
from packcall import BadArgument
from packcall.v1 import service_pb2 as pb
from packcall_server import Registry, Server
from packcall_server._binding import Signature

if TYPE_CHECKING:
    from decimal import Decimal

app = Registry()


@app.function
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Or one to a number.
    """
    return a + b


@app.function
def every_kind(first: float, /, second: float = 2.5, *more: float, only: float, **rest: float):
    return first, second, more, only, rest


@app.function
def strict(a, /, *, flag: bool = None):  # noqa: RUF013
    return flag


@app.function
def uses_a_later_name(job: Job) -> float:
    return job.steps[0].rate


@dataclasses.dataclass
class Step:
    rate: float


@app.object
@dataclasses.dataclass
class Job:
    """Steps to run."""

    steps: list[Step]

    def scaled(self, factor: float, other: Job | None = None) -> float:
        return self.steps[0].rate * factor


@pytest.fixture(scope="module")
def client():
    with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
        yield client


def test_every_kind_of_parameter_converts(client):
    assert repr(client.call("every_kind", 1, 2, 3, only=4, first=5)) == "(1.0, 2.0, (3.0,), 4.0, {'first': 5.0})"
    assert repr(client.call("every_kind", 1, only=4, second=2)) == "(1.0, 2.0, (), 4.0, {})"
    assert client.call("strict", 0, flag=None) is None


ADD = "add(a: int, b: int = 1) -> int"
EVERY_KIND = "every_kind(first: float, /, second: float = 2.5, *more: float, only: float, **rest: float)"
STRICT = "strict(a, /, *, flag: bool | None = None)"


@pytest.mark.parametrize(
    ("signature", "args", "kwargs", "message"),
    [
        (ADD, [], {}, 'missing the argument "a"'),
        (ADD, [], {"b": 1}, 'missing the argument "a"'),
        (ADD, [1, 2, 3], {}, "expected at most 2 positional arguments, got 3"),
        (ADD, [1], {"a": 1}, 'got "a" both by position and by keyword'),
        (ADD, [1], {"c\n": 1}, 'unexpected keyword "c\\n"'),
        (ADD, [1, "2"], {}, "expected int, got str at args[1]"),
        (ADD, [1], {"b": 2.0}, 'expected int, got float at kwargs["b"]'),
        (EVERY_KIND, [1.0], {}, 'missing the argument "only"'),
        (EVERY_KIND, [], {"first": 1}, 'missing the arguments "first", "only"'),
        (EVERY_KIND, [1, 2, 3, None], {"only": 1}, "expected float, got None at args[3]"),
        (EVERY_KIND, [1], {"only": 1, "x": ""}, 'expected float, got str at kwargs["x"]'),
        (STRICT, [], {"a": 1}, 'unexpected keyword "a"; pass it by position'),
        (STRICT, [1], {"flags": True}, 'unexpected keyword "flags"; did you mean "flag"?'),
        (STRICT, [1, True], {}, "expected at most 1 positional argument, got 2"),
    ],
)
def test_a_refusal_shows_the_signature(client, signature, args, kwargs, message):
    with pytest.raises(BadArgument) as caught:
        client.call(signature.partition("(")[0], *args, **kwargs)
    assert str(caught.value) == f"{signature}: {message}"


def test_a_type_error_in_the_body_is_not_a_bad_argument(client):
    app.function("length")(lambda value: len(value))
    with pytest.raises(packcall.RemoteError, match="has no len"):
        client.call("length", 1)


def test_a_name_defined_after_the_function_resolves(client):
    assert repr(client.call("uses_a_later_name", {"steps": [{"rate": 2}]})) == "2.0"


def test_constructors_and_methods_are_checked(client):
    with pytest.raises(BadArgument, match=r'Job\(steps: list\[Step\]\).*got str at args\[0\]\[0\]\["rate"\]'):
        client.call("Job", [{"rate": "fast"}])
    with client.call("Job", [{"rate": 2}]) as job:
        assert repr(job.scaled(3, job)) == "6.0"
        with pytest.raises(BadArgument, match=r"scaled\(factor: float, other: Job \| None = None\) -> float: expected"):
            job.scaled("3")


def test_a_name_that_never_resolves_accepts_anything_with_one_warning(client, caplog):
    @app.function
    def make_pricer():
        def price(amount: Decimal, count: int):
            return amount * count

        return price

    for _ in range(2):
        price = client.call("make_pricer")
        assert price("ab", 2) == "abab"
        with pytest.raises(BadArgument, match=r"\(amount: Decimal, count: int\): expected int, got str at args\[1\]"):
            price("ab", "2")
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "packcall.binding"]
    assert "'Decimal'" in warning and "price does not resolve" in warning


def test_a_name_defined_after_the_first_call_is_checked_from_then_on(client):
    notebook = {"__name__": "notebook"}
    exec("def cell(x: 'Later'): return x", notebook)
    app.function(notebook["cell"])
    assert repr(client.call("cell", 1)) == "1"
    notebook["Later"] = float
    assert repr(client.call("cell", 1)) == "1.0"


def scale(factor: float, step: Step) -> float:
    """Scale a step."""
    return factor * step.rate


class Scaler:
    def __call__(self, step: Step) -> float:
        return step.rate

    def method(self, step: Step) -> float:
        return step.rate


def wrapped_in_another_module(function):
    module = {"functools": functools, "function": function}
    exec("@functools.wraps(function)\ndef wrapper(*args, **kwargs): return function(*args, **kwargs)", module)
    return module["wrapper"]


@pytest.mark.parametrize(
    "function",
    [functools.partial(scale, 1), Scaler(), Scaler().method, wrapped_in_another_module(Scaler().method)],
    ids=["partial", "instance", "method", "wraps"],
)
def test_any_callable_has_its_signature(client, function):
    app.function("any", override=True)(function)
    assert repr(client.call("any", {"rate": 2})) == "2.0"
    with pytest.raises(BadArgument, match=r"^any\(step: Step\) -> float: expected Step, got int"):
        client.call("any", 2)


def test_a_declared_signature_wins(client):
    def declared(*args):
        return args

    parameter = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY, annotation=float)
    declared.__signature__ = inspect.Signature([parameter])
    app.function(declared)
    assert repr(client.call("declared", 1)) == "(1.0,)"


def test_a_callable_with_no_readable_signature_takes_anything(client):
    app.function("max")(max)
    assert client.call("max", [], default="none") == "none"


if sys.version_info >= (3, 11):

    class Style(TypedDict):
        width: float
        color: typing.NotRequired[str]

    def test_unpacked_keywords_are_parameters(client):
        @app.function
        def draw(**style: typing.Unpack[Style]):
            return style

        assert repr(client.call("draw", width=1)) == "{'width': 1.0}"
        with pytest.raises(BadArgument, match=r'draw\(\*, width: float, color: str = ...\): missing .* "width"'):
            client.call("draw", color="red")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is new in Python 3.12")
def test_type_statements(client):
    module = {"__name__": "aliases"}
    exec("type Nested[T] = T | list[Nested[T]]\ndef aliased(x: 'Nested[float]'): return x", module)
    app.function(module["aliased"])
    assert repr(client.call("aliased", [1, [2]])) == "[1.0, [2.0]]"


def test_a_description_has_what_a_client_needs():
    assert Signature(add, "math.add").describe() == pb.FunctionInfo(
        name="math.add",
        doc="Add two numbers.\n\nOr one to a number.",
        parameters=[
            pb.Parameter(name="a", annotation="int"),
            pb.Parameter(name="b", annotation="int", default_text="1", default_value={"int64": 1}),
        ],
        returns="int",
    )
    kinds = [pb.ParameterKind.Name(each.kind) for each in Signature(every_kind, "f").describe().parameters]
    assert [kind.removeprefix("PARAMETER_KIND_") for kind in kinds] == [
        "POSITIONAL_ONLY", "UNSPECIFIED", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD",
    ]  # fmt: skip
    assert Signature(Job, "Job").describe().doc == "Steps to run."
    assert Signature(functools.partial(scale, 1), "f").describe().doc == "Scale a step."


@pytest.mark.parametrize("default", [np.zeros((100, 100)), "x" * 10_000, 2**70, "\ud800", object()], ids=range(5))
def test_an_awkward_default_is_described_briefly_and_not_sent(default):
    (parameter,) = Signature(lambda x=default: x, "f").describe().parameters
    assert 0 < len(parameter.default_text) < 80
    assert not parameter.HasField("default_value")
