"""Times packcall beside other RPC systems, and prints Markdown."""

import argparse
import dataclasses
from collections.abc import Collection
from pathlib import Path

from benchmarks import report
from benchmarks.measure import measure
from benchmarks.peers import PEERS
from benchmarks.rows import ROWS, Row


def with_peers(row: Row, peers: Collection[str]) -> Row:
    return dataclasses.replace(row, cases=[(setup, workload) for setup, workload in row.cases if setup.peer in peers])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        choices=[*ROWS, *PEERS],
        metavar="NAME",
        help=f"rows ({', '.join(ROWS)}) and peers ({', '.join(PEERS)}); naming none of a kind means all of it",
    )
    parser.add_argument("--targets", action="store_true", help="run only the rows and peers that targets compare")
    parser.add_argument("--rounds", type=int, help="this many rounds, instead of each row's own number")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the add and echo rows in this .svg or .png")
    options = parser.parse_args()

    rows = [ROWS[name] for name in ROWS if name in options.only] or list(ROWS.values())
    peers = [name for name in PEERS if name in options.only] or list(PEERS)
    rows = [with_peers(row, row.peers_in_targets() & set(peers) if options.targets else peers) for row in rows]
    rows = [row for row in rows if row.cases]
    if not rows:
        parser.error("none of those rows runs any of those peers")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.chart and not any(row.charted for row in rows):
        parser.error("--chart needs an add or echo row")
    if options.chart and (options.chart.suffix not in (".svg", ".png") or not options.chart.parent.is_dir()):
        parser.error("--chart takes a .svg or .png file in a folder that exists")

    results = []
    for result in measure(rows, options.rounds):
        print(report.figures(result), end="\n\n", flush=True)
        results.append(result)
    print(report.targets(results), report.method(results), sep="\n\n")
    if options.chart:
        from benchmarks import chart  # matplotlib is slow to import.

        chart.draw(results, options.chart)
    if not all(result.figures for result in results):
        raise SystemExit("some rows failed")


if __name__ == "__main__":
    main()
