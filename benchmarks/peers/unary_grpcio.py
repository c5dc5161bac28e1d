"""The service that one would write first. Protobuf's own wrapper types stand in for generated messages."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
from google.protobuf.struct_pb2 import ListValue, Value
from google.protobuf.wrappers_pb2 import BytesValue, Int64Value

from benchmarks.peers import Array

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def add(request: ListValue, context: grpc.ServicerContext) -> Int64Value:
    a, b = request.values
    return Int64Value(value=int(a.number_value + b.number_value))


def echo(request: BytesValue, context: grpc.ServicerContext) -> BytesValue:
    array = np.frombuffer(request.value, np.float32)
    return BytesValue(value=array.tobytes())


@contextmanager
def serve() -> Iterator[str]:
    methods = {
        "Add": grpc.unary_unary_rpc_method_handler(add, ListValue.FromString, Int64Value.SerializeToString),
        "Echo": grpc.unary_unary_rpc_method_handler(echo, BytesValue.FromString, BytesValue.SerializeToString),
    }
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Bench", methods)], None, OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None).wait()


class Client:
    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, OPTIONS)
        self._add = self._channel.unary_unary("/Bench/Add", ListValue.SerializeToString, Int64Value.FromString)
        self._echo = self._channel.unary_unary("/Bench/Echo", BytesValue.SerializeToString, BytesValue.FromString)

    def add(self, a: int, b: int) -> int:
        return int(self._add(ListValue(values=[Value(number_value=a), Value(number_value=b)])).value)

    def echo(self, array: Array) -> Array:
        return np.frombuffer(self._echo(BytesValue(value=array.tobytes())).value, np.float32)

    def close(self) -> None:
        self._channel.close()
