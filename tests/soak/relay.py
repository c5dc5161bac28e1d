"""A relay for thousands of connections. The tests' own has two threads for each, which would starve each other."""

import asyncio
import contextlib
import socket
import struct
import threading

import uvloop

from tests.support.relay import hosts, port_of


class CrowdRelay:
    """Stands at another host with the server's own two ports, so it carries the lane too."""

    def __init__(self, *targets):
        host = next(hosts)
        self.address = f"{host}:{port_of(targets[0])}"
        self._transports = set()
        self._is_flowing = asyncio.Event()
        self._is_flowing.set()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="relay", daemon=True).start()
        for target in targets:
            self._run(self._listen(host, port_of(target)))

    def cut_after_freezing(self, seconds):
        self._run(self._cut(seconds))

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, host, port):
        await asyncio.start_server(lambda *near: self._carry(near, port), host, port, backlog=4096, limit=1 << 20)

    async def _cut(self, seconds):
        self._is_flowing.clear()
        await asyncio.sleep(seconds)
        for transport in list(self._transports):
            with contextlib.suppress(OSError, AttributeError):  # It has closed meanwhile.
                reset = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                transport.get_extra_info("socket").setsockopt(*reset)
            transport.abort()
        self._is_flowing.set()

    async def _carry(self, near, port):
        try:
            far = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        except OSError:
            return near[1].close()
        transports = {near[1].transport, far[1].transport}
        self._transports |= transports
        await asyncio.gather(self._pump(near[0], far[1]), self._pump(far[0], near[1]))
        self._transports -= transports

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError, RuntimeError):  # uvloop's error for a write to what has closed.
            while data := await reader.read(1 << 20):
                await self._is_flowing.wait()
                writer.write(data)
                await writer.drain()
        await self._is_flowing.wait()
        writer.close()
