"""A server's settings. Each field is a keyword of `Server`, a flag of `packcall serve` and a PACKCALL_* variable."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packcall import _resources
from packcall._addresses import is_loopback, is_unix, split
from packcall._values.decode import ValueLimits
from packcall._values.encode import MAX_DEPTH

logger = logging.getLogger("packcall.serve")

# A client with one stream takes four: its lane, its gRPC connection, and its shared memory with that one's socket.
FILES_FOR_EACH_STREAM = 4
# For the server itself, the store, the workers and the user's code.
SPARE_FILES = 64
_VALUE_LIMITS = ValueLimits()


def _setting(default: Any, takes: str | None, description: str, *, limit: bool = False) -> Any:
    """`takes` is what the help calls its value, or None for a switch. A callable default is computed."""
    metadata = {"takes": takes, "help": description, "limit": limit}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def _limit(default: int | Callable[[], int], takes: str, description: str) -> Any:
    return _setting(default, takes, description, limit=True)


def _memory_share(parts: int, of: int) -> Callable[[], int]:
    return lambda: _resources.memory_bytes() * parts // of


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = _setting("127.0.0.1:50051", "ADDRESS", "Where to listen: HOST:PORT or unix:PATH.")
    health_listen: str | None = _setting(
        None, "ADDRESS", "A second, plaintext address that answers only health checks."
    )
    direct: bool = _setting(True, None, "Offer clients the direct lane, a plain socket that is quicker than gRPC.")
    direct_listen: str | None = _setting(
        None, "[HOST]:PORT", "The lane's HOST:PORT, or :PORT on --listen's host. By default, a free port there."
    )
    http: str | None = _setting(None, "ADDRESS", "Serve JSON and a page at this HOST:PORT. Needs the http extra.")
    http_origins: str | Sequence[str] | None = _setting(
        None, "ORIGINS", "Let the pages of these sites call --http, with commas between."
    )
    mcp: bool = _setting(False, None, "Serve MCP at /mcp on --http. Needs the mcp extra.")
    openpi: str | None = _setting(None, "NAME", "Serve this function or class to openpi's clients at / on --http.")
    metrics: str | None = _setting(None, "ADDRESS", "Serve Prometheus metrics over HTTP at this HOST:PORT.")

    # No flag sets this one, since other users can read a command line.
    token: str | None = dataclasses.field(default=None, repr=False)
    token_file: str | Path | None = _setting(
        None, "FILE", "Require the bearer token in this file, or set PACKCALL_TOKEN."
    )
    access_file: str | Path | None = _setting(None, "FILE", "Give callers their own tokens and rights, in TOML.")
    tls_cert: str | Path | None = _setting(None, "FILE", "Serve TLS with this PEM certificate chain.")
    tls_key: str | Path | None = _setting(None, "FILE", "The certificate's PEM private key.")
    tls_client_ca: str | Path | None = _setting(
        None, "FILE", "Require client certificates signed by this PEM authority."
    )
    insecure: bool = _setting(False, None, "Listen beyond loopback with no token and no client certificates.")
    tracebacks: bool = _setting(True, None, "Send callers the traceback of an exception.")
    call_logs: bool = _setting(True, None, "Send a caller that asks for it what its call prints and logs.")
    allow_upload: bool = _setting(False, None, "Let authenticated clients upload native libraries and run them.")
    shared_memory: bool = _setting(True, None, "Offer shared memory to clients on this host.")

    store: str | Path | None = _setting(
        None, "LOCATION", "Keep named values and jobs in this folder, or at s3://BUCKET/PREFIX."
    )
    keep_versions: int | None = _setting(
        None, "N", "How many versions of each named value to keep. By default, as the store records, or 4."
    )

    job_seconds: float = _setting(86400.0, "SECONDS", "How long a job's outcome and its key are kept after it ends.")

    grace: float = _setting(30.0, "SECONDS", "How long running calls get to finish at shutdown.")
    lease_seconds: float = _setting(60.0, "SECONDS", "How long a silent client keeps its refs.")

    threads: int = _limit(
        lambda: min(256, 16 + 16 * _resources.cpu_count()), "N", "Plain functions that may run at once."
    )
    max_call_bytes: int = _limit(_memory_share(1, 3), "SIZE", "Decoded size of one call's arguments.")
    # These three together leave a quarter of the memory free.
    max_inflight_bytes: int = _limit(_memory_share(3, 8), "SIZE", "Arguments and stream buffers of all calls together.")
    max_stored_bytes: int = _limit(_memory_share(1, 4), "SIZE", "Values behind refs, and named values in memory.")
    max_job_bytes: int = _limit(_memory_share(1, 8), "SIZE", "Outcomes of jobs and keyed calls that are kept.")
    max_message_bytes: int = _limit(128 << 20, "SIZE", "One HTTP body, or message of the Open Inference Protocol.")
    max_refs: int = _limit(1_000_000, "N", "Refs held for all clients together.")
    max_depth: int = _limit(_VALUE_LIMITS.max_depth, "N", f"Nesting of lists, tuples and dicts, up to {MAX_DEPTH}.")
    max_values: int = _limit(_VALUE_LIMITS.max_values, "N", "Values in one call.")
    max_rank: int = _limit(_VALUE_LIMITS.max_rank, "N", "Dimensions of a tensor, up to 32.")
    max_queued_calls: int = _limit(1024, "N", "Calls that may wait for a thread, a slot or a turn.")
    max_streams: int = _limit(2048, "N", "Open streams, idle ones included.")
    min_upload_rate: int = _limit(64 << 10, "SIZE", "Bytes a second that a transfer must keep up.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_quantity = field.metadata.get("takes") in ("SECONDS", "N", "SIZE") and value is not None
            if is_quantity and not (0 < value < math.inf or (value == 0 and field.name == "grace")):
                raise ValueError(f"{flag(field.name)} must be a positive number, not {value}")
            if field.metadata.get("takes") == "FILE" and value == "":
                raise ValueError(f"{flag(field.name)} is empty; name a file, or leave it out")
        for name in ("max_depth", "max_rank"):
            if getattr(self, name) > getattr(_VALUE_LIMITS, name):
                raise ValueError(f"{flag(name)} can be at most {getattr(_VALUE_LIMITS, name)}")
        if self.max_streams > (most := streams_within(_resources.open_files()[1])):
            logger.warning("--max-streams is lowered to %d, since the hard `ulimit -n` allows no more", most)
            object.__setattr__(self, "max_streams", most)
        if self.health_listen and sys.platform == "win32":
            raise ValueError("--health-listen is not available on Windows; --listen answers health checks too")
        if self.direct_listen:
            if is_unix(self.direct_listen):
                raise ValueError("--direct-listen takes HOST:PORT or :PORT; the lane's Unix socket needs no address")
            split(f"localhost{self.direct_listen}" if self.direct_listen.startswith(":") else self.direct_listen)
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise ValueError("--tls-client-ca needs --tls-cert and --tls-key")
        if self.token is not None and self.token_file is not None:
            raise ValueError("give the token once: --token-file or PACKCALL_TOKEN, not both")
        authenticates = self.has_tokens or self.tls_client_ca is not None
        how = (
            "set PACKCALL_TOKEN or --token-file, use --access-file, or require client certificates with --tls-client-ca"
        )
        if self.allow_upload and not authenticates:
            raise ValueError(f"--allow-upload lets callers run any code, so even on loopback or with --insecure, {how}")
        for address in filter(None, (self.listen, self.http)):
            if not (is_loopback(address) or authenticates or self.insecure):
                raise ValueError(f"anyone who can reach {address} could call this server; {how}, or pass --insecure")
        if (self.mcp or self.openpi) and not self.http:
            raise ValueError(f"--{'mcp' if self.mcp else 'openpi'} is served on the HTTP port; give --http too")
        if self.http and is_unix(self.http):
            raise ValueError(f"--http takes HOST:PORT, not {self.http}")
        self.allowed_origins()

    @property
    def has_tokens(self) -> bool:
        return any(setting is not None for setting in (self.token, self.token_file, self.access_file))

    def allowed_origins(self) -> list[str]:
        """As a browser writes them."""
        given = self.http_origins.split(",") if isinstance(self.http_origins, str) else self.http_origins or ()
        origins = [each.strip().lower().removesuffix("/") for each in given if each.strip()]
        for origin in origins:
            if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
                raise ValueError(f"--http-origins takes origins such as https://app.example:8443, not {origin!r}")
        return [origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in origins]

    def limits(self) -> dict[str, int]:
        return {
            field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.metadata.get("limit")
        }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def streams_within(open_files: int) -> int:
    return max(1, (open_files - SPARE_FILES) // FILES_FOR_EACH_STREAM)
