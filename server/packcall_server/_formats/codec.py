"""Values as they would arrive at the other end of a call, without the journey."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from packcall._protocol.sink import Sink
from packcall._protocol.source import views_of
from packcall._values.decode import Decoder, Importer, ValueLimits
from packcall._values.encode import Encoder, Part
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
    for view in views_of(parts):
        sink.append(view)
    return sink.decoder(importer)


def as_received(value: Any) -> Any:
    encoder = Encoder(Payload(), columns=True)
    encoder.add(value, "value")
    return decoder_of(encoder.payload, encoder.parts, Trusting()).only_value("value")
