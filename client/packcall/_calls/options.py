"""What `options(...)` sets, and what `on_stats` gets."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packcall._calls.logs import Logs
from packcall._protocol.metadata import metadata_problem
from packcall._protocol.names import MOST_KEY_BYTES

Progress = bool | Callable[[int, int], object] | None


@dataclass(frozen=True)
class CallStats:
    """Where one call's time went. `transfer_seconds` is all that was not the server's queue or the function."""

    bytes_sent: int
    bytes_received: int
    transfer_seconds: float
    queue_seconds: float
    run_seconds: float
    total_seconds: float
    # "grpc", or "direct" for the lane.
    transport: str = "grpc"
    # The version of each named value that the call was passed, or that a hook had loaded.
    versions: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    progress: Progress = None
    out: Any = None
    keep: bool = False
    on_stats: Callable[[CallStats], object] | None = None
    on_report: Callable[[dict[str, Any]], object] | None = None
    idempotent: bool = False
    time_repeat: int = 0
    logs: Logs = False
    latest: bool = False
    metadata: Mapping[str, str] | None = None
    # Not None for a job: empty for one that is spawned without a key.
    key: str | None = None
    spawn: bool = False
    # The client's default timeout bounds only the wait for a job. The function's own ends the job.
    has_own_timeout: bool = False
    # Only from a server to its worker.
    on_behalf_of: str | None = None
    first_callback: Callable[..., Any] | None = None
    # Whether it asks for nothing to be done at this end, and nothing of the server but what `keep` does.
    is_plain: bool = field(init=False, default=True)

    def __post_init__(self) -> None:
        if self.key is not None:
            self._check_job(self.key)
        check_timeout(self.timeout)
        # Found out later, this would cost the result of a call that has run.
        for name in ("on_stats", "on_report", "progress", "logs"):
            observer = getattr(self, name)
            if name.startswith("on_") and not (observer is None or callable(observer)):
                raise TypeError(f"{name}= takes a function, not {type(observer).__name__}")
            if observer and inspect.iscoroutinefunction(observer):
                raise TypeError(f"{name}= takes a plain function; an `async def` would never be awaited")
        extras = (
            self.progress,
            self.on_stats,
            self.on_report,
            self.logs,
            self.latest,
            self.metadata,
            self.on_behalf_of,
            self.first_callback,
        )
        object.__setattr__(self, "is_plain", not any(extras) and self.out is None and self.key is None)
        if self.metadata is not None:
            object.__setattr__(self, "metadata", _checked_copy(self.metadata))
        if self.keep and self.out is not None:
            raise ValueError("keep=True leaves the result on the server, so there is nothing to receive into out=")

    def _check_job(self, key: object) -> None:
        if not isinstance(key, str):
            raise TypeError(f"key= takes a str, not {type(key).__name__}")
        if not (key or self.spawn) or len(key.encode()) > MOST_KEY_BYTES:
            raise ValueError(f"key= takes from 1 to {MOST_KEY_BYTES} bytes, not {len(key.encode())}")
        if self.latest or self.on_report or self.time_repeat:
            raise ValueError(f"{'spawn' if self.spawn else 'key='} does not go with latest=, on_report= or timer")
        if callable(self.logs):
            raise ValueError("a job takes only logs=True, and only with spawn; `job.logs()` then has its output")
        if self.spawn and self.out is not None:
            raise ValueError("spawn receives no result, so there is nothing to receive into out=")


def _checked_copy(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata= takes a dict of str to str, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata= takes only str, but has {type(value).__name__} under {key!r}")
    if problem := metadata_problem(metadata):
        raise ValueError(problem)
    return dict(metadata)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and math.isnan(timeout):
        raise ValueError("a timeout must be a number of seconds, or None")
