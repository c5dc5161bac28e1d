"""`packcall job`."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from packcall_server._cli import arguments, call, connection, files, parsing
from packcall_server._cli.connection import Connection
from packcall_server._cli.rendering import table, to_json

_TIMES = ("created", "started", "ended")


@click.group()
def job() -> None:
    """Start calls that go on without this command, and follow them."""


@job.command(cls=parsing.CommandWithTail, params=connection.options(None), context_settings=call.TAKES_ANY_WORDS)
@call.key_option
@click.option("--job-timeout", type=parsing.seconds, metavar="SECONDS", help="End the job after this long.")
@click.argument("name")
@click.argument("words", nargs=-1, metavar="[ARG | KEY=ARG]...")
def spawn(
    name: str,
    words: Sequence[str],
    tail: list[str],
    key: str | None,
    job_timeout: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Start a job and print its id. Arguments are written as for `packcall call`."""
    call.refuse_unknown_flags([name, *words])
    with Connection(**flags).open() as client:
        args, kwargs = arguments.parse([*words, *tail], arguments.describe(client, name))
        function = client.function(name).options(progress=True, key=key)
        if job_timeout is not None:
            function = function.options(timeout=job_timeout)
        job_id = function.spawn(*args, **kwargs).id
    click.echo(to_json({"id": job_id}) if as_json else job_id)


@job.command("list", params=connection.options())
def list_jobs(as_json: bool, **flags: Any) -> None:
    """List your jobs and keyed calls, newest first."""
    with Connection(**flags).open() as client:
        jobs = client.jobs()
    if as_json:
        click.echo(to_json([dataclasses.asdict(each) for each in jobs]))
    elif jobs:
        rows = [(each.id, each.function, each.state, _local(each.created), each.key or "") for each in jobs]
        click.echo(table([("id", "function", "state", "created", "key"), *rows]))


@job.command(params=connection.options())
@click.argument("job_id", metavar="ID")
def show(job_id: str, as_json: bool, **flags: Any) -> None:
    """Show a job's state and times."""
    with Connection(**flags).open() as client:
        fields = dataclasses.asdict(client.job(job_id).status())
    rows = [(name, _local(value) if name in _TIMES else value) for name, value in fields.items() if value is not None]
    click.echo(to_json(fields) if as_json else table(rows))


@job.command(params=connection.options(None))
@call.out_option
@call.traceback_option
@click.argument("job_id", metavar="ID")
def wait(job_id: str, out: Path | None, show_traceback: bool, as_json: bool, **flags: Any) -> None:
    """Wait for a job and print its result. Ctrl-C and --timeout leave the job running."""
    if out is not None:
        files.check_writable(out)
    try:
        with Connection(**flags).open() as client, call.explaining(show_traceback):
            call.put_out(client.job(job_id).result(flags["timeout"]), out, as_json)
    except TimeoutError as error:
        raise click.ClickException(str(error)) from None


@job.command(params=connection.options())
@click.argument("job_id", metavar="ID")
def cancel(job_id: str, as_json: bool, **flags: Any) -> None:
    """Cancel one of your jobs, and print its state: another than `cancelled` if it had ended."""
    with Connection(**flags).open() as client:
        found = client.job(job_id)
        state = "cancelled" if found.cancel() else found.status().state
    click.echo(to_json({"state": state}) if as_json else state)


def _local(moment: float) -> str:
    return datetime.datetime.fromtimestamp(moment).astimezone().isoformat(" ", "seconds")
