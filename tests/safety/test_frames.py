"""Any valid encoding of a chunk is accepted, and no invalid frame raises anything but a PackcallError."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packcall
from packcall._protocol import framing
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import ExchangeRequest
from tests.fuzz import properties
from tests.safety.peers import RawStream, call, payload, result, scripted_server, serialized, tensor

BODY = bytes(range(200))
ARRAYS = payload(tensor(130, segment=(70, 200)), tensor(70, segment=(0, 70)), body_size=200)
SOUND = list(properties.sound_streams())


def varint(number, width=0):
    digits = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1, 7 * width), 7)]
    return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])


def field(number, content, width=0, tag_width=0):
    if isinstance(content, int):
        return varint(number << 3, tag_width) + varint(content, width)
    return varint(number << 3 | 2, tag_width) + varint(len(content), width) + content


def span(begin, end):
    return field(1, field(1, begin) + field(2, end))


UNKNOWN = field(99, b"future") + field(98, 7)
ENCODINGS = {
    "usual": lambda b, e, data: framing.write_chunk(b, e, [memoryview(data)]),
    "protobuf's own": lambda b, e, data: serialized(
        ExchangeRequest(chunk={"segment": {"begin": b, "end": e}, "data": data})
    ),
    "data first": lambda b, e, data: field(1, field(2, data) + span(b, e)),
    "end first": lambda b, e, data: field(1, field(1, field(2, e) + field(1, b)) + field(2, data)),
    "padded lengths": lambda b, e, data: field(1, span(b, e) + field(2, data, 3), 4),
    "longest lengths": lambda b, e, data: field(1, span(b, e) + field(2, data, 5), 5),
    "padded numbers": lambda b, e, data: field(1, field(1, field(1, b, 10) + field(2, e, 10)) + field(2, data)),
    "padded tags": lambda b, e, data: field(1, span(b, e) + field(2, data, 0, 2), 0, 2),
    "unknown fields in the segment": lambda b, e, data: field(
        1, field(1, field(1, b) + UNKNOWN + field(2, e)) + field(2, data)
    ),
    "unknown fields after the data": lambda b, e, data: field(1, span(b, e) + field(2, data) + UNKNOWN),
    "unknown fields after the chunk": lambda b, e, data: field(1, span(b, e) + field(2, data)) + UNKNOWN,
    "data twice": lambda b, e, data: field(1, span(b, e) + field(2, bytes(len(data))) + field(2, data)),
    "segment twice": lambda b, e, data: field(1, span(b + 1, e + 1) + field(2, data) + span(b, e)),
    "chunk in two parts": lambda b, e, data: field(1, span(b, e)) + field(1, field(2, data)),
    "after another kind": lambda b, e, data: framing.HEARTBEAT + field(1, span(b, e) + field(2, data)),
}


def chunks(encoding, cuts):
    return [ENCODINGS[encoding](begin, end, BODY[begin:end]) for begin, end in itertools.pairwise(cuts)]


@pytest.mark.parametrize("cuts", [(0, 200), range(201), (0, 69, 71, 200)], ids=["whole", "bytes", "across segments"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_body_arrives_however_it_is_cut_and_encoded(encoding, cuts):
    frames = [serialized(call("f", ARRAYS)), *chunks(encoding, cuts)]
    assert properties.receive(ExchangeRequest, frames[:-1]) == []
    [(arrays, _)] = properties.receive(ExchangeRequest, frames)
    assert [bytes(array) for array in arrays] == [BODY[70:], BODY[:70]]
    with pytest.raises(packcall.ProtocolError, match="belongs to no body"):
        properties.receive(ExchangeRequest, [*frames, frames[-1]])


def test_a_real_server_and_a_real_client_read_them_all(app, server):
    received = []
    app.function("keep")(lambda *arrays: received.extend(map(bytes, arrays)))
    mixed = [chunks(encoding, (at, at + 1))[0] for at, encoding in zip(range(200), itertools.cycle(ENCODINGS))]
    with RawStream(server.address) as stream:
        stream.send(call("keep", ARRAYS), *mixed)
        assert stream.receive().HasField("result")
    assert received == [BODY[70:], BODY[:70]]
    answer = result(payload(tensor(200, segment=(0, 200)), body_size=200))
    with scripted_server(answer, *mixed) as address, packcall.connect(address) as client:
        assert bytes(client.call("anything")) == BODY


@given(st.integers(0, 1 << 62), st.sampled_from([1, 100, 127, 128, 16_383, 16_384, 1 << 20, 3 << 20]))
@settings(max_examples=40)
def test_the_writer_agrees_with_protobuf_and_the_reader_takes_it_without_a_copy(begin, size):
    frame = ENCODINGS["usual"](begin, begin + size, bytes(size))
    assert frame == ENCODINGS["protobuf's own"](begin, begin + size, bytes(size))
    assert framing.read_chunk(frame)[2].obj is frame


@st.composite
def damaged(draw, frames):
    frame = bytearray(draw(frames))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(frame)))
        removed = draw(st.sampled_from([1, 1, 1, 0, 2]))
        frame[at : at + removed] = draw(st.binary(min_size=1, max_size=1) | st.binary(max_size=3))
    return bytes(frame)


@given(damaged(st.sampled_from([frame for encoding in ENCODINGS for frame in chunks(encoding, (3, 9, 140))])))
@settings(max_examples=500)
def test_the_reader_never_disagrees_with_protobuf(frame):
    properties.check_reader(frame)


@given(st.data())
@settings(max_examples=400)
def test_a_damaged_stream_raises_only_our_errors(data):
    frames = list(data.draw(st.sampled_from(SOUND)))
    index = data.draw(st.integers(0, len(frames) - 1))
    frames[index] = data.draw(damaged(st.just(frames[index])))
    properties.check_stream(frames)


def test_the_undamaged_streams_are_sound():
    assert all(len(properties.receive(ExchangeRequest, frames)) == 1 for frames in SOUND[0::3] + SOUND[2::3])


SIZES = st.integers(-1, 9) | st.sampled_from([1 << 31, 1 << 32, 1 << 62, (1 << 63) - 1, -(1 << 63)])
SEGMENTS = st.builds(pb.Segment, begin=SIZES, end=SIZES)
DTYPES = st.builds(
    pb.DType,
    code=st.sampled_from([*pb.TypeCode.values(), 64, 65, 3, 999]),
    bits=st.sampled_from([0, 0, 0, 1, 2, 4, 8, 8, 16, 32, 64, 128]),
    storage=st.integers(0, 3),
    width=st.sampled_from([0, 1, 3, (1 << 29) - 1, 1 << 29, (1 << 31) - 1, (1 << 32) - 1]),
)
TENSOR_DATA = st.binary(max_size=8) | st.lists(st.sampled_from([bytes(4), b"\1\0\0\0a", b"\1\0\0\0\xff"])).map(b"".join)
TENSORS = st.builds(pb.Tensor, dtype=DTYPES, shape=st.lists(SIZES, max_size=3), data=TENSOR_DATA)
VALUES = st.recursive(
    st.builds(pb.Value, tensor=TENSORS)
    | st.builds(pb.Value, dtype=DTYPES)
    | st.builds(pb.Value, text_segment=SEGMENTS),
    lambda inner: (
        st.builds(pb.Value, tuple=st.builds(pb.Sequence, items=st.lists(inner, max_size=2)))
        | st.builds(pb.Value, extension=st.builds(pb.Extension, name=st.text(max_size=2), value=inner))
        | st.builds(lambda key, value: pb.Value(dict={"entries": [{"key": key, "value": value}] * 2}), inner, inner)
    ),
    max_leaves=3,
)


@given(VALUES, st.binary(max_size=4))
@settings(max_examples=400)
def test_any_well_formed_tree_raises_only_our_errors(value, body):
    header = serialized(call("f", payload(value, body_size=len(body))))
    properties.check_stream([header, ENCODINGS["usual"](0, len(body), body)])
