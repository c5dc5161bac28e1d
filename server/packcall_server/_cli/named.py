"""`packcall named`: publishing, fetching and looking after named values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import click

from packcall import Client
from packcall._values.manifest import Version
from packcall_server._cli import call, checkpoints, connection, files
from packcall_server._cli.parsing import format_size
from packcall_server._cli.rendering import printable, table, to_json

_NUMBER = click.IntRange(min=1)


def _number_or_tag(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@click.group(cls=connection.ClientGroup)
def named() -> None:
    """Publish and fetch named values, such as a model's weights."""


@named.command(timeout=None)
@click.argument("name")
@click.argument("file", type=files.expanded)
@click.option("--delta", is_flag=True, help="Do not send the tensors that the newest version has already.")
def publish(client: Client, name: str, file: Path, delta: bool, as_json: bool) -> None:
    """Publish FILE as the next version of NAME. It may be a sharded checkpoint's index, or its folder."""
    _show(client.named(name).publish(checkpoints.read(file), delta=delta, progress=True), as_json)


@named.command(timeout=None)
@click.argument("name")
@click.option("--at", type=_number_or_tag, metavar="VERSION", help="This number or tag, not the newest.")
@click.option("--key", "keys", multiple=True, metavar="KEY", help="Only this key. May be repeated.")
@call.out_option
def fetch(
    client: Client, name: str, at: int | str | None, keys: Sequence[str], out: Path | None, as_json: bool
) -> None:
    """Print a version of NAME, or write it to a file."""
    source = client.named(name) if at is None else client.named(name).at(at)
    value = source.fetch(keys=keys or None, progress=True)
    if out is not None and out.suffix.lower() in (".safetensors", ".npz"):
        is_branch = len(keys) == 1 and isinstance(value[keys[0]], dict)
        value = checkpoints.flattened(value[keys[0]] if is_branch else value)
    call.put_out(value, out, as_json)


@named.command("list")
@click.argument("prefix", default="")
def list_names(client: Client, prefix: str, as_json: bool) -> None:
    """List the names that have a version, or those of them that begin with PREFIX."""
    names = client.names(prefix)
    for line in [to_json(names)] if as_json else map(printable, names):
        click.echo(line)


@named.command()
@click.argument("name")
def versions(client: Client, name: str, as_json: bool) -> None:
    """List the versions of NAME that are kept, oldest first."""
    kept = client.named(name).versions()
    click.echo(to_json(list(map(_fields, kept))) if as_json else table(map(_row, kept)))


@named.command(timeout=None)
@click.argument("name")
def watch(client: Client, name: str, as_json: bool) -> None:
    """Print the newest version of NAME, then each newer one as it comes."""
    for version in client.named(name).watch(timeout=connection.timeout()):
        _show(version, as_json)


@named.command(timeout=None)
@click.argument("name")
@click.argument("version", type=_number_or_tag, required=False)
def rollback(client: Client, name: str, version: int | str | None, as_json: bool) -> None:
    """Publish VERSION, a number or a tag, again, or else the one before the newest. No tensor is sent."""
    _show(client.named(name).rollback(version), as_json)


@named.command()
@click.argument("name")
@click.argument("tag")
@click.argument("version", type=_NUMBER)
def tag(client: Client, name: str, tag: str, version: int, as_json: bool) -> None:
    """Give or move TAG to a VERSION of NAME, which is then kept."""
    _show(dataclasses.replace(client.named(name).tag(tag, version), tags=(tag,)), as_json)


@named.command()
@click.argument("name")
@click.argument("tag")
def untag(client: Client, name: str, tag: str, as_json: bool) -> None:
    """Remove a TAG of NAME. Its version is dropped if it is not among the newest."""
    client.named(name).untag(tag)
    if as_json:
        click.echo(to_json({"untagged": tag}))


@named.command(timeout=None)
@click.argument("name")
def delete(client: Client, name: str, as_json: bool) -> None:
    """Delete every version of NAME. Its numbers are not used again."""
    client.named(name).delete()
    if as_json:
        click.echo(to_json({"deleted": name}))


def _show(version: Version, as_json: bool) -> None:
    click.echo(to_json(_fields(version)) if as_json else table([_row(version)]))


def _fields(version: Version) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(version).items() if value or key == "size"}


def _row(version: Version) -> list[object]:
    time = datetime.fromtimestamp(version.time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    sent = [f"sent {format_size(version.bytes_sent)}"] if version.bytes_sent else []
    return [version.number, time, format_size(version.size), version.digest, *sent, ",".join(version.tags)]
