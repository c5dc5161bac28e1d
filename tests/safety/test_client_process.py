"""A client among what else its process does: fork, proxy variables and exit."""

import os
import socket

import pytest

import packcall
from tests.safety.peers import port_of, run_python
from tests.support import wait_until


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_fork_a_client_fails_at_once_and_leaves_the_parent_alone(app, server, ran):
    app.function("count")(lambda: iter(range(1000)))
    source = """
        import gc, os, signal, sys, time, packcall
        client = packcall.connect(sys.argv[1])
        refs, items = [client.put(number) for number in range(3)], client.call("count")
        echo = client.function("echo")
        mapped = echo.map(range(1000))
        assert next(items) == next(mapped) == echo.submit(0).result() == 0
        if os.fork() == 0:
            signal.alarm(20)
            for attempt in (
                echo, echo.submit, refs[0].fetch, client.info, lambda: list(echo.map([1])), lambda: list(items),
                lambda: list(mapped), lambda: packcall.connect(sys.argv[1]).call("echo"),
            ):
                try:
                    attempt()
                except packcall.PackcallError as error:
                    print("spawn" in str(error))
            refs.pop().release()
            del refs, items, mapped, attempt
            gc.collect()
            client.close()
            sys.exit(0)
        print(os.wait()[1])
        print([ref.fetch() for ref in refs], sum(items), sum(mapped), client.status().refs)
    """
    done = run_python(source, server.address)
    assert done.stdout.splitlines() == [*["True"] * 8, "0", "[0, 1, 2] 499500 499500 3"], done.stderr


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
            with packcall.connect(address, timeout=10) as client:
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
    done = run_python(SCRIPTS[script], server.address)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")
    with packcall.connect(server.address) as observer:
        # The lease would last a minute.
        wait_until(lambda: (status := observer.status()).refs == status.streams == 0)
