"""`packcall named`: publishing, fetching and looking after named values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import click

from packcall._values.manifest import Version
from packcall_server._cli import connection, files
from packcall_server._cli.connection import Connection
from packcall_server._cli.parsing import format_size
from packcall_server._cli.rendering import for_people, printable, table, to_json

_NUMBER = click.IntRange(min=1)


@click.group()
def named() -> None:
    """Publish and fetch named values, such as a model's weights."""


@named.command(params=connection.options(None))
@click.argument("name")
@click.argument("file", type=Path)
@click.option("--delta", is_flag=True, help="Do not send the tensors that the newest version has already.")
def publish(name: str, file: Path, delta: bool, as_json: bool, **flags: Any) -> None:
    """Publish FILE, such as a .safetensors file, as the next version of NAME."""
    value = files.read(file)
    with Connection(**flags).open() as client:
        _show(client.named(name).publish(value, delta=delta, progress=True), as_json)


@named.command(params=connection.options(None))
@click.argument("name")
@click.option("--at", "number", type=_NUMBER, metavar="N", help="This version, not the newest.")
@click.option("--key", "keys", multiple=True, metavar="KEY", help="Only this key. May be repeated.")
@click.option("--out", type=Path, metavar="FILE", help=f"Write it to a file: {files.SUFFIXES}.")
def fetch(name: str, number: int | None, keys: Sequence[str], out: Path | None, as_json: bool, **flags: Any) -> None:
    """Print a version of NAME, or write it to a file."""
    if out is not None:
        files.check_writable(out)
    with Connection(**flags).open() as client:
        source = client.named(name) if number is None else client.named(name).at(number)
        value = source.fetch(keys=keys or None, progress=True)
    if out is not None:
        files.write(value, out)
    else:
        click.echo(to_json(value) if as_json else for_people(value))


@named.command("list", params=connection.options())
@click.argument("prefix", default="")
def list_names(prefix: str, as_json: bool, **flags: Any) -> None:
    """List the names that have a version, or those of them that begin with PREFIX."""
    with Connection(**flags).open() as client:
        names = client.names(prefix)
    for line in [to_json(names)] if as_json else map(printable, names):
        click.echo(line)


@named.command(params=connection.options())
@click.argument("name")
def versions(name: str, as_json: bool, **flags: Any) -> None:
    """List the versions of NAME that are kept, oldest first."""
    with Connection(**flags).open() as client:
        kept = client.named(name).versions()
    click.echo(to_json(list(map(_fields, kept))) if as_json else table(map(_row, kept)))


@named.command(params=connection.options(None))
@click.argument("name")
def watch(name: str, as_json: bool, **flags: Any) -> None:
    """Print the newest version of NAME, then each newer one as it comes."""
    with Connection(**flags).open() as client:
        for version in client.named(name).watch(timeout=flags["timeout"]):
            _show(version, as_json)


@named.command(params=connection.options(None))
@click.argument("name")
@click.argument("number", type=_NUMBER, required=False)
def rollback(name: str, number: int | None, as_json: bool, **flags: Any) -> None:
    """Publish version NUMBER again, or else the one before the newest. No tensor is sent."""
    with Connection(**flags).open() as client:
        _show(client.named(name).rollback(number), as_json)


@named.command(params=connection.options(None))
@click.argument("name")
def delete(name: str, as_json: bool, **flags: Any) -> None:
    """Delete every version of NAME. Its numbers are not used again."""
    with Connection(**flags).open() as client:
        client.named(name).delete()
    if as_json:
        click.echo(to_json({"deleted": name}))


def _show(version: Version, as_json: bool) -> None:
    click.echo(to_json(_fields(version)) if as_json else table([_row(version)]))


def _fields(version: Version) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(version).items() if key != "bytes_sent" or value}


def _row(version: Version) -> list[object]:
    time = datetime.fromtimestamp(version.time, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    sent = [f"sent {format_size(version.bytes_sent)}"] if version.bytes_sent else []
    return [version.number, time, format_size(version.size), version.digest, *sent]
