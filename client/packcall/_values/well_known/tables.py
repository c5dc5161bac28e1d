"""Arrow tables, as IPC streams of the subset whose size in memory is known before they are read."""

from __future__ import annotations

import struct
from typing import Any

import pyarrow as pa

from packcall._values import buffers
from packcall._values.elements import Array
from packcall._values.well_known.arrow_memory import own_rows, unfolded_size
from packcall._values.well_known.parts import Reserve, raw_bytes

if tuple(map(int, pa.__version__.split(".")[:2])) < (15, 0):
    raise ImportError("packcall needs pyarrow 15 or later")  # Until 14.0.1, reading a stream could unpickle.

# What one byte of a message's metadata can cost once it is parsed.
_METADATA_GROWTH = 32
# The numbers of fields in Arrow's Message.fbs and Schema.fbs.
_HEADER, _ENDIANNESS, _DICTIONARY_DATA, _IS_DELTA, _COMPRESSION = 2, 0, 1, 2, 3


def pack_table(table: Any) -> Array:
    if table.num_columns:
        table = type(table).from_arrays([*map(own_rows, table.columns)], schema=table.schema)
    return write_stream(table)


def write_stream(table: Any) -> Array:
    # A table with no rows is written as no batches, which would leave out its dictionaries.
    if isinstance(table, pa.Table) and table.num_columns and not table.num_rows:
        table = pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
    options = pa.ipc.IpcWriteOptions(
        metadata_version=pa.ipc.MetadataVersion.V5, use_legacy_format=False, allow_64bit=True, use_threads=False
    )

    def write_to(sink: Any) -> None:
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write(table)

    write_to(counter := pa.MockOutputStream())
    stream = buffers.allocate(counter.size())
    write_to(pa.FixedSizeBufferWriter(pa.py_buffer(stream)))
    return stream


def unpack_table(packed: Any, reserve: Reserve) -> Any:
    """The table is a view of the stream."""
    stream = pa.py_buffer(raw_bytes(packed))
    for message in pa.ipc.MessageReader.open_stream(stream):
        _check_plain(message)
        reserve(_METADATA_GROWTH * message.metadata.size)
    table = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    table.validate()
    reserve(max(0, sum(unfolded_size(chunk) for column in table.columns for chunk in column.chunks) - stream.size))
    table.validate(full=True)
    return table


pack_record_batch = pack_table


def unpack_record_batch(packed: Any, reserve: Reserve) -> Any:
    table = unpack_table(packed, reserve)
    if any(column.num_chunks != 1 for column in table.columns):
        raise ValueError("its Arrow stream does not hold exactly one batch")
    return pa.record_batch([column.chunk(0) for column in table.columns], schema=table.schema)


def _check_plain(message: Any) -> None:
    """pyarrow would unfold these at any size, and tells of them only afterwards. It has verified the flatbuffer."""
    data = memoryview(message.metadata)
    header = _follow(data, _field(data, _follow(data, 0), _HEADER))
    if message.metadata_version != pa.ipc.MetadataVersion.V5:
        raise ValueError("its Arrow metadata is not of version 5")
    if message.type == "schema":
        if _is_set(data, header, _ENDIANNESS):
            raise ValueError("its Arrow stream is big-endian")
        return
    if message.type == "dictionary":
        if _is_set(data, header, _IS_DELTA):
            raise ValueError("its Arrow stream has a delta dictionary")
        header = _follow(data, _field(data, header, _DICTIONARY_DATA))
    if _field(data, header, _COMPRESSION):
        raise ValueError("its Arrow stream is compressed")


def _field(data: memoryview, table: int, number: int) -> int:
    """Where a field of a flatbuffer's table is, or 0."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    slot = 4 + 2 * number
    offset = struct.unpack_from("<H", data, vtable + slot)[0] if slot < struct.unpack_from("<H", data, vtable)[0] else 0
    return int(offset and table + offset)


def _follow(data: memoryview, position: int) -> int:
    return int(position + struct.unpack_from("<I", data, position)[0])


def _is_set(data: memoryview, table: int, number: int) -> bool:
    position = _field(data, table, number)
    return bool(position and data[position])
