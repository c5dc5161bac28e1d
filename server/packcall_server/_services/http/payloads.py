"""Values pass through the codec, so that they arrive over HTTP as they would over gRPC, and under the same limits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from packcall._values import buffers, dtypes
from packcall._values.decode import Decoder, Filled, Importer, Span, ValueLimits
from packcall._values.encode import Encoder, Exporter
from packcall._values.problems import ValueProblem, type_name
from packcall._values.survey import find_segments
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

NEEDS_A_CLIENT = "it would stay on the server, behind a ref, and only a packcall client can hold one"

_ARRIVE_UNCHANGED = frozenset((type(None), bool, int, float, str, bytes))


def as_arguments(args: list[Any], kwargs: dict[str, Any], importer: Importer) -> tuple[list[Any], dict[str, Any]]:
    encoder = Encoder(Payload())
    encoder.add_arguments(args, kwargs)
    return _decoder(encoder, importer).arguments()


def as_received(result: Any, root: str, exporter: Exporter) -> Any:
    if type(result) in _ARRIVE_UNCHANGED:
        return result
    encoder = Encoder(Payload(), _NoRefs(exporter))
    encoder.add(result, root)
    return _decoder(encoder, _OWN_RESULTS).only_value(root)


def _decoder(encoder: Encoder, importer: Importer) -> Decoder:
    filled: dict[Span, Filled] = {}
    if encoder.body_size:
        spans, binary_spans, _ = find_segments(encoder.payload, None)
        for (begin, end), part in zip(sorted(spans), encoder.parts, strict=True):
            allocate = buffers.BytesBuffer if (begin, end) in binary_spans else buffers.allocate
            filled[begin, end] = target = allocate(end - begin)
            if isinstance(part, np.ndarray):
                np.ndarray(part.shape, dtypes.native(part.dtype), target.data)[...] = part
            else:
                target.data[:] = part
    return Decoder(encoder.payload, filled, importer)


class _NoRefs(Exporter):
    """The call has no lease, so its own exporter refuses what belongs behind a ref, but with advice for gRPC."""

    def __init__(self, exporter: Exporter) -> None:
        self._exporter = exporter

    def export_owned(self, value: object, message: pb.Value) -> bool:
        try:
            return self._exporter.export_owned(value, message)
        except ValueProblem:
            raise ValueProblem(f"cannot send {type_name(value)} over HTTP", NEEDS_A_CLIENT) from None

    def export_callable(self, value: Callable[..., Any], message: pb.Value) -> bool:
        raise ValueProblem("cannot send a function over HTTP", NEEDS_A_CLIENT)


class _OwnResults(Importer):
    limits = ValueLimits(max_values=sys.maxsize)


_OWN_RESULTS = _OwnResults()
