"""`packcall demo`: a server and a client in one process, with a real socket between them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

import packcall
from packcall_server import Registry, Server
from packcall_server._cli import parsing
from packcall_server._cli.rendering import item_for_people

_ROUND_TRIPS = 3

app = Registry()


@app.function
def add(a: int, b: int = 1) -> int:
    return a + b


@app.function
def squares(count: int) -> Iterator[int]:
    for number in range(count):
        yield number**2


@app.function
def echo(value: Any) -> Any:
    return value


@click.command()
@click.option(
    "--size", type=parsing.byte_size, default="256MiB", show_default=True, metavar="SIZE", help="Of the large tensor."
)
def demo(size: int) -> None:
    """Start a server, call it over each link, stream a large tensor and check the results."""
    # Without shared memory, so that the rate is that of the path between two machines.
    server = Server(app, listen="127.0.0.1:0", shared_memory=False)
    try:
        with server:
            click.echo(f"Serving on {server.address}")
            for link, direct in (("the direct lane", True), ("gRPC alone", False)):
                click.echo(f"\nOver {link}:")
                with packcall.connect(server.address, direct=direct) as client:
                    _make_small_calls(client)
                    _stream_tensor(client, size)
    except (packcall.PackcallError, MemoryError) as error:
        raise click.ClickException(f"{type(error).__name__}: {error}") from None
    click.echo("\nAll results are correct.")


def _make_small_calls(client: packcall.Client) -> None:
    nested = {"name": "matrix", "rows": np.arange(6, dtype=np.float32).reshape(2, 3)}
    _show("add(1, b=2)", client.call("add", 1, b=2), 3)
    _show("echo(nested)", client.call("echo", nested), nested)
    _show("squares(5)", list(client.call("squares", 5)), [0, 1, 4, 9, 16])
    try:
        client.call("add", "one")
    except packcall.BadArgument as error:
        click.echo(f'add("one") -> BadArgument: {error}')
    else:
        raise click.ClickException('add("one") was not refused')


def _show(call: str, result: Any, expected: Any) -> None:
    shown, wanted = item_for_people(result), item_for_people(expected)
    if shown != wanted:
        raise click.ClickException(f"{call} gave {shown}, not {wanted}")
    click.echo(f"{call} -> {shown}")


def _stream_tensor(client: packcall.Client, size: int) -> None:
    tensor = np.random.default_rng(0).random(size // 4, np.float32)
    best = min(_time_echo(client, tensor) for _ in range(_ROUND_TRIPS))
    rate = parsing.format_size(int(2 * tensor.nbytes / best))
    click.echo(
        f"echo({parsing.format_size(tensor.nbytes)} of float32) -> there and back in {best:.3f} s, {rate}/s"
        f" (best of {_ROUND_TRIPS})"
    )


def _time_echo(client: packcall.Client, tensor: np.ndarray[Any, Any]) -> float:
    began = time.perf_counter()
    echoed = client.call("echo", tensor)
    elapsed = time.perf_counter() - began
    if echoed.dtype != tensor.dtype or not np.array_equal(echoed, tensor):
        raise click.ClickException("the tensor came back changed")
    return elapsed
