"""Values as they would arrive at the other end of a call, without the journey."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from packcall._protocol.sink import Sink
from packcall._values import dtypes
from packcall._values.decode import Decoder, Importer, ValueLimits
from packcall._values.encode import NO_EXPORTS, Encoder, Exporter
from packcall.v1.exchange_pb2 import Payload


class _Trusting(Importer):
    limits = ValueLimits(max_values=sys.maxsize)


def decoder_of(encoder: Encoder, importer: Importer) -> Decoder:
    if not encoder.body_size:
        return Decoder(encoder.payload, {}, importer)
    encoder.payload.body_size = encoder.body_size
    sink = Sink(encoder.payload)
    sink.plan()
    for part in encoder.parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part, dtypes.native(part.dtype)).reshape(-1).view(np.uint8)
        sink.append(memoryview(part))  # type: ignore[arg-type]
    return sink.decoder(importer)


def as_received(value: Any, root: str = "value", exporter: Exporter = NO_EXPORTS) -> Any:
    encoder = Encoder(Payload(), exporter)
    encoder.add(value, root)
    return decoder_of(encoder, _Trusting()).only_value(root)
