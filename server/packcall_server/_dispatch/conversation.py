"""What a way in gives dispatch so that it can read a call's arguments and answer it."""

from __future__ import annotations

import abc
import concurrent.futures
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from packcall._errors import PackcallError, UnsupportedValue
from packcall._protocol.sink import Sink
from packcall._values.decode import Importer
from packcall._values.encode import Exporter
from packcall.v1.exchange_pb2 import Timings
from packcall.v1.value_pb2 import NamedVersion
from packcall_server._refs.exporter import ResultExporter

if TYPE_CHECKING:
    from packcall_server._dispatch.streams import Inbox

# Resolves to an error instead of raising it, since an error in a future would be tied into a cycle.
Signal = concurrent.futures.Future[PackcallError | None]


class Reply(Protocol):
    """A message being filled with results."""

    # The bytes that it still borrows from them.
    body_size: int

    def add(self, value: Any, root: str) -> None:
        """Raise a PackcallError for a value that cannot be sent."""

    def snapshot(self) -> None:
        """Copy what it borrows."""


class Conversation(abc.ABC):
    """Its methods are called on the function's thread. One with one message each way needs the first three."""

    # Whether it can carry generators and callbacks.
    is_duplex = False
    # Whether the arguments are worth decoding away from an event loop.
    is_large = False
    # The named values that the call ran on, for `seal` to report.
    versions: Sequence[NamedVersion] = ()

    @abc.abstractmethod
    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]: ...

    @abc.abstractmethod
    def new_reply(self, exporter: Exporter) -> Reply: ...

    @abc.abstractmethod
    def seal(self, reply: Any, timings: Timings) -> Any:
        """Finish the last reply. `Dispatcher.run` returns what this does."""

    def read_scalars(self, most: int) -> list[Any] | None:
        """The short way of `read_arguments`, for a few scalars by position."""
        return None

    def seal_scalar(self, value: Any) -> Any:
        """The short way of `new_reply`, `add` and `seal`, or None."""
        return None

    def read_each(self, importer: Importer) -> Iterator[tuple[list[Any], bool]]:
        """The arguments of each call of a map, and whether it is the last."""
        raise needs_exchange("map")

    def call_later(self, seconds: float, action: Callable[[], None]) -> None:
        """Run `action` on the server's loop."""
        raise needs_exchange("map")

    def begin_iteration(self) -> None:
        raise needs_exchange("a generator's items")

    def await_credit(self) -> Signal | None:
        """Here and in `send_items`, None says to go on at once."""
        raise needs_exchange("a generator's items")

    def send_scalar(self, value: Any) -> bool:
        """The short way of `send_items`, if it can be taken."""
        return False

    def send_items(self, reply: Any, exporter: ResultExporter, cut_short: bool = False) -> Signal | None:
        raise needs_exchange("a generator's items")

    def call_back(
        self, callback: int, args: Sequence[Any], kwargs: Mapping[str, Any], exporter: ResultExporter, token: str
    ) -> concurrent.futures.Future[Sink | PackcallError]:
        """Resolves to the payload that the callback returned, or to what it failed with."""
        raise needs_exchange("a callback")

    def open_stream(self, stream: int) -> Inbox:
        raise needs_exchange("a stream")

    def report(self, fields: dict[str, Any]) -> None:  # noqa: B027
        """From any thread. It must not wait."""

    def attend(self, signal: concurrent.futures.Future[Any], seconds: float) -> bool:
        """Wait so long for the caller, and return whether the signal is done. If not, others see to it."""
        return bool(seconds and concurrent.futures.wait([signal], seconds).done)


def pending() -> concurrent.futures.Future[Any]:
    """A future that only we complete: cancelling an `await` on it must not."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future


def needs_exchange(what: str) -> UnsupportedValue:
    return UnsupportedValue(f"a single message cannot carry {what}; use packcall.v1.PackcallService/Exchange")
