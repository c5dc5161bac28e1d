"""A client among what else its process does: proxy variables and exit."""

import socket
import textwrap

import pytest

import packcall
from tests.safety.peers import port_of, run_python
from tests.support import wait_until


def test_proxy_variables_never_capture_loopback(serve, ran, dns, monkeypatch, tmp_path):
    dns.append("127.0.0.1")
    port = port_of(serve())
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.setblocking(False)
        for variable in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for variable in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(variable, raising=False)
        for address in (f"127.0.0.1:{port}", f"LocalHost:{port}", f"dns:///replicas.test:{port}"):
            with packcall.connect(address, timeout=30) as client:
                assert client.call("echo", 1) == 1
        with pytest.raises(BlockingIOError):
            proxy.accept()


SCRIPTS = {
    "blocking": """
        import sys, numpy, packcall
        client = packcall.connect(sys.argv[1])
        ref, items = client.put(numpy.zeros(1 << 20)), client.call("count")
        next(items)
        waiting = client.function("hold").submit()
        print(client.call("echo", 1))
    """,
    "asyncio": """
        import asyncio, sys, packcall
        async def main():
            global ref, items
            client = packcall.aio.connect(sys.argv[1])
            ref, items = await client.put(1), await client.call("count")
            await anext(items)
            print(await client.call("echo", 1))
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_that_never_closes_exits_silently_and_frees_what_it_held(app, server, ran, gate, script):
    app.function("count")(lambda: iter(range(1000)))
    # An exit waits only a moment for the server, and a loaded machine may need more.
    patience = "from packcall._cluster import session; session._EXIT_SECONDS = 30"
    done = run_python(patience + textwrap.dedent(SCRIPTS[script]), server.address)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
    with packcall.connect(server.address) as observer:
        # The lease would last a minute.
        wait_until(lambda: (status := observer.status()).refs == status.streams == 0)
