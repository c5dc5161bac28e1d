import contextlib

import pytest

import packcall
from tests.rights.team import AccessFile


@pytest.fixture
def access(tmp_path):
    return AccessFile(tmp_path / "access.toml")


@pytest.fixture
def team(serve, access):
    """Start a server for callers with the given rights."""

    def start(callers, **settings):
        return serve(access_file=access.write(callers), **settings)

    return start


@pytest.fixture
def connect_as():
    with contextlib.ExitStack() as clients:

        def connect(server, name, **how):
            return clients.enter_context(packcall.connect(server.address, token=f"token-of-{name}", timeout=30, **how))

        yield connect
