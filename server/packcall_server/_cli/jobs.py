"""`packcall job`."""

from __future__ import annotations

import dataclasses
import datetime
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from packcall import Client, Job
from packcall._calls import logs
from packcall._errors import Unavailable
from packcall._io.waiter import deadline_after, seconds_until
from packcall._remote.job import next_change
from packcall.v1.service_pb2 import GetJobResponse
from packcall_server._cli import arguments, call, connection, parsing
from packcall_server._cli.rendering import printable, table, to_json

_TIMES = ("created", "started", "ended")
_REDRAW_SECONDS = 0.2


@click.group(cls=connection.ClientGroup)
def job() -> None:
    """Start calls that go on without this command, and follow them."""


@job.command(cls=call.CallCommand)
@click.option("--job-timeout", type=parsing.seconds, metavar="SECONDS", help="End the job after this long.")
@click.option("--logs", "keeps_logs", is_flag=True, help="Keep the end of its output, for `packcall job logs`.")
def spawn(
    client: Client,
    name: str,
    words: Sequence[str],
    key: str | None,
    job_timeout: float | None,
    keeps_logs: bool,
    as_json: bool,
) -> None:
    """Start a job and print its id. Arguments are written as for `packcall call`."""
    args, kwargs = arguments.parse(words, arguments.describe(client, name))
    function = client.function(name).options(progress=True, key=key, logs=keeps_logs)
    if job_timeout is not None:
        function = function.options(timeout=job_timeout)
    job_id = function.spawn(*args, **kwargs).id
    click.echo(to_json({"id": job_id}) if as_json else job_id)


@job.command("list")
def list_jobs(client: Client, as_json: bool) -> None:
    """List your jobs and keyed calls, newest first."""
    jobs = client.jobs()
    if as_json:
        click.echo(to_json([dataclasses.asdict(each) for each in jobs]))
    elif jobs:
        rows = [(each.id, each.function, each.state, _local(each.created), each.key or "") for each in jobs]
        click.echo(table([("id", "function", "state", "created", "key"), *rows]))


@job.command()
@click.argument("job_id", metavar="ID")
def show(client: Client, job_id: str, as_json: bool) -> None:
    """Show a job's state, times and newest report."""
    fields = dataclasses.asdict(client.job(job_id).status())
    shown = {**dict.fromkeys(_TIMES, _local), "report": to_json}
    rows = [(name, shown.get(name, str)(value)) for name, value in fields.items() if value is not None]
    click.echo(to_json(fields) if as_json else table(rows))


@job.command(timeout=None)
@call.out_option
@call.traceback_option
@click.argument("job_id", metavar="ID")
def wait(client: Client, job_id: str, out: Path | None, as_json: bool) -> None:
    """Wait for a job and print its result. Ctrl-C and --timeout leave the job running."""
    call.put_out(_result(client.job(job_id), connection.timeout()), out, as_json)


@job.command("logs")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.argument("job_id", metavar="ID")
def show_logs(client: Client, job_id: str, follow: bool, as_json: bool) -> None:
    """Print the end of the output of a job that was spawned with --logs."""

    def show(text: str) -> None:
        click.echo(to_json({"logs": text})) if as_json else logs.show(False, text)

    found, seen = client.job(job_id), GetJobResponse()
    if not follow:
        return show(found.logs())
    while not seen.job.ended:
        shown, seen = seen.logged, next_change(found, seen, with_logs=True)
        if (new := seen.logged - shown) > len(seen.logs):
            click.echo(f"[{new - len(seen.logs)} characters here are no longer kept]", err=True)
        if new > 0:
            show(seen.logs[-new:])


@job.command()
@click.argument("job_id", metavar="ID")
def cancel(client: Client, job_id: str, as_json: bool) -> None:
    """Cancel one of your jobs, and print its state: another than `cancelled` if it had ended."""
    found = client.job(job_id)
    state = "cancelled" if found.cancel() else found.status().state
    click.echo(to_json({"state": state}) if as_json else state)


def _result(found: Job, timeout: float | None) -> Any:
    """On a terminal, show its reports meanwhile. Those with `step` and `total` move a bar."""
    if not sys.stderr.isatty():
        return found.result(timeout)
    from tqdm import tqdm

    deadline = deadline_after(timeout)
    with tqdm(unit=" steps", leave=False, miniters=0, delay=_REDRAW_SECONDS) as bar:
        while seconds_until(deadline) != 0:
            try:
                status = found.status()
            except Unavailable:
                break  # `result` knows how to get back to it.
            if status.ended:
                break
            _draw(bar, dict(status.report or {}))
            time.sleep(_REDRAW_SECONDS)
    return found.result(seconds_until(deadline))


def _draw(bar: Any, report: dict[str, Any]) -> None:
    step, total = (report.pop(name) if type(report.get(name)) is int else None for name in ("step", "total"))
    bar.total = total
    bar.set_postfix_str(printable(" ".join(f"{name}={to_json(value)}" for name, value in report.items())), False)
    bar.update((step or 0) - bar.n)


def _local(moment: float) -> str:
    return datetime.datetime.fromtimestamp(moment).astimezone().isoformat(" ", "seconds")
