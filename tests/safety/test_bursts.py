"""Limits at ten times what a busy server meets, with the server's peak memory held to a cap."""

import collections
import re
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

import packcall
from packcall._protocol import names
from packcall._protocol.tree_size import TREE_GROWTH, growth_of
from packcall._values.encode import Encoder
from packcall.v1.exchange_pb2 import Payload
from packcall.v1.service_pb2 import CallRequest, ListFunctionsRequest, ListFunctionsResponse
from tests.support import MIB

APP = """
import time
import numpy as np
from packcall_server import Registry
app = Registry()
app.function("hold")(lambda value=None, seconds=0.5: time.sleep(seconds))
app.function("one")(lambda: 1)
app.function("same")(lambda value: value)
app.function("corner")(lambda size: np.ones(size, np.uint8)[:1])
"""
VALUES = {
    "a large table": lambda: [[1] * 250] * 3000,
    "a small table": lambda: [[1] * 250] * 200,
    "a tensor": lambda: np.ones(3 * MIB, np.uint8),
}
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads a process's peak memory from /proc")


@pytest.fixture
def capped(serve_process, tmp_path):
    """Start a server that may grow by `cap` bytes at its peak."""
    started = []

    def start(cap, *flags):
        (tmp_path / "app.py").write_text(APP)
        server = serve_process(tmp_path / "app.py", *flags)
        started.append((server, peak(server), cap))
        return server

    yield start
    for server, before, cap in started:
        print("grew by", (peak(server) - before) // MIB, "MiB")
        assert peak(server) - before < cap


def peak(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10


def request_for(function, *args):
    encoder = Encoder(Payload(), inline_bytes=4 * MIB)
    encoder.add_arguments(args, {})
    return CallRequest(function=function, args=encoder.payload.values)


def burst(server, request, count):
    data = request.SerializeToString()
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary(f"/{names.SERVICE}/Call")
        futures = [call.future(data, timeout=170) for _ in range(count)]
        return collections.Counter(future.code().name for future in futures)


@needs_linux
@pytest.mark.slow
@pytest.mark.one_link
@pytest.mark.parametrize("kind", VALUES)
def test_unary_calls_keep_to_the_bytes_in_flight(capped, kind):
    server = capped(256 * MIB, "--max-inflight-bytes", "64M")
    codes = burst(server, request_for("hold", VALUES[kind]()), 120)
    assert set(codes) == ({"RESOURCE_EXHAUSTED"} if kind == "a large table" else {"OK", "UNAVAILABLE"})


@needs_linux
@pytest.mark.slow
def test_lists_that_fit_a_frame_keep_to_the_bytes_in_flight(capped):
    server = capped(256 * MIB, "--max-inflight-bytes", "64M", "--threads", "128")
    with packcall.connect(server.address, timeout=170) as client:
        table = [[1] * 250] * 200
        futures = [client.function("hold").submit(table, 3) for _ in range(120)]
        assert {type(future.exception()) for future in futures} == {type(None), packcall.Unavailable}


@needs_linux
@pytest.mark.slow
@pytest.mark.one_link
def test_each_of_a_burst_runs_or_is_told_that_it_did_not(capped):
    codes = burst(capped(1024 * MIB), request_for("one"), 20_000)
    assert codes["OK"] and set(codes) <= {"OK", "UNAVAILABLE"}


@needs_linux
@pytest.mark.slow
@pytest.mark.one_link
def test_stored_bytes_are_the_memory_that_refs_hold(capped):
    server = capped(160 * MIB, "--max-stored-bytes", "64M")
    with packcall.connect(server.address, timeout=170) as client:
        weights = client.put(np.ones(32 * MIB, np.uint8))
        refs = [client.function("same").options(keep=True)({"w": weights}) for _ in range(100)]
        with pytest.raises(packcall.RemoteError, match="--max-stored-bytes"):
            while len(refs) < 200:
                refs.append(client.function("corner").options(keep=True)(10 * MIB))
        assert len(refs) == 103


def test_only_the_tree_of_a_message_counts_for_more_than_its_size():
    def growth(value):
        request = request_for("f", value)
        return growth_of(request.args, request.kwargs, request.ByteSize()) / request.ByteSize()

    assert growth({"x": [np.ones(MIB, np.uint8)], "text": "t" * MIB}) == growth([1] * 100) == 0
    assert growth(["t" * 2000] * 500) < 0.2
    assert growth([[1] * 250] * 100) > 0.9 * (TREE_GROWTH - 1)


def test_a_listing_of_any_size_fits_grpcs_messages(app, server, client):
    for number in range(9):
        function = lambda: None  # noqa: E731
        function.__doc__ = str(number) * (5 * MIB if number == 4 else MIB)
        app.function(f"f{number}")(function)
    listed = client.functions()
    assert [function.name for function in listed] == [f"f{number}" for number in range(9)]
    assert [len(function.doc) == MIB for function in listed] == [number != 4 for number in range(9)]
    assert client.function("f4").__doc__.endswith("444…")
    with grpc.insecure_channel(server.address) as channel:
        answer = channel.unary_unary(f"/{names.SERVICE}/ListFunctions")(ListFunctionsRequest().SerializeToString())
    assert len(ListFunctionsResponse.FromString(answer).functions) == 9
