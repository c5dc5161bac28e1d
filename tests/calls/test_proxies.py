"""Calling a served object, and what `expose=` opens."""

import pytest

import packcall
from tests.calls.either import finished, got

pytestmark = pytest.mark.one_link


class Shelf:
    """It is its own iterator, as a reader often is."""

    def __init__(self, books: list[str]):
        self.books = books
        self.secret = "hidden"

    @property
    def weight(self) -> float:
        return len(self.books)

    def __call__(self, word: str, *, upper: bool = False) -> str:
        return word.upper() if upper else word

    def __len__(self) -> int:
        return len(self.books)

    def __getitem__(self, index: int | slice):
        return self.books[index]

    def __iter__(self) -> "Shelf":
        self._left = list(self.books)
        return self

    def __next__(self):
        if not self._left:
            raise StopIteration
        return self._left.pop(0)


@pytest.fixture
def exposed(app):
    app.object(expose=("books", "weight", "__len__", "__getitem__", "__iter__"))(Shelf)


async def test_a_proxy_is_callable_where_its_class_is(app, client):
    app.object(Shelf)
    app.object("Plain")(type("Plain", (), {}))
    shelf, plain = await got(client.call("Shelf", [])), await got(client.call("Plain"))
    assert await got(shelf("a", upper=True)) == "A"
    assert await finished(shelf.__call__.options(timeout=30).submit("b")) == "b"
    assert callable(shelf) and isinstance(shelf, packcall.Proxy) and not callable(plain)
    with pytest.raises(packcall.BadArgument, match=r"Shelf.__call__\(word: str"):
        await got(shelf(1))
    app.function("is_shelf")(lambda value: isinstance(value, Shelf))
    assert await got(client.call("is_shelf", shelf))


async def test_what_is_exposed_works_as_it_does_locally(client, exposed):
    shelf = await got(client.call("Shelf", ["a", "b", "c"]))
    assert (await got(shelf.books), repr(await got(shelf.weight))) == (["a", "b", "c"], "3.0")
    assert (await got(shelf.__len__()), await got(shelf[-1]), await got(shelf[1:])) == (3, "c", ["b", "c"])
    with pytest.raises(IndexError):
        await got(shelf[3])
    if isinstance(client, packcall.aio.Client):
        assert [book async for book in shelf] == ["a", "b", "c"]
    else:
        assert (len(shelf), list(shelf), "b" in shelf) == (3, ["a", "b", "c"], True)
    assert await got(client.call("Shelf", [])), "an empty one is true as well"
    assert dir(shelf) == ["books", "close", "weight"]


async def test_nothing_else_is_reachable_and_the_error_points_to_expose(app, client):
    app.object(expose="weight")(Shelf)
    shelf = await got(client.call("Shelf", ["a"]))
    for reach in (len, iter, lambda shelf: shelf[0], lambda shelf: shelf.secret):
        with pytest.raises((TypeError, AttributeError), match="expose="):
            reach(shelf)
    with pytest.raises(AttributeError):
        shelf.weight = 2
    # The server decides, whatever a client believes.
    for name in ("secret.get", "secret", "__len__", "__class__.get", "__init__", "__next__", "weight"):
        vars(shelf)["_methods"] = [name]
        with pytest.raises(packcall.FunctionNotFound):
            await got(packcall._remote.proxy._method(shelf, name)())


async def test_an_instance_of_a_subclass_exposes_the_same(app, client, exposed):
    app.function("make")(lambda: type("Tall", (Shelf,), {})(["a"]))
    assert await got((await got(client.call("make"))).books) == ["a"]


async def test_a_served_module_is_called_with_torch_tensors(app, client):
    torch = pytest.importorskip("torch")
    app.object(expose=("in_features",))(torch.nn.Linear)
    layer = await got(client.call("Linear", 2, 3))
    assert ((await got(layer(torch.ones(1, 2)))).shape, await got(layer.in_features)) == ((1, 3), 2)


@pytest.mark.parametrize("expose", [("_left",), ("__dict__",), ("__setitem__",), ("close",), ("a.b",), (1,)])
def test_only_public_attributes_and_the_three_methods_can_be_exposed(app, expose):
    with pytest.raises(ValueError, match="expose="):
        app.object(expose=expose)(Shelf)
