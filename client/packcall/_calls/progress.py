"""`progress=`: a function of (bytes done, bytes in all) for each transfer, or a bar on a terminal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_BAR_DELAY_SECONDS = 0.3
_LABELS = {"send": "sending", "receive": "receiving"}


class ProgressReporter:
    def __init__(self, progress: bool | Callable[[int, int], object]) -> None:
        self._report = progress if callable(progress) else None
        self._bar: Any = None

    def update(self, direction: str, done: int, total: int) -> None:
        if self._report is not None:
            self._report(done, total)
            return
        if self._bar is None:
            from tqdm import tqdm

            # disable=None draws only on a terminal.
            self._bar = tqdm(
                desc=_LABELS[direction], total=total, unit="B", unit_scale=True, unit_divisor=1024, leave=False,
                delay=_BAR_DELAY_SECONDS, disable=None,
            )  # fmt: skip
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
