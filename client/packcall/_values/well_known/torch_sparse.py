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
        return packed | {"values": value._values(), "indices": value._indices(), "coalesced": _is_coalesced(value)}
    by_row = layout in ("csr", "bsr")
    offsets = value.crow_indices() if by_row else value.ccol_indices()
    where, values = _sorted(offsets, value.col_indices() if by_row else value.row_indices(), value.values())
    return packed | {"values": values, "indices": where, "offsets": offsets}


def _is_coalesced(value: Any) -> bool:
    """torch says so of whatever it made of compressed rows, though they were out of order."""
    steps = value._indices().diff().sign()
    weights = 2 ** torch.arange(len(steps), device=steps.device).flip(0)
    return bool(value.is_coalesced() and ((steps * weights[:, None]).sum(0) > 0).all())


def _sorted(offsets: Any, where: Any, values: Any) -> tuple[Any, Any]:
    """torch's invariants want each row in order, but its own products leave them in any."""
    flat, lengths = where.reshape(-1), offsets.diff().reshape(-1).long()
    falls = (flat[1:] < flat[:-1]).nonzero().reshape(-1) + 1
    if torch.isin(falls, lengths.cumsum(0)).all():
        return where, values
    order = flat.argsort(stable=True)
    order = order[torch.repeat_interleave(lengths)[order].argsort(stable=True)]
    return flat[order].reshape(where.shape), values.flatten(0, where.dim() - 1)[order].reshape(values.shape)


def unpack_torch_sparse(packed: Any, reserve: Reserve) -> Any:
    array = np.ndarray
    layout, shape, values, where, offsets, is_coalesced = entries(
        packed, format=str, shape=SEQUENCE, values=array, indices=array, offsets=(array, NONE), coalesced=(bool, NONE)
    )
    if layout not in ("coo", "csr", "csc", "bsr", "bsc"):
        raise ValueError(f"{quoted(layout)} is not a format")
    if (offsets is None) != (layout == "coo"):
        raise ValueError("offsets belong to every format but coo")
    shape, where, stored = sizes(shape, "shape"), interop.to_torch(indices(where, "indices")), interop.to_torch(values)
    if stored is None:
        raise ValueError(f"torch has no dtype {values.dtype}")
    if layout == "coo":
        return torch.sparse_coo_tensor(where, stored, shape, check_invariants=True, is_coalesced=bool(is_coalesced))
    check_offsets(offsets, where.shape[-1])
    kind = getattr(torch, f"sparse_{layout}")
    return torch.sparse_compressed_tensor(
        interop.to_torch(offsets), where, stored, shape, layout=kind, check_invariants=True
    )
