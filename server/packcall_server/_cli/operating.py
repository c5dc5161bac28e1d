"""The operator's commands: calls, who holds what, and tokens."""

from __future__ import annotations

import os
import secrets
from pathlib import Path
from typing import Any

import click

from packcall import Client
from packcall._client import ask_each
from packcall._errors import NotFound, PackcallError
from packcall.v1 import service_pb2 as pb
from packcall_server._access import access_file
from packcall_server._cli import connection, parsing
from packcall_server._cli.connection import ClientCommand
from packcall_server._cli.parsing import format_size
from packcall_server._cli.rendering import printable, table, to_json

_TOKEN_BYTES = 32


@click.command(cls=ClientCommand)
@click.argument("call_id", metavar="[ID]", default="")
def calls(client: Client, call_id: str, as_json: bool) -> None:
    """List the waiting and running calls and jobs. With an ID, show where that one is in its code."""
    answers = _ask_each(client, "ListCalls", pb.ListCallsRequest(id=call_id.strip()), pb.ListCallsResponse)
    rows = [_call_row(call, server, bool(call_id)) for server, answer in answers.items() for call in answer.calls]
    _list(rows, ("id", "function", "caller", "client", "kind", "state", "age", "bytes"), answers, "no calls", as_json)
    if call_id and not as_json:
        for frame in (frame for row in rows for frame in row["stack"]):
            click.echo(printable(f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}'))
            click.echo(printable(f"    {frame['text']}"))


@click.command(cls=ClientCommand)
@click.argument("call_id", metavar="ID")
def cancel(client: Client, call_id: str, as_json: bool) -> None:
    """End a call or a job that `packcall calls` lists. Its caller gets Cancelled."""
    answers = _ask_each(client, "CancelCall", pb.CancelCallRequest(id=call_id.strip()), pb.CancelCallResponse)
    for server, answer in answers.items():
        call = answer.call
        click.echo(to_json(_call_row(call, server)) if as_json else printable(f"cancelled {call.id}: {call.function}"))


@click.command(cls=ClientCommand)
def refs(client: Client, as_json: bool) -> None:
    """Show who holds how much in refs."""
    answers = _ask_each(client, "ListHolders", pb.ListHoldersRequest(), pb.ListHoldersResponse)
    rows = [
        {
            "caller": holder.caller or None,
            "client": holder.client,
            "refs": holder.refs,
            "bytes": holder.bytes,
            "silent": holder.silent_seconds,
            "server": server,
        }
        for server, answer in answers.items()
        for holder in answer.holders
    ]
    _list(rows, ("caller", "client", "refs", "bytes", "silent"), answers, "no refs", as_json)


@click.command(cls=ClientCommand)
@click.argument("caller", default="")
@click.confirmation_option(prompt="Its refs go stale, and its keys can run again. Go on?")
def clear(client: Client, caller: str, as_json: bool) -> None:
    """Free a caller's refs, and its ended jobs with their keys. With no access file, name no caller."""
    answers = _ask_each(client, "ClearCaller", pb.ClearCallerRequest(caller=caller.strip()), pb.ClearCallerResponse)
    for server, answer in answers.items():
        row = {"refs": answer.refs, "jobs": answer.jobs, "server": server}
        click.echo(to_json(row) if as_json else printable(f"{server}: cleared {answer.refs} refs, {answer.jobs} jobs"))


@click.command()
@click.argument("name")
@click.option("--call", multiple=True, metavar="PATTERN", help="Functions and classes that it may call.")
@click.option("--read", multiple=True, metavar="PATTERN", help="Named values that it may read.")
@click.option("--publish", multiple=True, metavar="PATTERN", help="Named values that it may publish and delete.")
@click.option("--admin", is_flag=True, help="It may list and cancel everyone's calls.")
@click.option("--upload", is_flag=True, help="It may upload libraries, and so run any code.")
@click.option("--max-calls", type=click.INT, metavar="N", help="Its calls in flight.")
@click.option("--max-stored-bytes", type=parsing.byte_size, metavar="SIZE", help="What it may keep on the server.")
@click.option("--save", type=Path, metavar="FILE", help="Write the token to this new file, which only you can read.")
def token(name: str, save: Path | None, **rights: Any) -> None:
    """Make a token, and print its entry for the access file. The token itself goes to standard error."""
    secret = secrets.token_hex(_TOKEN_BYTES)
    given = {key: value for key, value in sorted(rights.items()) if value or type(value) is int}
    entry = access_file.entry_for(name, secret, given)
    try:
        access_file.parse(entry)
        if save is not None:
            with open(save.expanduser(), "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(f"{secret}\n")
    except (OSError, ValueError) as error:
        raise click.ClickException(printable(str(error))) from None
    if save is None:
        click.echo(f"The token of {name}, which is shown only this once:\n{secret}", err=True)
    # The blank line comes first, since the file that this is added to may not end in one.
    click.echo(f"\n{entry}", nl=False)


def _ask_each(client: Client, method: str, request: Any, response_class: type[Any]) -> dict[str, Any]:
    """The answers by address. A replica that fails is named, and that is an error only if none has answered."""
    outcomes = ask_each(client, method, request, response_class, connection.timeout())
    answers = {server: each for server, each in outcomes.items() if not isinstance(each, PackcallError)}
    failures = {server: each for server, each in outcomes.items() if server not in answers}
    if not answers:
        raise min(failures.values(), key=lambda error: isinstance(error, NotFound))
    for server, error in failures.items():
        if not isinstance(error, NotFound):
            click.echo(printable(f"{server}: {type(error).__name__}: {error}"), err=True)
    return answers


def _call_row(call: pb.CallInfo, server: str, has_stack: bool = False) -> dict[str, Any]:
    row: dict[str, Any] = {
        "id": call.id,
        "function": call.function,
        "caller": call.caller or None,
        "client": call.client,
        "kind": "job" if call.is_job else "call",
        "state": call.state,
        "age": round(call.age_seconds, 3),
        "bytes": call.bytes,
        "transport": call.transport,
        "server": server,
    }
    if has_stack:
        row["stack"] = [
            {key: getattr(each, key) for key in ("file", "line", "function", "text")} for each in call.stack
        ]
    return row


def _list(rows: list[Any], columns: tuple[str, ...], answers: dict[str, Any], if_none: str, as_json: bool) -> None:
    columns += ("server",) if len(answers) > 1 else ()
    if as_json:
        click.echo(to_json(rows))
    else:
        lines = [[_cell(column, row[column]) for column in columns] for row in rows]
        click.echo(table([[column.upper() for column in columns], *lines]) if rows else if_none)
    if left_out := sum(answer.left_out for answer in answers.values()):
        click.echo(f"and {left_out} more", err=True)


def _cell(column: str, value: Any) -> str:
    if column == "bytes":
        return format_size(value)
    return f"{value:.1f} s" if isinstance(value, float) else "-" if value in (None, "") else str(value)


COMMANDS = (calls, cancel, clear, refs, token)
