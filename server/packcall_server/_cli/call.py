"""`packcall call`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import packcall
from packcall._calls import logs
from packcall._calls.options import Options
from packcall_server._cli import arguments, connection, files, rendering
from packcall_server._cli.connection import Connection
from packcall_server._cli.parsing import CommandWithTail

_FLAG = re.compile(r"--?(?!Infinity$)[A-Za-z]")
# click would take -1 for a flag, and find -h in "-2 hours". So unknown flags are let through, and refused below.
TAKES_ANY_WORDS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def _key(text: str) -> str | None:
    return Options(key=text).key


out_option = click.option("--out", type=Path, metavar="FILE", help=f"Write the result to a file: {files.SUFFIXES}.")
traceback_option = click.option(
    "--traceback", "show_traceback", is_flag=True, help="If the function raises, print its traceback too."
)
key_option = click.option("--key", type=_key, metavar="KEY", help="Run the function at most once for this key.")


@click.command(cls=CommandWithTail, params=connection.options(None), context_settings=TAKES_ANY_WORDS)
@out_option
@traceback_option
@key_option
@click.option("--logs", "show_logs", is_flag=True, help="Show what the call prints and logs, on standard error.")
@click.argument("name")
@click.argument("words", nargs=-1, metavar="[ARG | KEY=ARG]...")
def call(
    name: str,
    words: Sequence[str],
    tail: list[str],
    out: Path | None,
    as_json: bool,
    show_traceback: bool,
    show_logs: bool,
    key: str | None,
    **flags: Any,
) -> None:
    """Call a function and print its result. A generator prints an item a line.

    An ARG is JSON, or else text. @FILE reads a file: tensors, JSON, an image, text or bytes. Write text that could be
    taken for something else as a JSON string: '"a=b"', '"@home"'.
    """
    refuse_unknown_flags([name, *words])
    if out is not None:
        files.check_writable(out)
    if key is not None and show_logs:
        raise click.UsageError("--logs does not go with --key, since such a call outlives its connection")
    with Connection(**flags).open() as client, explaining(show_traceback):
        args, kwargs = arguments.parse([*words, *tail], arguments.describe(client, name))
        function = client.function(name).options(progress=True, key=key, logs=show_logs and _show_on_stderr)
        put_out(function(*args, **kwargs), out, as_json)


def put_out(result: Any, out: Path | None, as_json: bool) -> None:
    if out is None:
        _print(result, as_json)
    else:
        _save(result, out)


@contextlib.contextmanager
def explaining(show_traceback: bool) -> Iterator[None]:
    try:
        yield
    except packcall.RemoteError as error:
        if show_traceback and error.traceback:
            click.echo(rendering.printable_lines(error.traceback.rstrip()), err=True)
        raise


def _show_on_stderr(is_error: bool, text: str) -> None:
    logs.show(True, text)


def refuse_unknown_flags(words: Sequence[str]) -> None:
    if "-h" in words:
        click.echo(click.get_current_context().get_help())
        raise click.exceptions.Exit
    if word := next(filter(_FLAG.match, words), None):
        raise click.UsageError(f"no such option: {word.partition('=')[0]}. To pass it as text, put it after --")


def _print(result: Any, as_json: bool) -> None:
    if isinstance(result, Iterator):
        for item in result:
            click.echo(rendering.to_json(item) if as_json else rendering.item_for_people(item))
    else:
        # With color=True, click leaves the text alone when it goes to a pipe.
        click.echo(rendering.to_json(result) if as_json else rendering.for_people(result), color=True)


def _save(result: Any, out: Path) -> None:
    if not isinstance(result, Iterator):
        files.write(result, out)
        return
    items: list[Any] = []
    try:
        items.extend(result)
    except (packcall.PackcallError, KeyboardInterrupt):
        # Under another name, so that `out` is never mistaken for the whole.
        if items:
            with contextlib.suppress(OSError):
                kept = files.rescue(items, out, "partial")
                click.echo(f"The {len(items)} item(s) that arrived are in {kept}", err=True)
        raise
    files.write(items, out)
