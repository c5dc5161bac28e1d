"""The program that answers --health-listen. It is run by its path, and imports nothing of packcall's.

Each line of its input is the server's statuses. Its loop reads one before it answers any check that came later.
"""

import asyncio
import json
import os
import signal
import sys

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc


async def serve(address: str, options: list[tuple[str, int]], silent_seconds: float, statuses: dict[str, int]) -> None:
    servicer, lines = health.aio.HealthServicer(), asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    server = grpc.aio.server(options=[(name, value) for name, value in options])
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    port = server.add_insecure_port(address)
    await server.start()
    os.write(1, b"%d" % port)
    shown = None
    while statuses:
        if statuses != shown:
            for service, status in (shown := statuses).items():
                await servicer.set(service, status)
        try:
            statuses = json.loads(await asyncio.wait_for(lines.readline(), silent_seconds) or "{}")
        except asyncio.TimeoutError:
            statuses = dict.fromkeys(statuses, health_pb2.HealthCheckResponse.NOT_SERVING)
    await server.stop(None)


if __name__ == "__main__":
    # systemd sends it to every process, and a server that drains is still asked how it is.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    asyncio.run(serve(*json.loads(sys.argv[1])))
