"""The share of a function's capacity that is answered in time, when calls come at twice that rate."""

import argparse
import asyncio
import random
import subprocess
import sys
import time

import packcall
from packcall_server import Registry

RUN_SECONDS = 0.05
TIMEOUT_RUNS = 10

app = Registry()
app.function("slot", concurrency=1)(lambda rows: time.sleep(RUN_SECONDS) or rows)
app.function("batch", batch=4, rows=("rows",))(lambda rows: time.sleep(RUN_SECONDS) or rows)


async def answered_share(client: packcall.aio.Client, name: str, at_once: int, seconds: float) -> float:
    await client.call(name, [0])
    function, arrivals = client.function(name).options(timeout=TIMEOUT_RUNS * RUN_SECONDS), random.Random(0)
    capacity, started = at_once / RUN_SECONDS, time.monotonic()
    due, calls = started, []
    while (due := due + arrivals.expovariate(2 * capacity)) < started + seconds:
        await asyncio.sleep(due - time.monotonic())
        calls.append(function.submit([0]))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return outcomes.count([0]) / (capacity * (time.monotonic() - started))


async def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    command = [sys.executable, "-m", "packcall_server", "serve", __file__, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "listening on" in line).split()[-1]
            print("| function | capacity answered in time |\n| --- | --- |")
            async with packcall.aio.connect(address) as client:
                for name, policy, at_once in (("slot", "concurrency=1", 1), ("batch", "batch=4", 4)):
                    print(f"| `{policy}` | {await answered_share(client, name, at_once, seconds):.0%} |")
        finally:
            server.terminate()


if __name__ == "__main__":
    asyncio.run(main())
