"""A client and a server that send exactly the frames that a test tells them to."""

import contextlib
import queue
import re
import subprocess
import sys
import textwrap
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import packcall
from packcall._protocol import names
from packcall.v1 import exchange_pb2 as pb
from packcall.v1 import value_pb2 as values
from packcall.v1.error_pb2 import ErrorCode
from tests.support import wait_until

SERVED = Path(__file__).with_name("served.py")
SERVICE = "packcall.v1.PackcallService"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc, memfd or 127.0.0.0/8")


def port_of(server):
    return int(server.address.rpartition(":")[2])


def memory(pid, field="VmRSS"):
    """Resident bytes now, or with VmHWM at their peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def eventually(attempt):
    """The result of a call that is safe to repeat."""

    def outcome():
        try:
            return [attempt()]
        except (packcall.Unavailable, packcall.OutcomeUnknown):
            return None

    return wait_until(outcome)[0]


def python(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments, **options):
    return subprocess.run(python(source, *arguments), capture_output=True, text=True, timeout=60, **options)


def tensor(*shape, segment=None, data=None):
    """A value that holds a uint8 tensor."""
    dtype = values.DType(code=values.TYPE_CODE_UINT, bits=8)
    span = segment and values.Segment(begin=segment[0], end=segment[1])
    return values.Value(tensor=values.Tensor(dtype=dtype, shape=shape, segment=span, data=data))


def payload(*items, **sizes):
    return pb.Payload(values=items, **sizes)


def call(function, arguments=None, **fields):
    return pb.ExchangeRequest(call=pb.Call(function=function, arguments=arguments, **fields))


def result(content):
    return pb.ExchangeResponse(result=pb.Result(payload=content))


def chunk(begin, end, data=None):
    """Both directions encode a chunk alike."""
    data = bytes(end - begin) if data is None else data
    return pb.ExchangeRequest(chunk=pb.Chunk(segment=values.Segment(begin=begin, end=end), data=data))


def serialized(frame):
    return frame if isinstance(frame, bytes) else frame.SerializeToString()


class RawStream:
    """An Exchange stream, past its Hello."""

    def __init__(self, address, **options):
        self._channel = grpc.insecure_channel(address)
        self._outbox = queue.SimpleQueue()
        exchange = self._channel.stream_stream(f"/{SERVICE}/Exchange", serialized, pb.ExchangeResponse.FromString)
        self.rpc = exchange(iter(self._outbox.get, None), timeout=60, **options)
        self.hello = next(self.rpc).hello

    def send(self, *frames):
        for frame in frames:
            self._outbox.put(frame)

    def half_close(self):
        self._outbox.put(None)

    def receive(self):
        return next(frame for frame in self.rpc if not frame.HasField("heartbeat"))

    def failure(self):
        """The name of the next frame's error code, and its message."""
        frame = self.receive()
        assert frame.HasField("failure"), frame
        return ErrorCode.Name(frame.failure.error.code).removeprefix("ERROR_CODE_"), frame.failure.error.message

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.half_close()
        self._channel.close()


HELLO = pb.ExchangeResponse(
    hello=pb.Hello(protocol_version=1, replica="scripted", lease_seconds=60, features=names.SERVER_FEATURES)
)


def scripted_server(*answer, greeting=HELLO, hangs_up=False, **options):
    """Yield the address of a server that greets each stream, and answers each call with these frames."""

    def exchange(requests, context):
        yield greeting
        for request in requests:
            if pb.ExchangeRequest.FromString(request).HasField("call"):
                yield from answer
                if hangs_up:
                    return

    return exchange_server(exchange, **options)


def exchange_server(exchange, **options):
    handler = grpc.stream_stream_rpc_method_handler(exchange, response_serializer=serialized)
    return _serving(grpc.method_handlers_generic_handler(SERVICE, {"Exchange": handler}), **options)


