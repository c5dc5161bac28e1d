import pytest

import packcall
from packcall_server import Registry, Server


@pytest.fixture(scope="module")
def echo():
    """Sends a value to a server, which unpacks it, packs it again and sends it back."""
    app = Registry()
    app.function("echo")(lambda value: value)
    with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address, timeout=120) as client:
        yield client.function("echo")


@pytest.fixture
def small_client(app, serve):
    """Of a server that takes calls of 8 MiB."""
    app.function("ignore")(lambda value: None)
    with packcall.connect(serve(max_call_bytes=8 << 20).address, timeout=120) as client:
        yield client
