import collections
import contextlib
import contextvars
import gc
import itertools
import os
import signal
import sys
import threading

import grpc  # noqa: F401  (Before any server does, as in the whole suite: that decides its fork handlers.)
import ml_dtypes  # noqa: F401  (Tests name bfloat16 and its kin.)
import pytest
from hypothesis import HealthCheck, settings

import packcall
from packcall_server import Registry, Server
from tests.support import ServerProcess
from tests.support.relay import Relay

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A background job has SIGINT ignored, and would pass that on to the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Many images set this, and each process that a test starts would then compile all of packcall again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Otherwise NumPy's threads spin for a while in each of them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if sys.version_info < (3, 11):
    # pytest-asyncio's runner there swaps `copy_context` for a moment, in every thread. Another thread's loop would
    # then run in the test's context, and the test's task, which cannot enter it, would never wake.
    from backports.asyncio.runner import runner as backport

    def patch_for_this_thread(target, name, new, patch=backport._patch_object):
        if target is not contextvars:
            return patch(target, name, new)
        thread, real = threading.get_ident(), contextvars.copy_context
        return patch(target, name, lambda: new() if threading.get_ident() == thread else real())

    backport._patch_object = patch_for_this_thread


@pytest.fixture
def app():
    """An empty registry. Registration is live, so a test may fill it after the server has started."""
    return Registry()


@pytest.fixture
def link():
    """The link that servers let calls take. The tests in calls/ and safety/ run over both."""
    return "direct"


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through torch and all the tests.


def pytest_generate_tests(metafunc):
    folder = metafunc.definition.path.parent.name
    is_wanted = folder in ("calls", "safety") or metafunc.definition.get_closest_marker("both_links")
    if is_wanted and "link" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("one_link"):
        metafunc.parametrize("link", ["direct", "grpc"])


@pytest.fixture
def serve(app, link):
    """Start a server in this process for `app`, or the given registries, with the given settings."""
    with contextlib.ExitStack() as servers:

        def start(*registries, **settings):
            settings = {"listen": "127.0.0.1:0", "grace": 1, "direct": link == "direct", **settings}
            return servers.enter_context(Server(*(registries or [app]), **settings))

        yield start


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def client(server):
    with packcall.connect(server.address) as client:
        yield client


@pytest.fixture
async def aio_client(server):
    async with packcall.aio.connect(server.address) as client:
        yield client


@pytest.fixture
def serve_process(tmp_path, link):
    """Run `packcall serve` with the given arguments, and wait until it is ready."""
    started, numbers = [], itertools.count()

    def start(*arguments, env=None):
        env = {"PACKCALL_DIRECT": str(link == "direct"), **(env or {})}
        started.append(ServerProcess(arguments, tmp_path / f"server-{next(numbers)}.log", env))
        return started[-1].wait_until_ready()

    yield start
    for server in started:
        server.stop(signal.SIGKILL)


@pytest.fixture
def relay_to():
    with contextlib.ExitStack() as relays:
        # Only Linux has all of 127.0.0.0/8.
        yield lambda server: relays.enter_context(
            Relay(server.address, sys.platform == "linux" and server.direct_address)
        )


LEFT_OUT = {
    "tests/languages/": "the grpcurl, TypeScript, C++, Go and tritonclient clients (make test-languages)",
    "tests/deployment/": "the container image, nginx and the Kubernetes files (make test-deployment)",
    "tests/": "long tests, and those that download or install (make test-slow)",
}


def pytest_terminal_summary(terminalreporter):
    deselected = [test for test in terminalreporter.stats.get("deselected", []) if test.get_closest_marker("slow")]
    groups = collections.Counter(
        next(what for folder, what in LEFT_OUT.items() if test.nodeid.startswith(folder)) for test in deselected
    )
    for what, count in groups.items():
        terminalreporter.write_line(f"Left out, {count} tests: {what}")
