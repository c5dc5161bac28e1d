"""A call that works on a decorated function works through the server."""

import functools
import json

import numpy as np
import pytest

from packcall import BadArgument, RemoteError

TABLE = {"tea": 2.5}


def price(table: dict, key: str, count: float = 1.0) -> dict:
    return {"total": repr(count), "each": table[key]}


def named(function):
    @functools.wraps(function)
    def wrapper(item, count=1.0):
        return function(TABLE, item, count)

    return wrapper


def first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(TABLE, *args, **kwargs)

    return wrapper


def by_keyword(function):
    @functools.wraps(function)
    async def wrapper(**kwargs):
        result = function(table=TABLE, **kwargs)
        return result

    return wrapper


def into_kwargs(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.setdefault("table", TABLE)
        kwargs.pop("verbose", None)
        return function(*args, **kwargs)

    return wrapper


def into_args(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        args = (TABLE, *args)
        return function(*args, **kwargs)

    return wrapper


def with_retries(function):
    @functools.wraps(function)
    def wrapper(*args, retries: int = 3, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def as_json(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return json.dumps(result)

    return wrapper


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (named(price), ["tea", 2], {}),
        (named(price), [], {"item": "tea", "count": 2}),
        (first(price), ["tea", 2], {}),
        (by_keyword(price), [], {"key": "tea", "count": 2}),
        (into_kwargs(price), [], {"key": "tea", "count": 2, "verbose": True}),
        (into_args(price), ["tea", 2.0], {}),
        (with_retries(first(price)), ["tea", 2], {"retries": 1}),
        (functools.partial(first(price), "tea"), [2], {}),
    ],
)
def test_a_decorator_may_supply_or_take_arguments(app, client, function, args, kwargs):
    app.function("f")(function)
    assert client.call("f", *args, **kwargs) == {"total": "2.0", "each": 2.5}


def test_what_is_left_of_the_signature_is_still_checked(app, client):
    app.function("f")(with_retries(first(price)))
    with pytest.raises(BadArgument) as caught:
        client.call("f", "tea", retries="many")
    assert str(caught.value).startswith("f(key: str, count: float = 1.0, *, retries: int = 3) -> dict: expected int")


def test_a_decorator_may_change_the_result(app, client):
    def as_list(function):
        @functools.wraps(function)
        def wrapper():
            return function().tolist()

        return wrapper

    @app.function
    @as_list
    def ones() -> np.ndarray:
        return np.ones(1)

    @app.function
    @with_retries
    def wrong() -> int:
        return "one"

    app.function("f")(as_json(price))
    assert client.call("f", TABLE, "tea") == as_json(price)(TABLE, "tea")
    assert repr(client.call("ones")) == "[1.0]"
    with pytest.raises(RemoteError, match="expected int, got str at result"):
        client.call("wrong")


def test_methods_and_constructors_may_be_decorated(app, client):
    def with_table(method):
        @functools.wraps(method)
        def wrapper(self, *args):
            return method(self, TABLE, *args)

        return wrapper

    @app.object
    class Shop:
        @with_table
        def __init__(self, table: dict, markup: float):
            self.markup = markup

        @with_table
        def price(self, table: dict, key: str) -> float:
            return table[key] * self.markup

    assert client.call("Shop", 2).price("tea") == 5
