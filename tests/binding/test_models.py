"""Pydantic decides about its own models: what is valid, what was set, and what goes out."""

import copy
import dataclasses
import datetime as dt
import enum
import pickle
import uuid
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypedDict, TypeVar

import numpy as np
import pytest

from packcall import BadArgument, RemoteError

pydantic = pytest.importorskip("pydantic", "2.11")
BaseModel, Field = pydantic.BaseModel, pydantic.Field


class User(BaseModel):
    name: str
    password: str = Field("", exclude=True)


class StoredUser(User):
    key: str = "secret"


class Team(BaseModel):
    owner: User


@dataclasses.dataclass
class Session:
    owner: User


@dataclasses.dataclass
class Folder:
    first: "File | None"
    owner: User


@dataclasses.dataclass
class File:
    folder: Folder


class Reply(TypedDict):
    owner: User


@pydantic.dataclasses.dataclass
class Login:
    name: str
    password: str = Field(exclude=True)


ADA, PUBLIC = StoredUser(name="ada", password="secret"), {"name": "ada"}


@pytest.fixture
def returned(app, client):
    def call(annotation, value, **options):
        def f() -> annotation:
            return value

        app.function("f", override=True)(f)
        return client.function("f").options(**options)()

    return call


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Any, [User(name="ada", password="secret")], [PUBLIC]),
        (Any, Login("ada", "secret"), PUBLIC),
        (User, ADA, PUBLIC),
        (BaseModel, User(name="ada", password="secret"), PUBLIC),
        (User, {"name": "ada", "password": "secret", "key": "secret"}, PUBLIC),
        (User | None, ADA, PUBLIC),
        (User | int, ADA, PUBLIC),
        (list[User], [ADA] * 20, [PUBLIC] * 20),
        (dict[str, User], {"owner": ADA}, {"owner": PUBLIC}),
        (Team, Team(owner=ADA), {"owner": PUBLIC}),
        (Session, Session(ADA), {"owner": PUBLIC}),
        (
            Folder,
            Folder(File(Folder(None, ADA)), ADA),
            {"first": {"folder": {"first": None, "owner": PUBLIC}}, "owner": PUBLIC},
        ),
        (Reply, {"owner": ADA}, {"owner": PUBLIC}),
    ],
)
def test_only_what_the_declared_class_serializes_goes_out(returned, annotation, value, expected):
    assert returned(annotation, value) == expected
    assert returned(annotation, value, keep=True).fetch() == expected


def test_a_served_dataclass_that_holds_a_model_is_returned_itself(app, returned):
    @app.object
    @dataclasses.dataclass
    class Visit:
        owner: User
        count: int = 0

        def bump(self):
            self.count += 1

    visit = Visit(User(name="ada"))
    returned(Visit, visit).bump()
    assert visit.count == 1


def test_an_argument_arrives_whole(passed):
    assert passed(User, User(name="ada", password="secret")).password == "secret"


def test_a_serialized_result_can_be_passed_back(returned, passed):
    class Event(BaseModel, extra="forbid", arbitrary_types_allowed=True):
        at: dt.datetime
        pixels: np.ndarray
        home: pydantic.AnyUrl
        note: str = ""

        @pydantic.field_serializer("at")
        def _as_text(self, at):
            return at.isoformat()

        @pydantic.computed_field
        def year(self) -> int:
            return self.at.year

    event = Event(at=dt.datetime(2030, 1, 2), pixels=np.ones(2), home="http://a.example/")
    result = returned(Event, event)
    assert (result["at"], result["year"], result["pixels"].tolist()) == ("2030-01-02T00:00:00", 2030, [1, 1])
    for again in (passed(Event, result), passed(Event, event)):
        assert (again.at, again.model_fields_set) == (event.at, {"at", "pixels", "home"})


