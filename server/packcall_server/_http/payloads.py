"""Values pass through the codec, so that they arrive over HTTP as they would over gRPC, and under the same limits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from packcall._errors import BadArgument
from packcall._values.decode import Importer
from packcall._values.encode import Encoder, Exporter
from packcall._values.problems import ValueProblem, quoted, type_name
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload
from packcall_server._context import running_call
from packcall_server._dispatch.call import Call
from packcall_server._formats import codec
from packcall_server._formats.json_values import PLAIN

_NEEDS_A_CLIENT = "it would stay on the server, behind a ref, and only a packcall client can hold one"

# These arrive as they are, so a small call is spared the codec.
_SCALARS = PLAIN | {str, bytes}


def refuse_objects(call: Call) -> None:
    if call.callee.makes_ref:
        raise BadArgument(f"{quoted(call.callee.label)} makes an object: {_NEEDS_A_CLIENT}")


def as_arguments(args: list[Any], kwargs: dict[str, Any], importer: Importer) -> tuple[list[Any], dict[str, Any]]:
    values = (*args, *kwargs.values())
    if len(values) <= importer.limits.max_values and PLAIN.issuperset(map(type, values)) and "".join(kwargs).isascii():
        return args, kwargs
    encoder = Encoder(Payload(), columns=True)
    encoder.add_arguments(args, kwargs)
    return codec.decoder_of(encoder.payload, encoder.parts, importer).arguments()


class ReceivedReply:
    """A Reply that keeps what `write` makes of the value as a client would receive it, and so borrows nothing."""

    body_size = 0
    written: Any = None

    def __init__(self, exporter: Exporter, write: Callable[[Any], Any]) -> None:
        self._exporter = exporter
        self._write = write

    def add(self, value: Any, root: str) -> None:
        if type(value) in _SCALARS:
            self.written = self._write(value)
            return
        encoder = Encoder(Payload(), _NoRefs(self._exporter), columns=True)
        encoder.add(value, root)
        # A broadcast or repeated array is far larger as a copy. A job's result, which has no call, was counted already.
        call = running_call.get(None) if encoder.body_size else None
        with call.claim.copy_of_result(encoder.body_size) if isinstance(call, Call) else contextlib.nullcontext():
            received = codec.decoder_of(encoder.payload, encoder.parts, codec.Trusting()).only_value(root)
            self.written = self._write(received)

    def snapshot(self) -> None:
        pass


class _NoRefs(Exporter):
    """The call has no lease, so its own exporter refuses what belongs behind a ref, but with advice for gRPC."""

    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter

    def may_own(self, value: object) -> bool:
        return self._exporter.may_own(value)

    def export_owned(self, value: object, message: pb.Value) -> bool:
        try:
            return self._exporter.export_owned(value, message)
        except ValueProblem:
            raise ValueProblem(f"cannot send {type_name(value)} over HTTP", _NEEDS_A_CLIENT) from None

    def export_callable(self, value: Callable[..., Any], message: pb.Value) -> bool:
        raise ValueProblem("cannot send a function over HTTP", _NEEDS_A_CLIENT)
