"""Clients that tamper with the collector, so test_leaks.py runs each in a process of its own."""

import asyncio
import contextlib
import gc
import json
import sys
import threading

import numpy as np
import psutil

import packcall
from tests.calls.either import got, step, until
from tests.support import MIB


async def refs_in_cycles(client, server, count):
    refs = client.function("echo").options(keep=True).map(range(count))
    gc.freeze()  # What is imported need not be walked at every collection.
    gc.set_threshold(1)
    seen = 0
    while (ref := await step(refs)) is not None:
        cycle = [ref]
        cycle.append(cycle)
        seen += 1
        if seen % 500 == 0:
            assert await got(ref.fetch()) == seen - 1
    del cycle
    gc.collect()
    with packcall.connect(sys.argv[3]) as onlooker:
        await until(lambda: onlooker.status().refs == 0)
        return {"seen": seen, "stored_bytes": onlooker.status().stored_bytes}


async def calls_without_collector(client, server, count):
    async def one_of_each():
        assert len(await got(client.call("echo", np.ones(8 * MIB, np.uint8)))) == 8 * MIB
        with contextlib.suppress(ValueError):
            await got(client.call("fail", np.ones(8 * MIB, np.uint8)))
        with contextlib.suppress(packcall.BadArgument):
            await got(client.call("zeros", np.ones(8 * MIB, np.uint8), "surplus"))
        loop, started = asyncio.get_running_loop(), asyncio.Event()
        future = client.function("linger").submit(np.ones(8 * MIB, np.uint8), lambda: signal(loop, started))
        await started.wait()
        future.cancel()

    async def measure():
        with packcall.connect(sys.argv[3]) as onlooker:
            await until(lambda: onlooker.status().running_calls == onlooker.status().inflight_bytes == 0)
        ends = {"client": psutil.Process(), "server": server}
        memory = {f"{name} MiB": end.memory_full_info().uss // MIB for name, end in ends.items()}
        return memory | {
            "client threads": threading.active_count(),
            "server threads": await got(client.call("threads")),
        }

    await got(client.call("stop_collecting"))
    gc.disable()
    measurements = []
    for rounds in (8, count // 4):
        for _ in range(rounds):
            await one_of_each()
        measurements.append(await measure())
    return {name: measurements[1][name] - measurements[0][name] for name in measurements[0]}


def signal(loop, event):
    loop.call_soon_threadsafe(event.set)


async def main(scenario, kind, address, pid, count):
    client = (packcall.aio.connect if kind == "asyncio" else packcall.connect)(address)
    print(json.dumps(await globals()[scenario](client, psutil.Process(int(pid)), int(count))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
