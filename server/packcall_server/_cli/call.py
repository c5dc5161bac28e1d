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
from packcall_server._cli import arguments, files, rendering
from packcall_server._cli.connection import ClientCommand
from packcall_server._cli.parsing import CommandWithTail

_FLAG = re.compile(r"--?(?!Infinity$)[A-Za-z]")

out_option = click.option(
    "--out", type=files.writable, metavar="FILE", help=f"Write the result to a file: {files.SUFFIXES}."
)
traceback_option = click.option("--traceback", is_flag=True, help="If the function raises, print its traceback too.")


class CallCommand(ClientCommand, CommandWithTail):
    """Its function also gets a `key`, a function's `name`, and the `words` of that one's arguments."""

    def __init__(self, **how: Any) -> None:
        # click would take -1 for a flag, and find -h in "-2 hours". So it lets unknown flags through to `invoke`.
        any_words = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
        super().__init__(timeout=None, context_settings=any_words, **how)
        self.params += [
            click.Option(["--key"], type=_key, metavar="KEY", help="Run the function at most once for this key."),
            click.Argument(["name"]),
            click.Argument(["words"], nargs=-1, metavar="[ARG | KEY=ARG]..."),
        ]

    def invoke(self, ctx: click.Context) -> None:
        before_tail = [ctx.params["name"], *ctx.params["words"]]
        if "-h" in before_tail:
            return click.echo(ctx.get_help())
        if word := next(filter(_FLAG.match, before_tail), None):
            ctx.fail(f"no such option: {word.partition('=')[0]}. To pass it as text, put it after --")
        ctx.params["words"] += tuple(ctx.params.pop("tail"))
        return super().invoke(ctx)


def _key(text: str) -> str | None:
    return Options(key=text).key


@click.command(cls=CallCommand)
@out_option
@traceback_option
@click.option("--logs", "is_heard", is_flag=True, help="Show what the call prints and logs, on standard error.")
def call(
    client: packcall.Client,
    name: str,
    words: Sequence[str],
    key: str | None,
    out: Path | None,
    is_heard: bool,
    as_json: bool,
) -> None:
    """Call a function and print its result. A generator prints an item a line.

    An ARG is JSON, or else text. @FILE reads a file: tensors, JSON, an image, text or bytes. Write text that could be
    taken for something else as a JSON string: '"a=b"', '"@home"'.
    """
    if key is not None and is_heard:
        raise click.UsageError("--logs does not go with --key, since such a call outlives its connection")
    args, kwargs = arguments.parse(words, arguments.describe(client, name))
    function = client.function(name).options(progress=True, key=key, logs=is_heard and _show_on_stderr)
    put_out(function(*args, **kwargs), out, as_json)


def put_out(result: Any, out: Path | None, as_json: bool) -> None:
    if out is not None:
        files.write(_all_of(result, out) if isinstance(result, Iterator) else result, out)
    elif isinstance(result, Iterator):
        for item in result:
            click.echo(rendering.to_json(item) if as_json else rendering.item_for_people(item))
    else:
        # With color=True, click leaves the text alone when it goes to a pipe.
        click.echo(rendering.to_json(result) if as_json else rendering.for_people(result), color=True)


def _show_on_stderr(is_error: bool, text: str) -> None:
    logs.show(True, text)


def _all_of(generator: Iterator[Any], out: Path) -> list[Any]:
    items: list[Any] = []
    try:
        items.extend(generator)
    except (packcall.PackcallError, KeyboardInterrupt):
        # Under another name, so that `out` is never mistaken for the whole.
        if items:
            with contextlib.suppress(OSError):
                kept = files.rescue(items, out, "partial")
                click.echo(f"The {len(items)} item(s) that arrived are in {kept}", err=True)
        raise
    return items
