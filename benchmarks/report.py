"""Results as Markdown."""

import operator
import os
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import distributions

from benchmarks.measure import Result, Spread
from benchmarks.peers import PEERS
from benchmarks.rows import Target

RELATIONS = {"≤": operator.le, "≥": operator.ge}
DISTRIBUTIONS = ("packcall", "grpcio", "numpy", "pyarrow", "torch", "apache-tvm", "pyzmq", "msgspec", "portal")


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def number(value: float) -> str:
    """Three digits, or all of those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 0.01 else f"{value:.3f}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{number(seconds * scale)} {unit}"


def quantity(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{number(value / 2**20)} MiB"
    return f"{number(1 / value)} calls/s" if unit == "seconds per call" else duration(value)


def cell(spread: Spread | None, unit: str) -> str:
    if spread is None:
        return ""
    if spread.low == spread.high:
        return quantity(spread.median, unit)
    return f"{quantity(spread.median, unit)} ±{(spread.high - spread.low) / spread.median / 2:.0%}"


def figures(result: Result) -> str:
    row = result.row
    if not result.figures:
        return f"### {row.title}\n\nIt failed."
    peers = [peer for peer in PEERS if any(peer == measured for measured, _ in result.figures)]
    names = dict.fromkeys(name for _, name in result.figures)
    grid = [
        ["", *names],
        *([peer, *(cell(result.figures.get((peer, name)), row.unit) for name in names)] for peer in peers),
    ]
    # The longer side runs down the page.
    header, *lines = zip(*grid, strict=True) if len(names) > max(3, len(peers)) else grid
    return "\n\n".join(filter(None, [f"### {row.title}", table(header, lines), row.note]))


def judged(target: Target, result: Result) -> list[str]:
    def shown(value: float) -> str:
        return quantity(value, result.row.unit) if target.bottom is None else f"{number(value)}×"  # noqa: RUF001

    medians = {figure: spread.median for figure, spread in result.figures.items()}
    top = medians.get(target.top)
    bottom = medians.get(target.bottom) if isinstance(target.bottom, tuple) else target.bottom or 1
    goal = f"{target.relation} {shown(target.bound)}"
    if top is None or bottom is None:
        return [target.text, goal, "", "not run"]
    is_met = RELATIONS[target.relation](top / bottom, target.bound)
    return [target.text, goal, shown(top / bottom), "met" if is_met else "**missed**"]


def targets(results: Iterable[Result]) -> str:
    lines = (judged(target, result) for result in results for target in result.row.targets)
    return "### Targets\n\n" + table(["time, unless it says otherwise", "target", "measured", "result"], lines)


def method(results: Iterable[Result]) -> str:
    measured = {peer for result in results for peer, _ in result.figures}
    installed = {each.name: each.version for each in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in DISTRIBUTIONS if name in installed)
    return "\n\n".join(
        [
            "### Method",
            table(["peer", "how it is used"], ([name, PEERS[name].description] for name in PEERS if name in measured)),
            "Each client and each server is a process of its own, on loopback, and the peers take turns in every round."
            " A peer that polls while idle is stopped between its turns."
            " An echo sends a float32 array there and back. Every result is checked, outside the timed part."
            " A figure is the median of its calls; ± is half the range of the rounds' medians.",
            f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()},"
            f" {versions}.",
        ]
    )
