"""A named value as a tree, parts and blocks, and its digest. docs/named-protocol.md defines those words."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from packcall._errors import BadArgument, LimitExceeded, NotFound
from packcall._values import buffers
from packcall._values.decode import Decoder, Filled, Importer, Span, span_of
from packcall._values.elements import Array
from packcall._values.problems import quoted, type_name
from packcall._values.scalars import SCALAR_KINDS
from packcall.v1 import value_pb2 as pb
from packcall.v1.exchange_pb2 import Payload

BLOCK_BYTES = 4 << 20
HASH_BYTES = 32
MOST_TREE_BYTES = 32 << 20
MOST_BLOCKS = 1 << 19
HIGHEST_NUMBER = (1 << 53) - 1
_LONGEST_NAME = 256
_TAG = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")

# The keys and positions that lead to a value.
Path = tuple[Any, ...]


@dataclass(frozen=True)
class Version:
    """One version of a named value. `size` counts its tensors' bytes, and `time` is seconds since the epoch.

    `bytes_sent` is what the publish that returned this sent, to all replicas together. `tags` is set by `versions()`.
    """

    name: str
    number: int
    digest: str
    size: int
    time: float = field(compare=False)
    bytes_sent: int = field(default=0, compare=False, repr=False)
    tags: tuple[str, ...] = field(default=(), compare=False)

    def check_digest(self, digest: str) -> None:
        """Raise NotFound if a digest is given, and is not this version's."""
        if digest and digest != self.digest:
            raise NotFound(
                f"version {self.number} of {quoted(self.name)} is another value here: its digest is {self.digest}, "
                f"not {quoted(digest)}"
            )


class Part(NamedTuple):
    # Of the first value that has these bytes.
    path: Path
    message: pb.Value
    span: Span
    size: int


class Block(NamedTuple):
    part: int
    start: int
    size: int

    def of(self, parts: Sequence[Array]) -> Array:
        return parts[self.part][self.start : self.start + self.size]


class Manifest:
    """What a tree says of the bytes that go with it. The tree is not trusted."""

    def __init__(self, tree: bytes) -> None:
        if len(tree) > MOST_TREE_BYTES:
            raise LimitExceeded(f"a named value may have {MOST_TREE_BYTES} bytes outside its tensors, not {len(tree)}")
        try:
            self.root = pb.Value.FromString(tree)
        except DecodeError:
            raise BadArgument("the tree is not a serialized packcall.v1.Value") from None
        self.tree = tree
        parts: dict[Span, Part] = {}
        for path, message, segment in segments(self.root):
            first = parts.setdefault(span := span_of(segment), Part(path, message, span, span[1] - span[0]))
            if first.message.WhichOneof("kind") != message.WhichOneof("kind"):
                raise BadArgument("two kinds of value share a segment of the tree")
        self.parts = [parts[span] for span in sorted(parts)]
        self.size = 0
        for part in self.parts:
            if part.span[0] != self.size or part.size <= 0:
                raise BadArgument(f"the tree's segments leave a gap or overlap at byte {self.size}")
            self.size += part.size
        if sum(math.ceil(part.size / BLOCK_BYTES) for part in self.parts) > MOST_BLOCKS:
            raise LimitExceeded(f"a named value may have {MOST_BLOCKS} tensors, where each 4 MiB counts as one")
        self.blocks = [
            Block(number, start, min(BLOCK_BYTES, part.size - start))
            for number, part in enumerate(self.parts)
            for start in range(0, part.size, BLOCK_BYTES)
        ]

    def digest(self, hashes: Iterable[bytes]) -> str:
        return "blake3:" + hash_of(hash_of(self.tree) + b"".join(hashes)).hex()

    def element_width(self, block: Block) -> int:
        """The bytes that a patch treats as one element."""
        width = min(8, self.parts[block.part].message.tensor.dtype.bits // 8)
        return width if width in (2, 4, 8) and block.size % width == 0 else 1

    def decode(self, root: pb.Value, parts: Iterable[tuple[Part, Array]], importer: Importer) -> Any:
        """Build the value, or a branch of it, on the memory of the parts that it needs."""
        filled: dict[Span, Filled] = {}
        for part, data in parts:
            if part.message.HasField("binary_segment"):
                filled[part.span] = copy = buffers.BytesBuffer(part.size)
                copy.data[:] = data.data
            else:
                filled[part.span] = data
        return Decoder(Payload(), filled, importer).value(root, "value")


def hash_of(data: bytes | Array) -> bytes:
    from blake3 import blake3

    return blake3(data if isinstance(data, bytes) else data.data).digest()


def split_hashes(joined: bytes) -> list[bytes]:
    return [joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)]


def segments(message: pb.Value, path: Path = ()) -> Iterator[tuple[Path, pb.Value, pb.Segment]]:
    """Each value that has a segment, in the order of the tree."""
    kind = message.WhichOneof("kind")
    if kind in SCALAR_KINDS:
        return
    if kind == "tensor" and message.tensor.HasField("segment"):
        yield path, message, message.tensor.segment
    elif kind == "text_segment" or kind == "binary_segment":
        yield path, message, getattr(message, kind)
    elif kind == "list" or kind == "tuple":
        for position, item in enumerate(getattr(message, kind).items):
            if item.WhichOneof("kind") not in SCALAR_KINDS:
                yield from segments(item, (*path, position))
    elif kind == "dict":
        for position, entry in enumerate(message.dict.entries):
            key_kind = entry.key.WhichOneof("kind")
            step = getattr(entry.key, key_kind) if key_kind in SCALAR_KINDS else position
            yield from segments(entry.key, (*path, "key", position))
            yield from segments(entry.value, (*path, step))
    elif kind == "extension":
        yield from segments(message.extension.value, path)
    elif kind == "column":
        raise BadArgument("a named value's tree may have no columns")


def check_tag(tag: object) -> str:
    if not (isinstance(tag, str) and _TAG.fullmatch(tag)):
        given = quoted(tag) if isinstance(tag, str) else type_name(tag)
        raise BadArgument(f"{given} cannot be a tag; use a letter, then up to 63 letters, digits, '_', '.' or '-'")
    return tag


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise BadArgument(f"a value is named by a str, not {type_name(name)}")
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise BadArgument(f"{quoted(name)} cannot name a value; use 1 to {_LONGEST_NAME} printable characters")
    if any(step in ("", ".", "..") or step != step.strip() for step in name.split("/")):
        raise BadArgument(
            f'{quoted(name)} cannot name a value; no step between "/" may be empty, "." or "..", or have outer spaces'
        )
    return name
