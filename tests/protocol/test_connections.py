"""The two state machines, wired to each other with no I/O."""

import itertools
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packcall
from packcall._protocol import client as client_states
from packcall._protocol import framing, lane
from packcall._protocol.connection import UNPLANNED
from packcall._protocol.framing import GrpcFraming
from packcall._protocol.lane import LaneFraming
from packcall._protocol.server import ServerConnection
from packcall._protocol.slots import Slots, mapping_size
from packcall.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse
from tests.fuzz import properties
from tests.fuzz.properties import HELLO, call_frame, drain, feed, frames_of, greeted_client, receive

MIB = 1 << 20
RESULT = ExchangeResponse(result={"payload": {"values": [{"int64": 3}]}}).SerializeToString()
VALUES = [np.arange(300, dtype=np.uint16), b"x" * 100, "é" * 50, 7]
both_framings = pytest.mark.parametrize("framing_class", [GrpcFraming, LaneFraming])


def pieces_of(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def greeted_server(framing_class, rate=1):
    server = ServerConnection(framing_class(), HELLO, rate)
    drain(server)
    return server


def framed(framing_class, frame):
    return b"".join(framing_class().write(frame))


def whole_calls(server, pieces):
    """The arguments of the calls that the server could start."""
    calls = []
    for piece in pieces:
        for kind, _, sink in feed(server, piece):
            if kind is UNPLANNED:
                sink.plan()
            elif not sink.missing:
                calls.append(sink.decoder(properties._Budget()).arguments()[0])
    return calls


@pytest.mark.parametrize("step", [1, 7, 4096, 40_000, 1 << 30])
@pytest.mark.parametrize(
    "values",
    [[], VALUES, [np.arange(20_000, dtype=np.uint32), b"y" * 9000, np.arange(70, dtype=np.uint8)], [b"z" * 50_000]],
    ids=["nothing", "small parts", "parts that are lent", "bytes"],
)
@pytest.mark.parametrize("inline_bytes", [0, MIB])
def test_a_lanes_call_arrives_however_its_bytes_are_cut(values, inline_bytes, step):
    data = b"".join(frames_of(values, inline_bytes, framing_class=LaneFraming))
    step = max(step, len(data) // 3000)
    assert receive(ExchangeRequest, pieces_of(data[:-1], step), LaneFraming) == []
    [(received, _)] = receive(ExchangeRequest, pieces_of(data, step), LaneFraming)
    assert len(received) == len(values) and all(map(np.array_equal, received, values))


@pytest.mark.parametrize("step", [1, 5, 1 << 20])
def test_trailing_bytes_wait_for_the_rest_of_their_message(step):
    client, goodbye = greeted_client(LaneFraming), ExchangeResponse(goodbye={"calls_started": 1}).SerializeToString()
    client.send_call(b"any")
    drain(client)
    data = framed(LaneFraming, RESULT) + framed(LaneFraming, goodbye)
    assert [kind for piece in pieces_of(data[:-1], step) for kind, _, _ in feed(client, piece)] == ["result"]
    assert [kind for kind, _, _ in feed(client, data[-1:])] == ["goodbye"]


def test_a_tensor_is_sent_from_its_own_memory_and_received_into_its_own():
    array, client, server = np.ones(3 * MIB, np.uint8), greeted_client(LaneFraming), greeted_server(LaneFraming)
    client.send_call(*call_frame([array], 0))
    [header], (prefix, piece) = client.outgoing(), client.outgoing()
    assert np.shares_memory(np.asarray(piece), array)
    for kind, _, sink in itertools.chain(feed(server, header), feed(server, prefix)):
        if kind is UNPLANNED:
            sink.plan()
    lent = np.asarray(server.framing.buffer(sink))
    assert len(lent) == len(piece) and np.shares_memory(lent, sink._parts[0, 3 * MIB])


@pytest.mark.parametrize("says_goodbye", [False, True])
@pytest.mark.parametrize("inline_bytes", [0, MIB])
@both_framings
def test_a_cut_at_any_byte_never_gives_a_false_did_not_run(framing_class, inline_bytes, says_goodbye, monkeypatch):
    """The client has handed over any number of messages, and the server has got any part of those."""
    monkeypatch.setattr("packcall._protocol.source.CHUNK_BYTES", 200)
    messages, verdicts = frames_of(VALUES, inline_bytes, framing_class=framing_class), set()
    for handed in range(len(messages) + 1):
        sent = b"".join(messages[:handed])
        start = len(b"".join(messages[: max(0, handed - 1)]))
        cuts = [[sent[:size]] for size in range(start, len(sent) + 1)]
        for arrived in cuts if framing_class is LaneFraming else [messages[:count] for count in range(handed + 1)]:
            client, server = greeted_client(framing_class), greeted_server(framing_class)
            client.send_call(*call_frame(VALUES, inline_bytes))
            for _ in range(handed):
                client.outgoing()
            has_run = bool(whole_calls(server, arrived))
            if says_goodbye:
                server.say_goodbye()
                assert [kind for each in drain(server) for kind, _, _ in feed(client, each)] == ["goodbye"]
                # What was still on its way starts nothing.
                assert not whole_calls(server, messages)
            error = client.lost("cut")
            verdicts.add((has_run, type(error)))
            assert client.outgoing() is None
    assert (True, packcall.Unavailable) not in verdicts
    assert {(False, packcall.Unavailable), (True, packcall.OutcomeUnknown)} <= verdicts


def test_a_cut_at_any_byte_of_the_answer_leaves_the_outcome_unknown():
    server = greeted_server(LaneFraming)
    whole_calls(server, frames_of([], 0, framing_class=LaneFraming))
    frame, source = call_frame(VALUES, 0)
    server.send(
        ExchangeResponse(result={"payload": ExchangeRequest.FromString(frame).call.arguments}).SerializeToString(),
        source,
        is_last=True,
    )
    answer = b"".join(drain(server))
    for size in range(len(answer)):
        client = greeted_client(LaneFraming)
        client.send_call(b"any")
        drain(client)
        for kind, _, sink in feed(client, answer[:size]):
            assert kind is UNPLANNED
            sink.plan()
        assert type(client.lost("cut")) is packcall.OutcomeUnknown


@both_framings
def test_goodbye_proves_nothing_of_the_calls_that_it_counts(framing_class):
    for started, expected in ((1, packcall.Unavailable), (2, packcall.OutcomeUnknown)):
        client = greeted_client(framing_class)
        for answer in (RESULT, ExchangeResponse(goodbye={"calls_started": started}).SerializeToString()):
            client.send_call(b"any")
            drain(client)
            list(feed(client, framed(framing_class, answer)))
        assert type(client.lost("closed")) is expected


SERVER_FRAMES = {
    "hello": {"hello": HELLO},
    **{
        kind: {kind: {}}
        for kind in ("heartbeat", "result", "failure", "iteration", "items", "callback_call", "receipt")
    },
}
# Written from the protos' comments: each state's frames, and where each leads.
CLIENT_MODEL = {
    "idle": {"heartbeat": "idle"},
    "waiting": {
        **dict.fromkeys(("heartbeat", "items", "callback_call", "receipt"), "waiting"),
        "result": "idle",
        "failure": "idle",
        "iteration": "iterating",
    },
    "iterating": {
        **dict.fromkeys(("heartbeat", "items", "callback_call"), "iterating"),
        "result": "idle",
        "failure": "idle",
    },
}


@both_framings
@given(st.lists(st.sampled_from([*SERVER_FRAMES, "call", "call", "call"]), max_size=12))
@settings(max_examples=150)
def test_the_client_takes_just_the_legal_orders(framing_class, steps):
    client, state = greeted_client(framing_class), "idle"
    for step in steps:
        if step == "call" and state != "idle":
            with pytest.raises(RuntimeError):
                client.send_call(b"any")
        elif step == "call":
            client.send_call(b"any")
            drain(client)
            state = "waiting"
        elif (state := CLIENT_MODEL[state].get(step)) is None:
            with pytest.raises(packcall.ProtocolError):
                list(feed(client, framed(framing_class, ExchangeResponse(**SERVER_FRAMES[step]).SerializeToString())))
            return
        else:
            events = feed(client, framed(framing_class, ExchangeResponse(**SERVER_FRAMES[step]).SerializeToString()))
            assert [kind for kind, _, _ in events] == [step]
        assert client.state.name.lower() == state


@both_framings
@given(st.lists(st.sampled_from(["call", "query", "credit", "heartbeat", "callback_return", "answer", "goodbye"])))
@settings(max_examples=150)
def test_the_server_takes_one_call_at_a_time_and_counts_those_that_it_took(framing_class, steps):
    server, is_busy, taken = greeted_server(framing_class), False, 0
    for step in itertools.takewhile("goodbye".__ne__, steps):
        if step == "answer":
            with pytest.raises(RuntimeError) if not is_busy else np.errstate():
                server.send(RESULT, is_last=True)
            is_busy = False
            drain(server)
            continue
        events = feed(server, framed(framing_class, ExchangeRequest(**{step: {}}).SerializeToString()))
        if step in ("call", "query") and is_busy:
            with pytest.raises(packcall.ProtocolError, match="before the last call has ended"):
                list(events)
            break
        assert [kind for kind, _, _ in events] == ([] if step == "heartbeat" else [step])
        if step in ("call", "query"):
            is_busy, taken = True, taken + 1
    server.say_goodbye()
    assert not list(feed(server, framed(framing_class, ExchangeRequest(call={}).SerializeToString())))
    assert drain(server) == [
        framed(framing_class, ExchangeResponse(goodbye={"calls_started": taken}).SerializeToString())
    ]


@both_framings
def test_an_answer_that_overtakes_its_call_spends_the_stream(framing_class):
    client = greeted_client(framing_class)
    client.send_call(*call_frame([np.zeros(5 * MIB, np.uint8)], 0))
    client.outgoing()
    list(feed(client, framed(framing_class, ExchangeResponse(failure={}).SerializeToString())))
    assert client.state is client_states.SPENT


@both_framings
def test_a_payload_has_gone_only_when_the_link_asks_for_more(framing_class):
    server = greeted_server(framing_class)
    whole_calls(server, frames_of([], 0, framing_class=framing_class))
    server.send(RESULT, tag="result", is_last=True)
    assert server.outgoing() and not server.gone and not server.is_at_rest
    assert server.outgoing() is None and list(server.gone) == ["result"] and server.is_at_rest


@both_framings
def test_a_stream_is_not_at_rest_while_its_client_has_a_slot_to_read(framing_class):
    memory = memoryview(bytearray(mapping_size(4, 512)))
    client, server = greeted_client(framing_class), greeted_server(framing_class)
    client.send_call(ExchangeRequest(call={}).SerializeToString(), slots=Slots("m", memory, 4, 512, is_client=True))
    whole_calls(server, drain(client))
    server.slots = Slots("m", memory, 4, 512, is_client=False)
    frame, source = call_frame(VALUES[:1], 0)
    payload = ExchangeRequest.FromString(frame).call.arguments
    server.send(ExchangeResponse(result={"payload": payload}).SerializeToString(), source, is_last=True)
    [[received]] = whole_calls(client, drain(server))
    assert np.array_equal(received, VALUES[0]) and not server.is_at_rest
    whole_calls(server, drain(client))
    assert server.is_at_rest


@both_framings
def test_time_is_an_argument(framing_class):
    server = greeted_server(framing_class, rate=MIB)
    assert server.tick(0) and server.tick(0.5)
    assert drain(server) == ([framing.HEARTBEAT] if framing_class is GrpcFraming else [])
    header, first, _ = frames_of([np.zeros(4 * MIB, np.uint8)], 0, framing_class=framing_class)
    whole_calls(server, [header])
    # Three seconds of grace, and one for each MiB that is due.
    assert server.tick(100) and server.tick(106.9)
    whole_calls(server, [first])
    assert server.tick(108.9) and not server.tick(109.1)


@pytest.mark.parametrize(
    ("sizes", "text"),
    [((0, 0), "the least 1"), ((4 * MIB + 1, 0), "the most is"), ((1, 2**32 - 1), "the most is"), ((0, 1), "no body")],
)
def test_a_lanes_impossible_lengths_are_refused_before_any_room_is_made(sizes, text):
    server = greeted_server(LaneFraming)
    with pytest.raises(packcall.ProtocolError, match=text):
        list(feed(server, struct.pack("<II", *sizes)))
    assert len(server.framing._scratch) <= 32 << 10


def test_a_lanes_chunk_may_not_run_past_its_body():
    frame, _ = call_frame([bytes(100)], 0)
    with pytest.raises(packcall.ProtocolError, match="in a body of 100"):
        receive(ExchangeRequest, [struct.pack("<II", len(frame), 101) + frame], LaneFraming)


@given(st.data())
@settings(max_examples=300)
def test_a_damaged_lane_raises_only_our_errors_wherever_it_is_cut(data):
    damaged = bytearray(data.draw(st.sampled_from(SOUND_LANES)))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, min(len(damaged), 400)))
        damaged[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    properties.check_lane(bytes(damaged), data.draw(st.integers(1 + len(damaged) // 200, 500)))


SOUND_LANES = list(properties.sound_lanes())


def test_a_proof_holds_for_one_role_key_and_pair_of_nonces():
    inputs = itertools.product([b"key", b"other"], [b"client's", b"another"], [b"server's", b"another"])
    proofs = [proof for each in inputs for proof in lane.proofs(*each)]
    assert len(set(proofs)) == 16
