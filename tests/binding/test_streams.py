"""Annotations of parameters that take a stream."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest

from packcall import BadArgument
from packcall_server._binding import IncomingStream, Signature, TensorSpec

STREAMS = [Iterator, Iterable, AsyncIterator, AsyncIterable]


class Arriving(IncomingStream):
    def __init__(self, *items):
        self.unread = list(items)

    def __next__(self):
        if not self.unread:
            raise StopIteration
        return self.unread.pop(0)

    async def __anext__(self):
        if not self.unread:
            raise StopAsyncIteration
        return self.unread.pop(0)


@dataclass
class Point:
    x: float


def bound(annotation, value, **options):
    def f(items: annotation): ...

    return Signature(f, "f", **options).bind([value], {})[0][0]


def read_async(stream):
    async def read():
        return [item async for item in stream]

    return asyncio.run(read())


@pytest.mark.parametrize("form", STREAMS)
@pytest.mark.parametrize("read", [list, read_async])
def test_each_item_is_converted(form, read):
    assert read(bound(form[Point], Arriving({"x": 1}, {"x": 2.5}))) == [Point(1.0), Point(2.5)]


def test_an_item_is_read_and_checked_only_when_it_is_asked_for():
    source = Arriving(1, "two", 3)
    stream = bound(Iterator[int] | None, source)
    assert source.unread == [1, "two", 3]
    assert next(stream) == 1
    with pytest.raises(BadArgument, match=r"^f\(items: .*\): expected int, got str at args\[0\]\[1\]$"):
        next(stream)
    assert source.unread == [3]


@pytest.mark.parametrize("form", STREAMS)
def test_a_list_stands_for_a_stream(passed, form):
    read = read_async if form in (AsyncIterator, AsyncIterable) else list
    assert repr(read(passed(form[float], [1, 2]))) == "[1.0, 2.0]"
    with pytest.raises(BadArgument, match=r"expected float, got str at args\[0\]\[1\]"):
        passed(form[float], [1, "2"])
    with pytest.raises(BadArgument, match="got str"):
        passed(form[str], "text")


@pytest.mark.parametrize("annotation", [list[int], Sequence[int], list[int] | None, set[int], np.ndarray, int, Point])
def test_any_other_annotation_refuses_a_stream(annotation):
    with pytest.raises(BadArgument, match=r"got a stream at args\[0\]; send a list, or annotate the parameter as an"):
        bound(annotation, Arriving(1))


def test_items_may_differ_in_a_dimension_that_no_argument_settles():
    row = Annotated[np.ndarray, TensorSpec(None, ("n",))]

    def f(rows: Iterator[row], like: row | None = None): ...

    (free,), _ = Signature(f, "f").bind([Arriving([1], [1, 2])], {})
    assert [len(each) for each in free] == [1, 2]
    (held, _), _ = Signature(f, "f").bind([Arriving([1], [1, 2]), [0]], {})
    with pytest.raises(BadArgument, match='"n" is already 1'):
        list(held)


def test_tensors_option_reaches_the_items(torch):
    assert type(next(bound(object, Arriving(np.ones(2)), tensors="torch"))) is torch.Tensor
