"""`packcall stubs`."""

from __future__ import annotations

import click

from packcall import Client
from packcall._client import listing
from packcall_server._cli.connection import ClientCommand
from packcall_server._cli.stubs.module import write_module
from packcall_server._cli.stubs.typescript import write_typescript


@click.command(cls=ClientCommand, has_json=False)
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
def stubs(client: Client, tensors: str, language: str) -> None:
    """Print a module with the types of a server's functions: packcall stubs > api.py"""
    functions = [info for each in client.functions() for info in listing(client, each.name)]
    source = write_module(functions, tensors) if language == "python" else write_typescript(functions)
    # Both read source as UTF-8, whatever the terminal's encoding.
    click.echo(source.encode(), nl=False)
