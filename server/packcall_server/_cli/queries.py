"""The commands that ask a server about itself."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import click

from packcall import Client
from packcall._client import health_of
from packcall_server._cli.connection import ClientCommand
from packcall_server._cli.parsing import format_size
from packcall_server._cli.rendering import printable, table, to_json


@click.command("list", cls=ClientCommand)
def list_functions(client: Client, as_json: bool) -> None:
    """List a server's functions and their signatures."""
    functions = client.functions()
    if as_json:
        entries = [{"name": each.name, "signature": str(each.signature), "doc": each.doc} for each in functions]
        click.echo(to_json(entries))
        return
    for function in functions:
        click.echo(printable(f"{function.name}{function.signature}"))
        if summary := inspect.cleandoc(function.doc).partition("\n")[0]:
            click.echo(f"    {printable(summary)}")


@click.command(cls=ClientCommand, sends_token=False)
@click.option("--service", default="", metavar="NAME", help="`liveness` also passes while starting and draining.")
def health(client: Client, service: str, as_json: bool) -> None:
    """Exit with 0 if a server is serving. Needs and sends no token."""
    state = health_of(client, service)
    click.echo(to_json({"status": state}) if as_json else state)
    if state != "SERVING":
        raise click.exceptions.Exit(1)


@click.command(cls=ClientCommand)
def status(client: Client, as_json: bool) -> None:
    """Show what a server is doing and holding now."""
    fields = dataclasses.asdict(client.status())
    click.echo(to_json(fields) if as_json else table(_with_units(fields)))


@click.command(cls=ClientCommand)
def info(client: Client, as_json: bool) -> None:
    """Show a server's version, limits, engines, init hooks, libraries and models."""
    server = client.info()
    if as_json:
        engines = [vars(each) for each in server.engines]  # asdict would take each Engine apart too.
        click.echo(to_json(dataclasses.asdict(server) | {"engines": engines}))
        return
    click.echo(printable(f"{server.runtime} {server.version}, protocol {server.protocol_version}"))
    sections: dict[str, list[Any]] = {
        "limits": _with_units(server.limits),
        "engines": [(each.engine, each.name, format_size(each.memory_bytes)) for each in server.engines],
        "init hooks": [
            (each.name, "early" if each.early else "normal", each.state, each.description.partition("\n")[0])
            for each in server.hooks
        ],
        "libraries and models": [(each.name, each.kind, f"sha256:{each.sha256}") for each in server.artifacts],
    }
    for title, rows in sections.items():
        if rows:
            click.echo(f"\n{title}:\n{table(rows, indent='  ')}")


def _with_units(fields: dict[str, Any]) -> list[tuple[str, object]]:
    return [(name, format_size(value) if name.endswith("_bytes") else value) for name, value in fields.items()]


COMMANDS = (list_functions, health, status, info)
