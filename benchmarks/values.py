"""Times an echo of each kind of bulky value beside a tensor of the same size, and prints Markdown."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from PIL import Image

import packcall
from tests.support import ServerProcess


def values_of(size: int) -> dict[str, Any]:
    numbers = np.arange(size // 8, dtype=np.float64)
    side, half = int((size / 3) ** 0.5), numbers[: size // 16]
    return {
        "tensor": numbers,
        "datetime64 array": numbers.astype("M8[ns]"),
        "structured array": numbers.view("i4,f4"),
        "bytearray": bytearray(size),
        "Arrow table": pa.table({"a": numbers}),
        "DataFrame of 8 columns": pd.DataFrame(numbers.reshape(8, -1).T),
        "RGB image": Image.new("RGB", (side, side), "red"),
        "SciPy csr array": scipy.sparse.csr_array((half, np.arange(len(half)), [0, len(half)])),
        "half a tensor, twice": [half, half],
        "list of ints, one for each 64 bytes": list(range(size // 64)),
    }


def median_seconds(echo: packcall.Function, value: Any, rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        echo(value)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.values", description=__doc__)
    parser.add_argument("--mib", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(["packcall_server.conformance"], Path(folder, "log"))
        try:
            with packcall.connect(server.wait_until_ready().address, shared_memory=False) as client:
                echo, values = client.function("echo"), values_of(options.mib << 20)
                seconds = {name: median_seconds(echo, value, options.rounds) for name, value in values.items()}
        finally:
            server.stop()
    print(f"| echo of {options.mib} MiB, TCP | ms | over a tensor's |\n| --- | --- | --- |")
    for name, each in seconds.items():
        print(f"| {name} | {each * 1e3:.1f} | {each / seconds['tensor']:.2f} |")


if __name__ == "__main__":
    main()
