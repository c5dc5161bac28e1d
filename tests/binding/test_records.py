"""An instance of a dataclass or a pydantic model is never rebuilt into another value."""

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest

from packcall import BadArgument, RemoteError


@dataclass
class Scaled:
    pixels: np.ndarray

    def __post_init__(self):
        self.pixels = self.pixels / 2


@dataclass
class ScaledInPlace:
    pixels: np.ndarray

    def __post_init__(self):
        self.pixels /= 2


@dataclass(init=False)
class OwnConstructor:
    pixels: np.ndarray

    def __init__(self, pixels):
        self.pixels = pixels / 2


@dataclass
class Setter:
    pixels: np.ndarray

    def __setattr__(self, name, value):
        vars(self)[name] = value / 2


@dataclass
class Counted:
    size: float
    uses: int = field(init=False, default=0)

    def __post_init__(self):
        if self.size < 0:
            raise ValueError("negative")
        self.size = min(self.size, 10)


CHANGED = 'would change the field "{}" of the instance'


@pytest.mark.parametrize("cls", [Scaled, ScaledInPlace, OwnConstructor, Setter])
def test_a_constructor_that_changes_a_field_runs_on_a_dict_and_refuses_an_instance(client, passed, cls):
    assert passed(cls, {"pixels": np.array([8.0])}).pixels.tolist() == [4]
    for annotation, value in [(cls, cls(np.array([8.0]))), (list[cls | None], [cls(np.array([8.0]))])]:
        with pytest.raises(BadArgument, match=CHANGED.format("pixels")):
            passed(annotation, value)
        with pytest.raises(BadArgument, match=CHANGED.format("pixels")):
            passed(annotation, client.put(value))


def test_a_union_does_not_pass_such_an_instance_to_another_class(passed):
    Plain = dataclasses.make_dataclass("Plain", [("pixels", np.ndarray)])
    for union in (Scaled | Plain, Plain | Scaled):
        with pytest.raises(BadArgument, match=r"would change|cannot tell"):
            passed(union, Scaled(np.array([8.0])))


def test_an_instance_that_its_constructor_gives_again_passes(passed):
    assert passed(Counted, Counted(20)) == Counted(10.0)
    assert np.isnan(passed(Counted, Counted(float("nan"))).size)
    assert passed(Any, Counted(1)) == {"size": 1, "uses": 0}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("uses", 5, CHANGED.format("uses")), ("size", 99, CHANGED.format("size")), ("size", -1, "ValueError: negative")],
)
def test_no_caller_gets_past_the_constructor(passed, name, value, message):
    changed = Counted(1)
    setattr(changed, name, value)
    with pytest.raises(BadArgument, match=message):
        passed(Counted, changed)


@pytest.fixture
def pydantic():
    return pytest.importorskip("pydantic", "2.11")


@pytest.fixture
def Prompt(pydantic):
    class Prompt(pydantic.BaseModel):
        text: str = pydantic.Field(alias="promptText")
        steps: int = pydantic.Field(20, gt=0)
        scale: float = 1
        seed: int = None

    return Prompt


def test_a_model_is_validated_by_its_own_rules(app, client, passed, Prompt):
    cat = Prompt(promptText="a cat")
    for sent in (cat, {"promptText": "a cat"}, {"text": "a cat", "steps": "20"}, client.put(cat)):
        assert passed(Prompt, sent) == cat
    with pytest.raises(BadArgument, match=r'not a valid Prompt: .* greater than 0 at args\[0\]\[0\]\["steps"\]'):
        passed(list[Prompt], [{"text": "", "steps": 0}])
    with pytest.raises(BadArgument, match="greater than 0"):
        passed(Prompt, Prompt.model_construct(text="", steps=-1))
    with pytest.raises(BadArgument, match="expected Prompt, got int"):
        passed(Prompt, 3)

    @app.function
    def make(value: Any) -> Prompt:
        return value or cat

    assert client.call("make", None) == {"text": "a cat", "steps": 20, "scale": 1, "seed": None}
    with pytest.raises(RemoteError, match="Field required"):
        client.call("make", {"steps": 1})


def test_a_validator_that_changes_a_field_refuses_an_instance_at_any_depth(passed, pydantic):
    class Price(pydantic.BaseModel):
        cents: int
        to_cents = pydantic.field_validator("cents")(lambda euros: 100 * euros)

    class Order(pydantic.BaseModel):
        prices: list[Price]

    assert passed(Order, {"prices": [{"cents": 2}]}).prices[0].cents == 200
    for sent in ({"prices": [Price(cents=2)]}, Order(prices=[Price(cents=2)])):
        with pytest.raises(BadArgument, match="would change the field"):
            passed(Order, sent)


def test_the_fields_of_a_model_get_what_the_wire_lacks(passed, pydantic, torch):
    class Mode(enum.Enum):
        FAST = "fast"

    @dataclasses.dataclass
    class Box:
        side: float

    class Inner(pydantic.BaseModel, arbitrary_types_allowed=True, strict=True):
        x: torch.Tensor
        mode: Mode
        box: Box

    class Outer(pydantic.BaseModel):
        inner: list[Inner]

    [got] = passed(Outer, Outer(inner=[Inner(x=torch.ones(1), mode=Mode.FAST, box=Box(1.0))])).inner
    assert (type(got.x), got.mode, got.box) == (torch.Tensor, Mode.FAST, Box(1.0))
    Names = pydantic.RootModel[list[str]]
    assert passed(Names, Names(["a"])) == Names(["a"])
