"""`add` as JSON over HTTP: by packcall, and written directly on the stack that packcall uses."""

import http.client
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def add(a: int, b: int) -> int:
    return a + b


@contextmanager
def serve() -> Iterator[str]:
    from packcall_server import Registry, Server

    app = Registry()
    app.function(add)
    with Server(app, listen="127.0.0.1:0", http="127.0.0.1:0") as server:
        yield str(server.http_address)


@contextmanager
def serve_directly() -> Iterator[str]:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.requests import Request
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def answer(request: Request) -> JSONResponse:
        return JSONResponse(await run_in_threadpool(add, **await request.json()))

    app = Starlette(routes=[Route("/call/add", answer, methods=["POST"])])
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
    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=60)
        self.close = self._connection.close

    def add(self, a: int, b: int) -> int:
        body = json.dumps({"a": a, "b": b}).encode()
        self._connection.request("POST", "/call/add", body, {"Content-Type": "application/json"})
        return int(json.loads(self._connection.getresponse().read()))
