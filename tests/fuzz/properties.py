"""The properties, and sound streams to begin from."""

import ml_dtypes
import numpy as np
from google.protobuf.message import DecodeError

import packcall
from packcall._protocol import failures, framing
from packcall._protocol.receiver import Receiver, payload_of
from packcall._protocol.slots import SlotsInFlight
from packcall._protocol.source import Source
from packcall._values.decode import Importer
from packcall._values.encode import Encoder, Exporter
from packcall.v1.exchange_pb2 import Chunk, ExchangeRequest, ExchangeResponse

_BUDGET_BYTES = 4 << 20
_HAVE_PAYLOADS = {"call", "callback_call", "callback_return", "result", "items", "failure"}

SAMPLES = [
    [None, True, -1, 1 << 63, 0.5, 1j, "text", b"bytes", np.dtype("float16"), packcall.Engine("cuda:1")],
    [{"key": (1, [2]), (3, "4"): {}}, packcall.Extension("unknown", [1])],
    [np.arange(6, dtype=np.int16).reshape(2, 3), np.array(True), np.zeros((0, 3)), np.ones(5, ml_dtypes.int4)],
    [np.array(["a", "bc"]), np.array([b"a", b""]), np.array(["a", "é"], object), np.ones(2, ml_dtypes.bfloat16)],
]


def check_reader(frame):
    """The hand-written reader may pass a frame on to protobuf, but may never disagree with it."""
    if (fast := framing.read_chunk(frame)) is not None:
        for frame_class in (ExchangeRequest, ExchangeResponse):
            parsed = frame_class.FromString(frame)
            assert parsed.WhichOneof("frame") == "chunk"
            assert (parsed.chunk.segment.begin, parsed.chunk.segment.end, parsed.chunk.data) == (
                *fast[:2],
                bytes(fast[2]),
            )
    if (split := framing.split_first_chunk(frame)) is not None:
        header, (begin, end, data) = split
        for frame_class in (ExchangeRequest, ExchangeResponse):
            expected = _parsed(frame_class, header)
            if expected is not None:
                expected.first_chunk.MergeFrom(Chunk(segment={"begin": begin, "end": end}, data=bytes(data)))
            actual = _parsed(frame_class, frame)
            assert (actual is None) == (expected is None)
            assert actual is None or _known(actual) == _known(expected)


def _parsed(frame_class, frame):
    try:
        return frame_class.FromString(frame)
    except DecodeError:
        return None


def _known(message):
    message.DiscardUnknownFields()
    return message.SerializeToString(deterministic=True)


def check_stream(frames):
    """Either end raises nothing but a PackcallError."""
    for frame in frames:
        check_reader(frame)
    for frame_class in (ExchangeRequest, ExchangeResponse):
        try:
            receive(frame_class, frames)
        except packcall.PackcallError as error:
            str(error).encode(errors="backslashreplace")


class _Budget(Importer):
    def __init__(self):
        self._left = _BUDGET_BYTES

    def reserve(self, size):
        self._left -= size
        if self._left < 0:
            raise packcall.LimitExceeded("past the budget")


def receive(frame_class, frames):
    """Drive a Receiver as both ends do, and return what each whole payload holds."""
    receiver, delivered = Receiver(frame_class), []
    for frame in frames:
        kind, message = receiver.feed(frame)
        if kind in _HAVE_PAYLOADS:
            header, budget = message, _Budget()
            is_failure = kind == "failure"
            sink = receiver.expect(payload_of(kind, message), receiver.frame_size)
            budget.reserve(sink.decoded_size)
        elif kind != "chunk":
            continue
        if sink.unplanned:
            sink.plan()
        if receiver.first_chunk is not None and receiver.feed_first_chunk().unplanned:
            sink.plan()
        if not sink.missing:
            delivered.append(failures.read_failure(header, sink) if is_failure else sink.decoder(budget).arguments())
    return delivered


def frames_of(values, inline_bytes, joins_first=False):
    """A sound call with these arguments."""
    frame = ExchangeRequest()
    encoder = Encoder(frame.call.arguments, Exporter(), inline_bytes=inline_bytes)
    encoder.add_arguments(values, {})
    source = Source(encoder)
    return [data for data, _ in source.frames(frame.SerializeToString(), None, SlotsInFlight(), joins_first)]


def sound_streams():
    """Each sample as a call, with its bytes inline, in a body, and with its tree in a body too; and as a result."""
    for values in SAMPLES:
        for inline_bytes in (0, 1000):
            header, *chunks = frames_of(values, inline_bytes)
            yield [header, *chunks]
            payload = ExchangeRequest.FromString(header).call.arguments
            yield [ExchangeResponse(result={"payload": payload}).SerializeToString(), *chunks]
            tree = type(payload)(values=payload.values).SerializeToString()
            sizes = {"tree_size": len(tree), "body_size": payload.body_size}
            header = ExchangeRequest(call={"arguments": sizes}).SerializeToString()
            yield [header, framing.write_chunk(0, len(tree), [memoryview(tree)]), *chunks]
    for values in ([np.arange(5000, dtype=np.uint16)], [b"x" * 40], [b"x" * 40, "y" * 40]):
        [joined] = frames_of(values, 0, joins_first=True)
        yield [joined]
