"""The properties, and sound streams to begin from."""

import ml_dtypes
import numpy as np
from google.protobuf.message import DecodeError

import packcall
from packcall._protocol import failures, framing
from packcall._protocol.client import ClientConnection
from packcall._protocol.connection import UNPLANNED
from packcall._protocol.framing import GrpcFraming
from packcall._protocol.lane import LaneFraming
from packcall._protocol.server import ServerConnection
from packcall._protocol.source import Source
from packcall._values.decode import Importer
from packcall._values.encode import Encoder, Exporter
from packcall.v1.exchange_pb2 import Chunk, ExchangeRequest, ExchangeResponse, Hello

_BUDGET_BYTES = 4 << 20
HELLO = Hello(protocol_version=1, replica="one")

SAMPLES = [
    [None, True, -1, 1 << 63, 0.5, 1j, "text", b"bytes", np.dtype("float16"), packcall.Engine("cuda:1")],
    [{"key": (1, [2]), (3, "4"): {}}, packcall.Extension("unknown", [1])],
    [np.arange(6, dtype=np.int16).reshape(2, 3), np.array(True), np.zeros((0, 3)), np.ones(5, ml_dtypes.int4)],
    [np.array(["a", "bc"]), np.array([b"a", b""]), np.array(["a", "é"], object), np.ones(2, ml_dtypes.bfloat16)],
    [[{"id": row, "name": "é" * row, "box": (0.5, row > 3), "gap": row % 2 or None} for row in range(24)]],
    [{-row: [b"x"] * (row % 3) for row in range(32)}, [np.ones((row % 3, 2), np.int8) for row in range(12)]],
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


def feed(connection, data):
    """Give a connection one gRPC message, or any bytes of a lane, and yield its events as they come."""
    if isinstance(connection.framing, GrpcFraming):
        connection.framing.receive(data)
        yield from iter(connection.next_event, None)
        return
    data = memoryview(data)
    while data:
        buffer = connection.framing.buffer(connection.sink)
        size = min(len(buffer), len(data))
        assert size, "the lane has no room to receive in"
        buffer[:size], data = data[:size], data[size:]
        del buffer
        connection.framing.filled(size)
        yield from iter(connection.next_event, None)


def drain(connection):
    """The messages that it has to send."""
    return [b"".join(message) for message in iter(connection.outgoing, None)]


def greeted_client(framing_class, joins_first=False):
    client = ClientConnection(framing_class(), "the server")
    hello = Hello(protocol_version=1, features=["first_chunk"] if joins_first else [])
    [greeting] = drain(ServerConnection(framing_class(), hello, 1))
    assert [kind for kind, _, _ in feed(client, greeting)] == ["hello"]
    return client


def receive(frame_class, pieces, framing_class=GrpcFraming):
    """Drive the end that reads such frames as its owner does, and return what each whole payload holds."""
    if frame_class is ExchangeRequest:
        connection = ServerConnection(framing_class(), HELLO, 1)
    else:
        connection = greeted_client(framing_class)
        connection.send_call(b"any")
        drain(connection)
    delivered = []
    for piece in pieces:
        for kind, message, sink in feed(connection, piece):
            if sink is None:
                continue
            budget = _Budget()
            budget.reserve(sink.decoded_size)
            if kind is UNPLANNED:
                sink.plan()
            elif not sink.missing:
                is_failure = kind == "failure"
                delivered.append(
                    failures.read_failure(message, sink) if is_failure else sink.decoder(budget).arguments()
                )
    return delivered


def check_lane(data, step):
    """Either end raises nothing but a PackcallError, and where the bytes are cut changes nothing."""
    for frame_class in (ExchangeRequest, ExchangeResponse):
        outcomes = []
        for pieces in ([data], [data[at : at + step] for at in range(0, len(data), step)]):
            try:
                outcomes.append(repr(receive(frame_class, pieces, LaneFraming)))
            except packcall.PackcallError as error:
                outcomes.append(repr(error))
        assert outcomes[0] == outcomes[1] or " at 0x" in outcomes[0]


def call_frame(values, inline_bytes):
    frame = ExchangeRequest()
    encoder = Encoder(frame.call.arguments, Exporter(), inline_bytes=inline_bytes, columns=True)
    encoder.add_arguments(values, {})
    source = Source(encoder)
    return frame.SerializeToString(), source


def frames_of(values, inline_bytes, joins_first=False, framing_class=GrpcFraming):
    """A sound call with these arguments."""
    client = greeted_client(framing_class, joins_first)
    client.send_call(*call_frame(values, inline_bytes))
    return drain(client)


def sound_lanes():
    for values in SAMPLES:
        for inline_bytes in (0, 1000):
            yield b"".join(frames_of(values, inline_bytes, framing_class=LaneFraming))
    yield b"".join(frames_of([np.arange(30_000, dtype=np.uint16), b"x" * 9000], 0, framing_class=LaneFraming))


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
