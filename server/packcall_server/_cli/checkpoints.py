"""A checkpoint on disk as the value to publish, and a fetched value as the tensors to write."""

from __future__ import annotations

import collections
import re
from pathlib import Path
from typing import Any

import click
import safetensors

from packcall_server._cli import files
from packcall_server._formats.tensor_files import HEADER_KEY


def read(path: Path) -> Any:
    """`path` is a file, the index of a checkpoint's shards, or a folder with one of those."""
    if path.is_dir():
        found = sorted(path.glob("*.index.json")) or sorted(path.glob("*.safetensors"))
        found = [each for each in found if ".safetensors" in each.suffixes]
        if len(found) != 1:
            raise click.ClickException(f"{path} must have one .safetensors file or index of them, not {len(found)}")
        [path] = found
        if re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", path.name):  # The index is the last file to be saved.
            raise click.ClickException(f"{path} is one of several shards, and the others and their index are missing")
    value = files.read(path)
    if path.suffix.lower() == ".safetensors":
        return _with_header(value, [path])
    is_index = path.suffix.lower() == ".json" and isinstance(value, dict) and isinstance(value.get("weight_map"), dict)
    return _read_shards(path, value["weight_map"]) if is_index else value


def flattened(value: Any) -> Any:
    """Files of tensors have no nesting, so the keys of nested dicts are joined by dots, as torch's are."""
    if not (isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())):
        return value
    flat: dict[Any, Any] = {}
    for key, item in value.items():
        inner = {f"{key}.{step}": leaf for step, leaf in flattened(item).items()} if isinstance(item, dict) else {}
        if flat.keys() & (inner := inner or {key: item}).keys():
            return value
        flat |= inner
    return flat


def _read_shards(index: Path, shard_of: dict[str, Any]) -> Any:
    tensors = {}
    shards = sorted(set(map(str, shard_of.values())))
    for shard in shards:
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise click.ClickException(f"{index} names {shard!r}, which is not a .safetensors file beside it")
        found = files.read(index.with_name(shard))
        if odd := found.keys() ^ {key for key, place in shard_of.items() if place == shard}:
            raise click.ClickException(f"{index} and {shard} disagree on whether that shard has {min(odd)!r}")
        tensors.update(found)
    return _with_header({key: tensors[key] for key in shard_of}, list(map(index.with_name, shards)))


def _with_header(tensors: dict[str, Any], paths: list[Path]) -> Any:
    header: dict[str, str] = {}
    for path in paths:
        with safetensors.safe_open(path, "numpy") as file:
            for key, text in sorted((file.metadata() or {}).items()):
                if header.setdefault(key, text) != text:
                    raise click.ClickException(f"the headers of the shards in {path.parent} disagree on {key!r}")
    if not header:
        return tensors
    checkpoint: Any = collections.OrderedDict(tensors)
    checkpoint._metadata = {HEADER_KEY: header}
    return checkpoint
