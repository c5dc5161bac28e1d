import functools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.safety.peers import SERVED


@pytest.fixture
def spawn(serve_process):
    """Run served.py in a process of its own, with the given flags."""
    return functools.partial(serve_process, SERVED)


@pytest.fixture
def background():
    """Run a function on another thread, and return its future."""
    pool = ThreadPoolExecutor(32)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def ran(app):
    """The arguments that the function `note` has run with."""
    arguments = []
    app.function("note")(lambda value=None: arguments.append(value))
    app.function("echo")(lambda value=None: value)
    return arguments


@pytest.fixture
def gate(app):
    """The function `hold` returns once this is set."""
    event = threading.Event()
    app.function("hold")(lambda value=None: event.wait(60))
    yield event
    event.set()


@pytest.fixture
def dns(monkeypatch):
    """The loopback hosts that replicas.test stands for. A test may change them at any time."""
    hosts, resolve = [], socket.getaddrinfo

    def getaddrinfo(host, port, *args, **kwargs):
        if host != "replicas.test":
            return resolve(host, port, *args, **kwargs)
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return hosts
