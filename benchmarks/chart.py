"""One panel of bars for each row that compares packcall with its peers."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure import Result
from benchmarks.report import duration

OURS, THEIRS, FLOOR = "#1f6feb", "#8c959f", "#d0d7de"
# The axis ends at this many times packcall's time, or one slow peer would flatten all the other bars.
LONGEST_BAR = 4


def draw(results: Iterable[Result], path: Path) -> None:
    charted = [result for result in results if result.row.charted and result.figures]
    columns = min(2, len(charted))
    lines = -(-len(charted) // columns)
    figure = Figure(figsize=(5 * columns, 3.6 * lines), layout="constrained")
    for index, result in enumerate(charted, 1):
        draw_panel(figure.add_subplot(lines, columns, index), result)
    figure.supxlabel("Median time for one call; shorter is better. Hatched bars are cut short.", fontsize=9)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "packcall"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})


def draw_panel(axes: Axes, result: Result) -> None:
    _, name = next(iter(result.figures))
    times = {peer: spread.median for (peer, measured), spread in result.figures.items() if measured == name}
    ours = [seconds for peer, seconds in times.items() if peer in ("packcall", "packcall-tcp")]
    limit = min(max(times.values()), LONGEST_BAR * max(ours or times.values()))
    for peer, seconds in sorted(times.items(), key=lambda item: -item[1]):
        color = OURS if peer.startswith("packcall") else FLOOR if peer == "socket" else THEIRS
        hatch = "//" if seconds > limit else None
        bars = axes.barh(peer, min(seconds, limit), height=0.7, color=color, edgecolor="white", hatch=hatch)
        axes.bar_label(bars, [duration(seconds)], padding=3, fontsize=9)
    axes.set_title(result.row.title.replace("`", ""), loc="left", fontsize=11, fontweight="bold")
    axes.set(xlim=(0, limit * 1.25), xticks=[])
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
