"""What the buffers of an Arrow array hold beside its rows, and what those rows unfold to."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
# `nbytes` leaves out the last offset.
_OFFSET_BYTES = {"string": 4, "binary": 4, "large_string": 8, "large_binary": 8}
# What an element that takes no bytes, or a bit, can cost when it is used.
_ELEMENT_BYTES = 8


def own_rows(array: Any) -> Any:
    """An equal array that holds nothing else: no row beside a slice, and no value under a null.

    Arrow's writer pads a slice with the bytes that follow it, and sends all that a view could point to.
    """
    kind, name = array.type, str(array.type)
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array(map(own_rows, array.chunks), kind)
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(kind, own_rows(array.storage))
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(own_rows(array.indices), own_rows(array.dictionary), ordered=kind.ordered)
    if name in _VIEWS:
        return own_rows(array.cast(_VIEWS[name])).cast(kind)
    if _is_list_view(kind):
        sizes = array.value_lengths().fill_null(0).to_numpy()
        starts, mask = (sizes.cumsum() - sizes).astype(sizes.dtype), array.is_null() if array.null_count else None
        return type(array).from_arrays(starts, sizes, own_rows(array.flatten()), kind, mask=mask)
    needs_picking = array.null_count or pa.types.is_boolean(kind) or pa.types.is_union(kind)
    is_whole = not needs_picking and array.nbytes + _OFFSET_BYTES.get(name, 0) == array.get_total_buffer_size()
    if pa.types.is_null(kind) or (is_whole and not kind.num_fields):
        return array
    array = _picked(array) if needs_picking else pa.concat_arrays([array])
    if not kind.num_fields:
        return array
    children = [own_rows(child) for child in children_of(array)]
    return pa.Array.from_buffers(kind, len(array), array.buffers()[: kind.num_buffers], children=children)


def children_of(array: Any) -> list[Any]:
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return [array.storage]
    if pa.types.is_dictionary(kind):
        return [array.dictionary]
    if pa.types.is_struct(kind) or pa.types.is_union(kind):
        return [array.field(index) for index in range(kind.num_fields)]
    if pa.types.is_run_end_encoded(kind):
        return [array.run_ends, array.values]
    return [array.values] if kind.num_fields else []


def unfolded_size(array: Any) -> int:
    """Columns may share their bytes, views may repeat them, and nulls, runs and empty rows have none."""
    kind, children = array.type, children_of(array)
    inside = sum(map(unfolded_size, children))
    if isinstance(array, pa.ExtensionArray):
        return inside
    if str(kind) in _VIEWS and len(array):
        lengths = np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)[::4]
        return int(array.get_total_buffer_size() + lengths.sum(dtype=np.uint64))
    if _is_list_view(kind) and len(array.values):
        inside *= max(1, int(array.sizes.to_numpy(zero_copy_only=False).sum(dtype=float) / len(array.values)))
    own = sum(buffer.size for buffer in array.buffers()[: kind.num_buffers] if buffer is not None)
    has_no_size = 8 * (own + inside) < len(array) or (not own and not children) or pa.types.is_run_end_encoded(kind)
    return int(own + inside + has_no_size * _ELEMENT_BYTES * len(array))


def _picked(array: Any) -> Any:
    try:
        return array.take(np.arange(len(array)))
    except pa.ArrowNotImplementedError:  # It has views or runs inside.
        return pa.concat_arrays([array])


def _is_list_view(kind: Any) -> bool:
    return str(kind).startswith(("list_view<", "large_list_view<"))
