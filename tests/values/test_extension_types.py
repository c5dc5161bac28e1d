"""Users' own types, carried by value."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest

import packcall
from packcall import Extension, UnsupportedValue, register_type
from packcall._values import extensions

# Another process, so that the two ends can know different types.
SERVER = """
import decimal, fractions
import packcall
from packcall_server import Registry

packcall.register_type("fraction", fractions.Fraction, str, fractions.Fraction)
packcall.register_type("decimal", decimal.Decimal, str, decimal.Decimal)
app = Registry()
app.function("echo")(lambda value: value)
app.function("repr")(lambda value: repr(value))
app.function("price")(lambda: decimal.Decimal("1.50"))
"""


@dataclasses.dataclass
class Pose:
    position: np.ndarray
    scale: object


@pytest.fixture(autouse=True)
def types(monkeypatch):
    monkeypatch.setattr(extensions, "by_name", {})
    monkeypatch.setattr(extensions, "_by_class", {})
    register_type("fraction", Fraction, str, Fraction)
    register_type("geometry.Pose", Pose, lambda pose: (pose.position, pose.scale), lambda packed: Pose(*packed))


@pytest.fixture(params=["blocking", "asyncio"])
def call(request, app, client, aio_client):
    async def call_blocking(*args, **kwargs):
        return client.call(*args, **kwargs)

    app.function("echo")(lambda value: value)
    return call_blocking if request.param == "blocking" else aio_client.call


async def test_a_type_travels_as_other_values(app, call):
    @app.function
    def shrink(poses: list[Pose], by: Fraction) -> dict[Fraction, Pose]:
        return {pose.scale: Pose(pose.position, pose.scale / by) for pose in poses}

    position = np.arange(1 << 20, dtype=np.float32)
    ((key, pose),) = (await call("shrink", [Pose(position, Fraction(1, 2))], by=Fraction(3))).items()
    assert (type(key), key, type(pose), pose.scale) == (Fraction, Fraction(1, 2), Pose, Fraction(1, 6))
    assert np.array_equal(pose.position, position)
    with pytest.raises(packcall.BadArgument, match=r'expected Fraction, got float at kwargs\["by"\]'):
        await call("shrink", [], by=3.0)


def test_a_type_travels_in_items_callbacks_and_refs(app, client):
    @app.function
    def doubles(value, double):
        yield double(value)

    with client.put(Fraction(1, 3)) as ref:
        assert repr(ref.fetch()) == "Fraction(1, 3)"
        assert repr(list(client.call("doubles", ref, lambda value: value * 2))) == "[Fraction(2, 3)]"


async def test_a_registration_covers_subclasses(call):
    assert type(await call("echo", type("Mine", (Fraction,), {})(1, 2))) is Fraction


def test_an_unknown_name_is_opaque_and_can_be_sent_on(serve_process, tmp_path):
    (tmp_path / "other.py").write_text(SERVER)
    with packcall.connect(serve_process(tmp_path / "other.py").address) as client:
        pose = Pose(np.zeros(1), Fraction(1, 2))
        assert client.call("repr", pose) == "Extension(name='geometry.Pose', value=(array([0.]), Fraction(1, 2)))"
        assert repr(client.call("echo", pose)) == repr(pose)

        price = client.call("price")
        assert price == Extension("decimal", "1.50")
        assert client.call("repr", price) == "Decimal('1.50')"
        assert client.call("echo", Extension("os.system", "true")) == Extension("os.system", "true")


async def test_a_failure_to_pack_or_unpack_names_the_type_and_the_place(call):
    class Broken:
        pass

    register_type("broken", Broken, lambda value: 1 / 0, Broken)
    with pytest.raises(
        UnsupportedValue, match=r"cannot pack \S*Broken as 'broken' \(ZeroDivisionError.* args\[0\]\[1\]"
    ):
        await call("echo", [0, Broken()])
    with pytest.raises(UnsupportedValue, match=r'cannot unpack a "fraction" \(ValueError.* at args\[0\]\["a"\]'):
        await call("echo", {"a": Extension("fraction", "half")})
    with pytest.raises(UnsupportedValue, match=r"cannot send range at args\[0\]\[1\]"):
        await call("echo", Pose(np.zeros(1), range(1)))
    with pytest.raises(UnsupportedValue, match="cannot send an Extension whose name is int"):
        await call("echo", Extension(1, 2))
    assert await call("echo", Fraction(1, 2)) == Fraction(1, 2)


async def test_a_registered_value_that_contains_itself_is_refused(call):
    pose = Pose(np.zeros(1), None)
    pose.scale = pose
    with pytest.raises(UnsupportedValue, match=r"cannot send \S*Pose that contains itself at args\[0\]\[1\]; break"):
        await call("echo", pose)


def test_registration_refuses_what_would_be_ambiguous():
    with pytest.raises(ValueError, match="the type name 'fraction' is already registered, for Fraction"):
        register_type("fraction", Pose, str, str)
    with pytest.raises(TypeError, match="a class that packcall does not carry itself"):
        register_type("int", int, str, int)
    with pytest.raises(TypeError, match="a class that packcall does not carry itself"):
        register_type("engine", packcall.Engine, str, packcall.Engine)
    with pytest.raises(ValueError, match="needs a name"):
        register_type("", Pose, str, str)


async def test_a_class_defined_again_takes_its_name_over(call):
    for _ in range(2):

        class Cell:
            pass

        register_type("cell", Cell, lambda cell: None, lambda packed, cls=Cell: cls())
    assert type(await call("echo", Cell())) is Cell
