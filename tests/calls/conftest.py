import pytest

import packcall
from tests.calls.either import Latch, got


@pytest.fixture(params=[packcall.connect, packcall.aio.connect], ids=["blocking", "asyncio"])
async def connect(request):
    """Connect with each of the two clients in turn."""
    clients = []

    def open_client(address, **options):
        clients.append(request.param(address, **options))
        return clients[-1]

    yield open_client
    for client in clients:
        await got(client.close())


@pytest.fixture
def client(server, connect):
    return connect(server.address)


@pytest.fixture
def status():
    """Ask a server for its status, as an onlooker."""
    onlookers = {}

    def ask(server):
        if server.address not in onlookers:
            onlookers[server.address] = packcall.connect(server.address, timeout=30)
        return onlookers[server.address].status()

    yield ask
    for onlooker in onlookers.values():
        onlooker.close()


@pytest.fixture
def latch(serve):
    """It depends on `serve` so that it opens before the servers stop."""
    latch = Latch()
    yield latch
    latch.open()
