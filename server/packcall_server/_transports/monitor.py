"""What an operator sees of calls: a log line for each failure, and Prometheus metrics if they were asked for."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from packcall import _addresses
from packcall._errors import Cancelled, PackcallError, RemoteError
from packcall._protocol import failures
from packcall.v1.error_pb2 import ErrorCode
from packcall.v1.service_pb2 import GetStatusResponse
from packcall_server._dispatch.call import Call
from packcall_server._hosting.log_relay import LogRelay

logger = logging.getLogger("packcall.calls")

_UNKNOWN_FUNCTION = "(unknown)"
_LOGGED_CHARACTERS = 4000
# The others come with ordinary use or with overload, and would flood the log.
_LOG_LEVELS = {
    "worker_crashed": logging.WARNING,
    "remote_error": logging.INFO,
    "limit_exceeded": logging.INFO,
    "protocol_error": logging.INFO,
    "permission_denied": logging.INFO,
}
# From 100 µs to 700 s, and each at most 1.67 times the one before.
_SECONDS = tuple(float(f"{digits}e{power}") for power in range(-4, 3) for digits in (1, 1.5, 2, 3, 5, 7))
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_GAUGES = {
    "leases": "Open leases.",
    "refs": "Refs held for clients.",
    "stored_bytes": "Bytes held behind refs.",
    "running_calls": "Calls whose function is running.",
    "queued_calls": "Calls that wait for a thread, a slot or a turn.",
    "streams": "Open streams, idle ones included.",
    "direct_streams": "The open streams that are direct lanes.",
    "inflight_bytes": "Bytes claimed for arguments and stream buffers.",
}


class Monitor:
    """Any thread may tell it of a call."""

    def __init__(self) -> None:
        # Otherwise `call_ended` has nothing to do for a call that succeeded.
        self.wants_every_call = False
        self._metrics: _Metrics | None = None
        self._log = LogRelay(logger)

    def serve_metrics(self, address: str, status: Callable[[], GetStatusResponse]) -> str:
        self._metrics = _Metrics(address, status)
        self.wants_every_call = True
        return self._metrics.address

    def call_ended(self, call: Call, label: str | None, error: BaseException | None) -> None:
        if error is not None:
            _log_failure(self._log, label or _UNKNOWN_FUNCTION, call.caller, _outcome(call, error), error)
        if self._metrics is not None:
            self._metrics.record(call, label or _UNKNOWN_FUNCTION, _outcome(call, error))

    def rpc_refused(self, reason: str) -> None:
        if self._metrics is not None:
            self._metrics.refusals.labels(reason).inc()

    def batch_ran(self, label: str, rows: int) -> None:
        if self._metrics is not None:
            self._metrics.batch_rows.labels(label).observe(rows)

    def close(self) -> None:
        self._log.close()
        if self._metrics is not None:
            self._metrics.http.shutdown()
            self._metrics.http.server_close()


class _Metrics:
    def __init__(self, address: str, status: Callable[[], GetStatusResponse]) -> None:
        import prometheus_client as prometheus

        registry = prometheus.CollectorRegistry()
        registry.register(_AppMetrics())
        common: dict[str, Any] = {"namespace": "packcall", "registry": registry}
        self._calls = prometheus.Counter("calls", "Calls that ended.", ["function", "outcome"], **common)
        self._transports = prometheus.Counter("transport_calls", "Calls by how they came.", ["transport"], **common)
        self.refusals = prometheus.Counter("refused_rpcs", "RPCs that were turned away unread.", ["reason"], **common)
        self._bytes = prometheus.Counter(
            "bytes", "Bytes of arguments and results.", ["function", "direction"], **common
        )
        self._seconds = prometheus.Histogram(
            "call_seconds", "Time in each phase of a call.", ["function", "phase"], buckets=_SECONDS, **common
        )
        self.batch_rows = prometheus.Histogram("batch_rows", "Rows in a batch.", ["function"], buckets=_ROWS, **common)
        for name, description in _GAUGES.items():
            prometheus.Gauge(name, description, **common).set_function(functools.partial(_read, status, name))
        if _addresses.is_unix(address):
            raise ValueError(f"--metrics takes HOST:PORT, not {address}")
        host, port = _addresses.split(address)
        try:
            self.http, _ = prometheus.start_http_server(port, host, registry)
        except OSError as error:
            raise OSError(error.errno, f"cannot serve metrics on {address}: {error.strerror}") from None
        self.address = _addresses.join(host, self.http.server_port)

    def record(self, call: Call, label: str, outcome: str) -> None:
        self._calls.labels(label, outcome).inc()
        self._transports.labels(call.request.transport).inc()
        if not call.received_at:
            return
        self._bytes.labels(label, "received").inc(call.request.wire_size)
        self._bytes.labels(label, "sent").inc(call.bytes_sent)
        now = time.perf_counter()
        moments = (call.admitted_at, call.received_at, call.started_at, call.finished_at, now)
        for phase, (begin, end) in zip(("receive", "queue", "run", "send"), itertools.pairwise(moments), strict=True):
            if begin:
                self._seconds.labels(label, phase).observe((end or now) - begin)


class _AppMetrics:
    """What prometheus_client's own server would show. Ours stay out of that, since a process may have two servers."""

    def collect(self) -> Iterable[Any]:
        from prometheus_client import REGISTRY, multiprocess

        families = {each.name: each for each in REGISTRY.collect()}
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            # The sums over all processes, workers included. Ours are written there too.
            summed = multiprocess.MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
            families |= {each.name: each for each in summed if not each.name.startswith("packcall_")}
        return families.values()


def _read(status: Callable[[], GetStatusResponse], name: str) -> float:
    return float(getattr(status(), name))


def _outcome(call: Call, error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, Cancelled) or not isinstance(error, PackcallError):
        return "deadline_exceeded" if call.is_at_deadline else "cancelled"
    return ErrorCode.Name(failures.code_of(error)).removeprefix("ERROR_CODE_").lower()


def _log_failure(log: LogRelay, label: str, caller: str | None, outcome: str, error: BaseException) -> None:
    level = _LOG_LEVELS.get(outcome, logging.DEBUG)
    if not logger.isEnabledFor(level):
        return
    # The texts may be a caller's. Whatever handler the application has, they cannot start a line.
    text = f"{error.kind}: {error.message}" if isinstance(error, RemoteError) else str(error)
    words = label, outcome, text[:_LOGGED_CHARACTERS]
    record = logger.makeRecord(logger.name, level, __file__, 0, "%s ended in %s: %r", words, None)
    if caller is not None:
        record.caller = caller
    if isinstance(error, RemoteError):
        lines = error.traceback[-_LOGGED_CHARACTERS:].rstrip("\n").split("\n")
        # Where a Formatter keeps the traceback that it prints.
        record.exc_text = "\n".join(f"  {line if line.isprintable() else repr(line)[1:-1]}" for line in lines)
    log.handle(record)
