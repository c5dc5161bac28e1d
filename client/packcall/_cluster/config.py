"""A client's settings, which are all that is pickled of it."""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass, field, fields
from multiprocessing.reduction import ForkingPickler
from typing import Any

from packcall._io.credentials import TLS, path_of


@dataclass(frozen=True)
class Config:
    addresses: tuple[str, ...]
    token: str | None = field(default=None, repr=False)
    tls: bool | TLS | None = None
    insecure: bool = False
    shared_memory: bool = True
    tensors: str = "numpy"
    timeout: float | None = None
    direct: bool = True
    wait: float | None = None
    # The LaneOffer of a server that has no gRPC, as a worker process is.
    only_lane: bytes = field(default=b"", repr=False)
    # The same in a client and in its copies in other processes, which may use each other's refs.
    family: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        if not self.addresses:
            raise ValueError("connect needs at least one address")
        if self.tensors not in ("numpy", "torch"):
            raise ValueError(f"tensors must be 'numpy' or 'torch', not {self.tensors!r}")
        if self.wait is not None and (isinstance(self.wait, bool) or math.isnan(self.wait) or self.wait < 0):
            raise ValueError(f"wait= takes the seconds to wait for a server, such as 30, not {self.wait!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        key = self.tls.key if isinstance(self.tls, TLS) else None
        if self.token is not None or self.only_lane or (key is not None and path_of(key) is None):
            raise TypeError(
                "a client with a token or a TLS key in memory cannot be pickled, except by multiprocessing, and nor "
                "can its functions, jobs and named values: the secret would be written out; connect again where needed"
            )
        return _reduce(self)


def _reduce(config: Config) -> tuple[Any, ...]:
    return Config, tuple(getattr(config, each.name) for each in fields(config))


ForkingPickler.register(Config, _reduce)
