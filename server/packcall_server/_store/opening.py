"""From `--store` to its blobs, if they are of a format that this release reads."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from packcall._errors import Unavailable
from packcall_server._store.blobs import MARKER, Blob, Blobs
from packcall_server._store.memory import MemoryBlobs

# Format 2 is format 1 with tags. A store has the lowest that will do, so that earlier releases can open it.
FIRST_FORMAT, TAGS_FORMAT = 1, 2


def open_blobs(location: str | Path | None) -> Blobs:
    """Make the store if there is none. Raise ValueError or a PackcallError if it cannot be used."""
    if location is None:
        return MemoryBlobs()
    text = str(location).strip()
    if text.startswith("s3://"):
        return _open_s3(text)
    if "://" in text or not text:
        raise ValueError(f"--store takes a folder or s3://BUCKET/PREFIX, not {text!r}")
    if sys.platform == "win32":
        raise ValueError("--store with a folder needs Linux or macOS")
    from packcall_server._store.folder import FolderBlobs

    blobs = FolderBlobs(Path(text).expanduser().absolute())
    _check_format(blobs)
    blobs.clear_scraps()
    return blobs


def _open_s3(url: str) -> Blobs:
    try:
        from packcall_server._store.s3 import S3Blobs
    except ImportError:
        advice = "install packcall with its `s3` extra, or run: pip install obstore"
        raise ValueError(f"--store s3://... needs obstore; {advice}") from None
    blobs = S3Blobs(url)
    marker = _check_format(blobs)
    # A service that ignored the conditions would give two versions one number.
    if blobs.put_if_absent(MARKER, marker) or blobs.replace(MARKER, marker, '"0"'):
        raise Unavailable(f"{blobs.location} ignores If-None-Match or If-Match, so it cannot be shared safely")
    return blobs


def _check_format(blobs: Blobs) -> bytes:
    if (marker := blobs.get(MARKER)) is None:
        blobs.put_if_absent(MARKER, _marker_of(FIRST_FORMAT))
        marker = blobs.get(MARKER) or Blob(b"", "")
    try:
        found = int(json.loads(marker.data)["format"])
    except (ValueError, TypeError, KeyError):
        raise Unavailable(f"{MARKER} in {blobs.location} is damaged") from None
    if not FIRST_FORMAT <= found <= TAGS_FORMAT:
        raise Unavailable(
            f"{blobs.location} has format {found}, and this packcall reads up to format {TAGS_FORMAT}; upgrade it"
        )
    return marker.data


def allow_tags(blobs: Blobs) -> None:
    """Keep out the releases that would drop a tagged version."""
    if (marker := blobs.get(MARKER)) is not None and marker.data == _marker_of(FIRST_FORMAT):
        blobs.replace(MARKER, _marker_of(TAGS_FORMAT), marker.tag)


def _marker_of(number: int) -> bytes:
    return json.dumps({"format": number}).encode() + b"\n"
