import contextlib

import pytest

import packcall
from packcall_server import Registry, Server
from tests.support import on_link


@pytest.fixture(scope="module")
def echoes():
    """For each link, a function whose server unpacks a value, packs it again and sends it back."""
    app = Registry()
    app.function("echo")(lambda value: value)
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(Server(app, listen="127.0.0.1:0")).address
        clients = {link: packcall.connect(address, timeout=120, direct=link == "direct") for link in ("direct", "grpc")}
        yield {link: on_link(stack.enter_context(client), link).function("echo") for link, client in clients.items()}


@pytest.fixture
def echo(echoes, link):
    return echoes[link]


@pytest.fixture
def small_client(app, serve):
    """Of a server that takes calls of 8 MiB."""
    app.function("ignore")(lambda value: None)
    with packcall.connect(serve(max_call_bytes=8 << 20).address, timeout=120) as client:
        yield client