@contextlib.contextmanager
def hashing_proxy(backends):
    """Yield the address of a proxy that sends each RPC to the backend that its routing key hashes to.

    Changing `backends` moves the keys.
    """
    channels = {backend: grpc.insecure_channel(backend) for backend in backends}

    class Router(grpc.GenericRpcHandler):
        def service(self, details):
            key = dict(details.invocation_metadata)["packcall-route"]
            forward = channels[backends[zlib.crc32(key.encode()) % len(backends)]].stream_stream(details.method)

            def relay(requests, context):
                try:
                    yield from forward(until_cancelled(requests))
                except grpc.RpcError as status:
                    context.set_trailing_metadata(status.trailing_metadata())
                    context.abort(status.code(), status.details())

            return grpc.stream_stream_rpc_method_handler(relay)

    def until_cancelled(requests):
        with contextlib.suppress(grpc.RpcError):
            yield from requests

    with _serving(Router()) as address:
        yield address
    for channel in channels.values():
        channel.close()


@contextlib.contextmanager
def _serving(handler, **options):
    server = grpc.server(ThreadPoolExecutor(64), [handler], **options)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


# Payloads that break the contract, with their chunks, for either direction; and a part of the error's text.
BROKEN_PAYLOADS = {
    "negative shape": (payload(tensor(-1, -4, data=bytes(4))), [], "impossible shape"),
    "shape that wraps to 0": (payload(tensor(1 << 32, 1 << 32)), [], "impossible shape"),
    "shape that wraps to 4": (payload(tensor((1 << 62) + 1, 4, data=bytes(4))), [], "impossible shape"),
    "huge empty shape": (payload(tensor(0, 1 << 62, 1 << 62)), [], "impossible shape"),
    "too few bytes": (payload(tensor(1 << 40, data=bytes(4))), [], "4 bytes for uint8"),
    "too many bytes": (payload(tensor(2, segment=(0, 4)), body_size=4), [chunk(0, 4)], "4 bytes for uint8"),
    "negative body": (payload(body_size=-1), [], "a payload of -1 bytes"),
    "negative tree": (payload(tree_size=-1), [], "a payload of -1 bytes"),
    "values and a tree": (payload(tensor(0), tree_size=4), [], "both in its frame and in a body"),
    "garbled tree": (payload(tree_size=2), [chunk(0, 2, b"\xff\xff")], "no Payload"),
    "overlap": (payload(tensor(6, segment=(0, 6)), tensor(4, segment=(4, 8)), body_size=8), [], "overlaps"),
    "one segment twice": (payload(*[tensor(8, segment=(0, 8))] * 2, body_size=8), [], "overlaps"),
    "gap": (payload(tensor(2, segment=(0, 2)), tensor(4, segment=(4, 8)), body_size=8), [], "gap from 2"),
    "gap at the end": (payload(tensor(4, segment=(0, 4)), body_size=8), [], "gap from 4"),
    "segment past the body": (payload(tensor(9, segment=(0, 9)), body_size=8), [], "outside"),
    "segment before the body": (payload(tensor(9, segment=(-1, 8)), body_size=8), [], "outside"),
    "segment backwards": (payload(tensor(8, segment=(8, 0)), body_size=8), [], "outside"),
    "segment with no body": (payload(tensor(8, segment=(0, 8))), [], "outside the body"),
    **{
        name: (payload(tensor(8, segment=(0, 8)), body_size=8), chunks, text)
        for name, (chunks, text) in {
            "chunks swapped": ([chunk(4, 8), chunk(0, 4)], "begins at 4"),
            "chunk repeated": ([chunk(0, 4), chunk(0, 4)], "begins at 0"),
            "chunk skipped": ([chunk(0, 2), chunk(4, 8)], "begins at 4"),
            "chunk past the body": ([chunk(0, 9)], "in a body of 8"),
            "chunk shorter than it says": ([chunk(0, 8, bytes(7))], "with 7 bytes"),
            "empty chunk": ([chunk(0, 0)], "with 0 bytes"),
            "truncated chunk": ([serialized(chunk(0, 8))[:-1]], "bytes that are no"),
            "shared chunk with no mapping": ([pb.ExchangeRequest(shared_chunk={})], "no shared mapping"),
        }.items()
    },
}