def test_a_result_is_not_constructed_twice_and_is_saved_as_a_dict(returned, passed):
    class Price(BaseModel):
        cents: int
        to_cents = pydantic.field_validator("cents")(lambda euros: 100 * euros)

    result = returned(Price, Price(cents=2))
    for again in (result, result.copy(), copy.deepcopy(result)):
        with pytest.raises(BadArgument, match='would change the field "cents"'):
            passed(Price, again)
    assert type(pickle.loads(pickle.dumps(result))) is dict


def test_an_instance_is_not_decoded_twice(passed):
    class Upload(BaseModel):
        parts: list[pydantic.Base64Bytes]

    assert passed(Upload, {"parts": [b"YWJjZA=="]}).parts == [b"abcd"]
    with pytest.raises(BadArgument, match='would change the field "parts"'):
        passed(Upload, Upload(parts=[b"YWJjZA=="]))


def test_a_field_keeps_its_class_or_is_refused(passed):
    Question, Answer = (pydantic.create_model(name, text=str) for name in ("Question", "Answer"))
    Count = pydantic.create_model("Count", text=int)
    Yes, No = (pydantic.create_model(name, text=Literal[name]) for name in ("Yes", "No"))
    Chat = pydantic.create_model("Chat", turns=list[Question | Answer])
    Poll = pydantic.create_model("Poll", votes=list[Yes | No], note=Count | Question)

    with pytest.raises(BadArgument, match="cannot tell Question from Answer"):
        passed(Chat, Chat(turns=[Answer(text="a")]))
    with pytest.raises(BadArgument, match="cannot tell Question from Answer"):
        passed(Annotated[Question, pydantic.AfterValidator(copy.copy)] | Answer, Answer(text="a"))
    poll = Poll(votes=[No(text="No"), Yes(text="Yes")], note=Question(text="1"))
    assert passed(Poll, poll) == poll


def test_a_generic_model_is_returned_without_its_subscript(returned):
    T = TypeVar("T")

    class Page(BaseModel, Generic[T]):
        items: list[T]

    for page in (Page(items=[ADA]), Page[StoredUser](items=[ADA]), Page(items=[{"name": "ada", "key": "secret"}])):
        assert returned(Page[User], page) == {"items": [PUBLIC]}
    with pytest.raises(RemoteError, match="not a valid Page"):
        returned(Page[User], Page(items=[1]))
    with pytest.raises(RemoteError, match="expected BaseModel"):
        returned(BaseModel, 1)


class Patch(BaseModel):
    name: str = ""
    note: str | None = None
    seed: int = None
    tags: list[str] = Field(default_factory=list)


class Stamped(Patch):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    inner: dict[int, list[Patch]] = Field({})


def test_which_fields_were_set_is_kept_at_any_depth(client, passed):
    appended = Patch(name="")
    appended.tags.append("late")
    for model in (Patch(), Patch(note=None), appended, Stamped(), Stamped(inner={1: [Patch(note=None), appended]})):
        for sent in (model, client.put(model)):
            got = passed(type(model), sent)
            assert got == model
            assert got.model_dump(exclude_unset=True) == model.model_dump(exclude_unset=True)


def test_a_strict_model_takes_what_it_would_as_json(passed):
    class Mode(enum.Enum):
        FAST = "fast"

    class Booking(BaseModel, strict=True):
        start: dt.datetime
        size: tuple[int, int] = (0, 0)
        mode: Mode = Mode.FAST
        price: Decimal = Decimal(0)
        note: str = ""

    plain = {"start": "2030-01-31T12:00:00", "size": [1, 2], "mode": "fast", "price": Decimal("1.10")}
    assert passed(Booking, plain) == Booking(start=dt.datetime(2030, 1, 31, 12), size=(1, 2), price=Decimal("1.10"))
    for wrong in ({"size": ["1", 2]}, {"note": b"bytes"}, {"note": dt.date.min}):
        with pytest.raises(BadArgument, match="not a valid Booking"):
            passed(Booking, plain | wrong)


