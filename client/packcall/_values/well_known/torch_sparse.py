"""torch's sparse tensors, as the tensors that they store."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from packcall._values import interop
from packcall._values.problems import quoted
from packcall._values.well_known.parts import NONE, SEQUENCE, Reserve, check_offsets, entries, indices, sizes


def pack_torch_sparse(value: Any) -> dict[str, Any]:
    value, layout = value.detach(), str(value.layout).removeprefix("torch.sparse_")
    packed = {"format": layout, "shape": tuple(value.shape)}
    if layout == "coo":
        return packed | {"values": value._values(), "indices": value._indices(), "coalesced": value.is_coalesced()}
    if layout in ("csr", "bsr"):
        return packed | {"values": value.values(), "indices": value.col_indices(), "offsets": value.crow_indices()}
    return packed | {"values": value.values(), "indices": value.row_indices(), "offsets": value.ccol_indices()}


def unpack_torch_sparse(packed: Any, reserve: Reserve) -> Any:
    array = np.ndarray
    layout, shape, values, where, offsets, is_coalesced = entries(
        packed, format=str, shape=SEQUENCE, values=array, indices=array, offsets=(array, NONE), coalesced=(bool, NONE)
    )
    if layout not in ("coo", "csr", "csc", "bsr", "bsc"):
        raise ValueError(f"{quoted(layout)} is not a format")
    if (offsets is None) != (layout == "coo"):
        raise ValueError("offsets belong to every format but coo")
    shape, where, stored = sizes(shape, "shape"), torch.from_numpy(indices(where, "indices")), interop.to_torch(values)
    if stored is None:
        raise ValueError(f"torch has no dtype {values.dtype}")
    if layout == "coo":
        return torch.sparse_coo_tensor(where, stored, shape, check_invariants=True, is_coalesced=bool(is_coalesced))
    check_offsets(offsets, where.shape[-1])
    kind = getattr(torch, f"sparse_{layout}")
    return torch.sparse_compressed_tensor(
        torch.from_numpy(offsets), where, stored, shape, layout=kind, check_invariants=True
    )
