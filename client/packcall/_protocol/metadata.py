"""What a caller may attach to a call. Both ends hold it to the same size."""

from __future__ import annotations

from collections.abc import Mapping

MOST_METADATA_BYTES = 8192


def metadata_problem(metadata: Mapping[str, str]) -> str | None:
    size = sum(len(key.encode()) + len(value.encode()) for key, value in metadata.items())
    if size <= MOST_METADATA_BYTES:
        return None
    return f"metadata takes {size} bytes, and the most is {MOST_METADATA_BYTES}; pass more as an argument"
