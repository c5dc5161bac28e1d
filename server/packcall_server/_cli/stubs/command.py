"""`packcall stubs`."""

from __future__ import annotations

from typing import Any

import click

from packcall._client import listing
from packcall_server._cli import connection
from packcall_server._cli.connection import Connection
from packcall_server._cli.stubs import write_module
from packcall_server._cli.stubs.typescript import write_typescript


@click.command(params=[each for each in connection.options() if each.name != "as_json"])
@click.option(
    "--tensors",
    type=click.Choice(["numpy", "torch"]),
    default="numpy",
    show_default=True,
    help="What tensors arrive as; the same as connect(tensors=).",
)
@click.option(
    "--language",
    type=click.Choice(["python", "typescript"]),
    default="python",
    show_default=True,
    help="The language of the module.",
)
def stubs(tensors: str, language: str, **flags: Any) -> None:
    """Print a module with the types of a server's functions: packcall stubs > api.py"""
    with Connection(**flags).open() as client:
        functions = [info for each in client.functions() for info in listing(client, each.name)]
    source = write_module(functions, tensors) if language == "python" else write_typescript(functions)
    # Both read source as UTF-8, whatever the terminal's encoding.
    click.echo(source.encode(), nl=False)