def test_a_field_gives_a_parameter_its_default_and_its_constraints(app, client):
    @app.function
    def save(
        first: int = 1,
        second: int = Field(2),
        /,
        name: str = Field(max_length=3),
        tags: list = Field(default_factory=list),  # noqa: B008
        *,
        steps: Annotated[int | None, Field(gt=0)] = None,
    ):
        tags.append(name)
        return first, second, tags, steps

    assert client.call("save", name="a") == (1, 2, ["a"], None)
    assert client.call("save", 3, 4, "b", steps=1) == (3, 4, ["b"], 1)
    for kwargs, message in [
        ({}, 'missing the argument "name"'),
        ({"name": "long"}, r'at most 3 .* at kwargs\["name"\]'),
        ({"name": "a", "steps": 0}, "greater than 0"),
    ]:
        with pytest.raises(BadArgument, match=message):
            client.call("save", **kwargs)


DOUBLED = Annotated[int, pydantic.AfterValidator(lambda number: 2 * number)]
WORDS = Annotated[list[str], pydantic.BeforeValidator(str.split), Field(max_length=2)]
UUID4 = uuid.UUID(int=7, version=4)
NOON = dt.datetime(2024, 5, 6, 12, tzinfo=dt.timezone.utc)


@pytest.mark.parametrize(
    ("annotation", "sent", "got", "wrong"),
    [
        (pydantic.PositiveInt, 1, 1, 0),
        (pydantic.PositiveInt | None, None, None, "1"),
        (list[pydantic.conint(lt=5)], [4] * 40, [4] * 40, [4] * 40 + [5]),
        (pydantic.constr(to_lower=True, pattern="^[aA]"), "Ab", "ab", "b"),
        (Annotated[int | None, pytest.importorskip("annotated_types").Gt(0)], None, None, 0),
        (pydantic.FiniteFloat, 1, 1.0, float("inf")),
        (pydantic.UUID4, str(UUID4), UUID4, uuid.UUID(int=1)),
        (pydantic.Base64Bytes, b"YWJjZA==", b"abcd", b"a"),
        (pydantic.Json[list[int]], "[1]", [1], '["a"]'),
        (Annotated[list[DOUBLED], Field(max_length=1)], [1], [2], [1, 2]),
        (Annotated[int | None, pydantic.AfterValidator(lambda number: number or 7)], None, 7, "a"),
        (Annotated[int | str, Field(union_mode="left_to_right")], "1", "1", 0.5),
        (list[DOUBLED | str], [1, "a"] * 20, [2, "a"] * 20, [0.5]),
        (list[DOUBLED | int], [1], [1], [0.5]),
        (WORDS, "a b", ["a", "b"], "a b c"),
        (pydantic.HttpUrl, "http://a.test", pydantic.HttpUrl("http://a.test"), "a"),
        (pydantic.SecretStr | None, "key", pydantic.SecretStr("key"), 1),
        (pydantic.SecretStr | str, "key", "key", 1),
        (pydantic.AwareDatetime, NOON, NOON, NOON.replace(tzinfo=None)),
    ],
)
def test_constraints_and_validators_hold_outside_a_model(passed, annotation, sent, got, wrong):
    assert repr(passed(annotation, sent)) == repr(got)
    with pytest.raises(BadArgument, match=r"at args\[0\]"):
        passed(annotation, wrong)


def test_a_validator_runs_once_and_not_on_a_result(passed, returned):
    @pydantic.dataclasses.dataclass
    class Order:
        count: DOUBLED

    order, count = passed(tuple[Order, DOUBLED], ({"count": 1}, 1))
    assert (order.count, count, returned(DOUBLED, 1), returned(WORDS, ["a"])) == (2, 2, 1, ["a"])
    with pytest.raises(RemoteError, match="greater than 0"):
        returned(pydantic.PositiveInt, 0)


def test_a_write_to_what_a_validator_made_does_not_land_in_the_stored_value(app, client):
    @app.function
    def replace_least(numbers: Annotated[list[int], pydantic.AfterValidator(sorted)]):
        numbers[0] = 9

    ref = client.put([3, 1, 2])
    with pytest.raises(RemoteError, match="which is unchanged"):
        client.call("replace_least", ref)
    assert ref.fetch() == [3, 1, 2]
