"""Times a small call that is plain, keyed or spawned, with a store and without, and prints Markdown."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import packcall
from tests.support import ServerProcess


def median_seconds(call: Callable[[int], object], rounds: int) -> float:
    times = []
    for number in range(rounds):
        start = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(flags: list[str], log: Path, rounds: int) -> dict[str, float]:
    server = ServerProcess(["packcall_server.conformance", *flags], log)
    try:
        with packcall.connect(server.wait_until_ready().address) as client:
            echo = client.function("echo")
            ways: dict[str, Callable[[int], object]] = {
                "plain": echo,
                "with a new key": lambda number: echo.options(key=str(number))(number),
                "a repeat": lambda number: echo.options(key=str(number))(number),
                "spawn, then result": lambda number: echo.spawn(number).result(),
            }
            return {name: median_seconds(way, rounds) for name, way in ways.items()}
    finally:
        server.stop()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        in_memory = measure([], Path(folder, "log"), rounds)
        in_folder = measure(["--store", f"{folder}/store"], Path(folder, "log"), rounds)
    print("| `echo(1)`, µs | no store | a folder |\n| --- | --- | --- |")
    for name, seconds in in_memory.items():
        print(f"| {name} | {seconds * 1e6:.0f} | {in_folder[name] * 1e6:.0f} |")


if __name__ == "__main__":
    main()
