"""Streams as arguments. Each item is checked when the function asks for it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from typing import Any, NoReturn

from packcall._errors import BadArgument
from packcall._values.problems import ValueProblem
from packcall_server._binding.containers import Items
from packcall_server._binding.converter import Converter, Scope
from packcall_server._binding.description import Kind


class IncomingStream(Iterator[Any], AsyncIterator[Any]):
    """An argument whose items arrive while the function runs. It is read with `for` or with `async for`."""

    # As for `Signature.bind`, of the item that was read last.
    in_place: Collection[int] = ()

    def reserve(self, size: int) -> None:
        """Called with the bytes that converting an item is about to take. It may refuse."""

    def refuse(self, error: BadArgument) -> NoReturn:
        """The item that was read last does not fit the annotation. What this raises is raised in the function."""
        raise error


class CheckedStream(IncomingStream):
    def __init__(self, source: IncomingStream, item: Converter, scope: Scope) -> None:
        # What an error begins with, and its path to the stream. The signature knows better, and sets both.
        self.prefix, self.path = "", "stream"
        self._source = source
        self._item = item
        self._scope = scope
        self._count = 0

    def __next__(self) -> Any:
        return self._check(next(self._source))

    async def __anext__(self) -> Any:
        return self._check(await anext(self._source))

    def _check(self, item: Any) -> Any:
        self._count += 1
        if type(item) in self._item.passes:
            return item
        # A dimension that the other arguments have not settled may differ from item to item.
        scope = Scope(self._source.in_place, self._source.reserve)
        scope.sizes = self._scope.sizes
        try:
            return self._item.convert(item, scope)
        except ValueProblem as problem:
            problem.within(self._count - 1)
            what = problem.describe(self.path)
        self._source.refuse(BadArgument(self.prefix + what))


class _ListStream(IncomingStream):
    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    def __next__(self) -> Any:
        return next(self._items)

    async def __anext__(self) -> Any:
        for item in self._items:
            return item
        raise StopAsyncIteration


class Stream(Converter):
    """Iterator[T], Iterable[T], Generator[T, ...] and their async twins."""

    kind = Kind.STREAM

    def __init__(self, text: str, cls: type, item: Converter) -> None:
        super().__init__(text, cls, [item])
        self._item = item
        self._whole = Items(text, Iterable, item)

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, IncomingStream):
            return value if scope.is_result or self._item.accepts_anything else CheckedStream(value, self._item, scope)
        if self.cls is Iterable:  # A list is one already, and may be read twice.
            return self._whole.convert(value, scope)
        if isinstance(value, self.cls):
            return value
        if scope.exact or scope.is_result or not isinstance(value, list | tuple):
            raise self.mismatch(value)
        return _ListStream(self._whole.convert(value, scope))
