"""Values as they would arrive at the other end of a call, without the journey."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from packcall._protocol.sink import Sink
from packcall._values.decode import Decoder, Importer, ValueLimits
from packcall._values.elements import as_bytes
from packcall._values.encode import NO_EXPORTS, Encoder, Exporter, Part
from packcall.v1.exchange_pb2 import Payload


class Trusting(Importer):
    """For what the server encoded itself."""

    limits = ValueLimits(max_values=sys.maxsize)


def decoder_of(payload: Payload, parts: Sequence[Part], importer: Importer) -> Decoder:
    """It has copies of `parts`, which are an Encoder's. This sets the payload's `body_size`."""
    if not parts:
        return Decoder(payload, {}, importer)
    payload.body_size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    sink = Sink(payload)
    sink.plan()
    for part in parts:
        sink.append(as_bytes(part).data)
    return sink.decoder(importer)


def as_received(value: Any, root: str = "value", exporter: Exporter = NO_EXPORTS) -> Any:
    encoder = Encoder(Payload(), exporter, columns=True)
    encoder.add(value, root)
    return decoder_of(encoder.payload, encoder.parts, Trusting()).only_value(root)
