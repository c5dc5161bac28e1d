"""Arrow Flight, in the three ways that it can carry a call."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from pyarrow import flight

from benchmarks.peers import Array

PAIR = struct.Struct("<qq")
COUNT = struct.Struct("<q")
SCHEMA = pa.schema([("values", pa.float32())])
DESCRIPTOR = flight.FlightDescriptor.for_command(b"echo")
BATCH_ROWS = 2**19  # 2 MiB. From 1 to 4 MiB is about as fast, and one batch of 64 MiB takes half as long again.


def write_array(writer: flight.MetadataRecordBatchWriter, array: Array) -> None:
    """The batches are views of the array, and each says how long the whole is."""
    whole = pa.record_batch([pa.array(array)], schema=SCHEMA)
    size = COUNT.pack(array.size)
    for begin in range(0, array.size, BATCH_ROWS):
        writer.write_with_metadata(whole.slice(begin, BATCH_ROWS), size)


def read_array(reader: flight.MetadataRecordBatchReader) -> Array:
    """Raises StopIteration at the end of the stream."""
    first = reader.read_chunk()
    (size,) = COUNT.unpack(first.app_metadata)
    part: Array = first.data.column(0).to_numpy()
    if part.size == size:
        return part
    array = np.empty(size, np.float32)
    for begin in range(0, size, BATCH_ROWS):
        array[begin : begin + BATCH_ROWS] = reader.read_chunk().data.column(0).to_numpy() if begin else part
    return array


class Server(flight.FlightServerBase):  # type: ignore[misc]
    def do_action(self, context: flight.ServerCallContext, action: flight.Action) -> list[bytes | pa.Buffer]:
        if action.type == "add":
            a, b = PAIR.unpack(action.body)
            return [COUNT.pack(a + b)]
        return [pa.py_buffer(np.frombuffer(action.body, np.float32))]

    def do_exchange(
        self,
        context: flight.ServerCallContext,
        descriptor: flight.FlightDescriptor,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.MetadataRecordBatchWriter,
    ) -> None:
        if descriptor.command == b"add":
            for chunk in reader:
                a, b = PAIR.unpack(chunk.app_metadata)
                writer.write_metadata(COUNT.pack(a + b))
            return
        writer.begin(SCHEMA)
        while True:
            try:
                write_array(writer, read_array(reader))
            except StopIteration:
                return


@contextmanager
def serve() -> Iterator[str]:
    with Server("grpc://127.0.0.1:0") as server:
        yield f"127.0.0.1:{server.port}"


class ActionClient:
    def __init__(self, address: str) -> None:
        self._client = flight.connect(f"grpc://{address}", generic_options=[("grpc.enable_http_proxy", 0)])

    def add(self, a: int, b: int) -> int:
        (result,) = self._client.do_action(flight.Action("add", PAIR.pack(a, b)))
        return int(COUNT.unpack(result.body)[0])

    def echo(self, array: Array) -> Array:
        (result,) = self._client.do_action(flight.Action("echo", pa.py_buffer(array)))
        return np.frombuffer(result.body, np.float32)

    def close(self) -> None:
        self._client.close()


class ExchangeClient(ActionClient):
    def echo(self, array: Array) -> Array:
        writer, reader = self._client.do_exchange(DESCRIPTOR)
        with writer:
            writer.begin(SCHEMA)
            write_array(writer, array)
            writer.done_writing()
            return read_array(reader)


class WarmClient(ActionClient):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._pairs, self._sums = self._client.do_exchange(flight.FlightDescriptor.for_command(b"add"))
        self._writer, self._reader = self._client.do_exchange(DESCRIPTOR)
        self._writer.begin(SCHEMA)

    def add(self, a: int, b: int) -> int:
        self._pairs.write_metadata(PAIR.pack(a, b))
        return int(COUNT.unpack(self._sums.read_chunk().app_metadata)[0])

    def echo(self, array: Array) -> Array:
        write_array(self._writer, array)
        return read_array(self._reader)

    def close(self) -> None:
        self._pairs.close()
        self._writer.close()
        super().close()
