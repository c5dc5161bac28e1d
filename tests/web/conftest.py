import contextlib
import hashlib

import pytest

import packcall
from tests.web.client import Web


@pytest.fixture
def serve_web(serve):
    """Start a server with `--http` and the given settings, and return a client of that port."""
    for module in ("httptools", "PIL", "python_multipart", "starlette", "uvicorn"):
        pytest.importorskip(module)
    return lambda *registries, **settings: Web(serve(*registries, http="127.0.0.1:0", **settings))


@pytest.fixture
def web(serve_web):
    return serve_web()


@pytest.fixture
def client_of():
    """A packcall client of the same server."""
    with contextlib.ExitStack() as clients:
        yield lambda web, **options: clients.enter_context(packcall.connect(web.server.address, **options))


@pytest.fixture
def access_file(tmp_path):
    """Each caller's token is its name."""
    rights = {"boss": 'admin = true\ncall = ["*"]\nread = ["*"]\npublish = ["*"]', "robot": 'call = ["spin", "note"]'}
    entries = (
        f'[callers.{name}]\ntoken_sha256 = "{hashlib.sha256(name.encode()).hexdigest()}"\n{given}\n'
        for name, given in rights.items()
    )
    (tmp_path / "access.toml").write_text("".join(entries))
    return tmp_path / "access.toml"
