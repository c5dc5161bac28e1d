"""Times `add(1, 2)` as JSON over HTTP, beside the same function written directly on the stack that packcall uses.

    python -m benchmarks.json_calls

That stack is Starlette on uvicorn, with httptools and uvloop. Each server has a process of its own, and the client is
the standard library's, on a connection that is kept open. It needs the `http` extra.
"""

import argparse
import http.client
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.measure import Spread
from benchmarks.rig import Child, listen
from benchmarks.workloads import Add, Session

TARGET = 1.5


def add(a: int, b: int) -> int:
    return a + b


@contextmanager
def serve_by_packcall() -> Iterator[str]:
    from packcall_server import Registry, Server

    app = Registry()
    app.function(add)
    with Server(app, listen="127.0.0.1:0", http="127.0.0.1:0") as server:
        yield server.http_address


@contextmanager
def serve_directly() -> Iterator[str]:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.requests import Request
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def on_a_thread(request: Request) -> JSONResponse:
        return JSONResponse(await run_in_threadpool(add, **await request.json()))

    async def on_the_loop(request: Request) -> JSONResponse:
        return JSONResponse(add(**await request.json()))

    app = Starlette(routes=[Route(f"/{each.__name__}", each, methods=["POST"]) for each in (on_a_thread, on_the_loop)])
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="error", timeout_keep_alive=3600)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=[[listening]])
        thread.start()
        try:
            yield f"127.0.0.1:{listening.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Client:
    def __init__(self, address: str, path: str) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=60)
        self._path = path

    def add(self, a: int, b: int) -> int:
        body = json.dumps({"a": a, "b": b}).encode()
        self._connection.request("POST", self._path, body, {"Content-Type": "application/json"})
        return json.loads(self._connection.getresponse().read())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.json_calls", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=400, help="in each round")
    options = parser.parse_args()

    with Child("packcall", listen, serve_by_packcall) as ours, Child("Starlette", listen, serve_directly) as theirs:
        own, direct = ours.receive(), theirs.receive()
        routes = {
            "packcall": (own, "/call/add"),
            "directly, on a thread, as Starlette runs a plain function": (direct, "/on_a_thread"),
            "directly, on the event loop, which a slow function would stall": (direct, "/on_the_loop"),
        }
        sessions = {name: Session(partial(Client, *route), server_pid=0) for name, route in routes.items()}
        rounds: dict[str, list[list[float]]] = {name: [] for name in routes}
        for _ in range(options.rounds):
            for name, session in sessions.items():
                rounds[name].append(Add("add", options.calls).turn(session)["add"])

    spreads = {name: Spread.of(each) for name, each in rounds.items()}
    print(f"| `add(1, 2)` as JSON | median | rounds | packcall's time / this (target: {TARGET} on a thread) |")
    print("| --- | --- | --- | --- |")
    for name, each in spreads.items():
        times = f"{each.median * 1e6:.0f} µs | {each.low * 1e6:.0f}-{each.high * 1e6:.0f} µs"
        print(f"| {name} | {times} | {spreads['packcall'].median / each.median:.2f} |")


if __name__ == "__main__":
    main()
