"""A stream's frames that come before the server has read their call's arguments are never dropped."""

import threading

import pytest

from packcall.v1 import exchange_pb2 as pb
from packcall.v1 import value_pb2 as values
from tests.safety.peers import RawStream, call, payload
from tests.support import wait_until


def items(stream, *numbers, end=False):
    content = payload(*(values.Value(int64=number) for number in numbers))
    return pb.ExchangeRequest(stream_items=pb.StreamItems(stream=stream, payload=content, end=end))


def call_with_streams(*ids):
    return call("total", payload(*(values.Value(stream={"id": each}) for each in ids)))


def let_the_server_read(stream):
    assert next(stream.rpc).HasField("heartbeat")


@pytest.fixture
def slot(app, client):
    """Calls of `total` wait, with their arguments unread, until this is set."""
    is_free = threading.Event()

    @app.function(concurrency=1)
    def total(*streams):
        is_free.wait(60)
        return sum(map(sum, streams))

    holder = client.function("total").submit()
    wait_until(lambda: client.status().running_calls)
    yield is_free
    is_free.set()
    holder.result()


def test_an_early_end_ends_its_own_stream_alone(server, slot):
    with RawStream(server.address) as stream:
        stream.send(call_with_streams(1, 2), items(1, end=True))
        let_the_server_read(stream)
        slot.set()
        assert stream.receive().stream_credit.stream == 2
        stream.send(items(2, 3, 4, end=True))
        assert stream.receive().result.payload.values[0].int64 == 7


def test_early_items_are_refused(server, slot):
    with RawStream(server.address) as stream:
        stream.send(call_with_streams(1), items(1, 3), items(1, end=True))
        code, message = stream.failure()
        assert (code, "past its credit" in message) == ("PROTOCOL_ERROR", True)


@pytest.mark.parametrize(
    ("ids", "ended", "code", "text"),
    [(range(65), range(65), "LIMIT_EXCEEDED", "at most 64 streams"), ([1, 1], [1], "PROTOCOL_ERROR", "one id")],
    ids=["too many", "one id twice"],
)
def test_streams_that_have_ended_are_still_checked(server, slot, ids, ended, code, text):
    with RawStream(server.address) as stream:
        stream.send(call_with_streams(*ids), *(items(each, end=True) for each in ended))
        let_the_server_read(stream)
        slot.set()
        got, message = stream.failure()
        assert (got, text in message) == (code, True)
