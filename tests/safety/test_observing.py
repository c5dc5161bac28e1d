"""Metrics, logs, traces and a call's own statistics."""

import http.client
import json
import logging
import threading
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import packcall
from packcall._client import health_of
from tests.safety.peers import RawStream, call, run_python
from tests.support import MIB, wait_until


@pytest.fixture
def server(serve):
    return serve(metrics="127.0.0.1:0", max_call_bytes=16 * MIB, threads=4)


def scrape(server):
    connection = http.client.HTTPConnection(server.metrics_address, timeout=30)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    return text


def metric(server, name, **labels):
    samples = (sample for family in text_string_to_metric_families(scrape(server)) for sample in family.samples)
    return sum(s.value for s in samples if s.name == f"packcall_{name}" and s.labels.items() >= labels.items())


def test_calls_are_counted_by_function_and_outcome(app, server, client, gate):
    @app.function
    def divide(a: int, b: int):
        return a / b

    divided = client.function("divide")
    assert divided(1, 1) == divided(2, 2) == 1
    for dividend in (1, "1", bytes(17 * MIB)):
        with pytest.raises(packcall.PackcallError):
            divided(dividend, 0)
    # A caller that hangs up as its timeout passes has not cancelled.
    for timeout in (0.05, 600):
        with RawStream(server.address) as stream:
            stream.send(call("hold", timeout_seconds=timeout))
            stream.half_close()
            stream.receive()
    wait_until(lambda: metric(server, "calls_total") == 7)
    for outcome, count in {"ok": 2, "remote_error": 1, "bad_argument": 1, "limit_exceeded": 1}.items():
        assert metric(server, "calls_total", function="divide", outcome=outcome) == count
    for outcome in ("deadline_exceeded", "cancelled"):
        assert metric(server, "calls_total", function="hold", outcome=outcome) == 1


def test_rpcs_that_are_turned_away_unread_are_counted(serve, gate, background):
    server = serve(metrics="127.0.0.1:0", token="sesame", max_streams=1, grace=60)

    def is_refused(reason, token):
        with packcall.connect(server.address, token=token) as client, pytest.raises(packcall.PackcallError):
            client.call("hold")
        return metric(server, "refused_rpcs_total", reason=reason) > 0

    with packcall.connect(server.address, token="sesame") as holder:
        held = holder.function("hold").submit()
        wait_until(lambda: holder.status().running_calls)
        assert is_refused("unauthenticated", "wrong")
        assert is_refused("max_streams", "sesame")
        stopping = background(server.stop)
        wait_until(lambda: is_refused("draining", "sesame"))
        gate.set()
        assert held.result(30)
    stopping.result(30)


def test_time_is_split_into_phases_and_bytes_are_counted(app, server, relay_to):
    others_wait = threading.Event()

    @app.function(concurrency=1)
    def double(array):
        if len(array) == 1:
            others_wait.wait(30)
        time.sleep(0.2)
        return np.concatenate([array, array])

    relay = relay_to(server)
    relay.up.rate = 8 * MIB
    stats = []
    with packcall.connect(relay.address, shared_memory=False) as client:
        double = client.function("double").options(on_stats=stats.append)
        double(np.zeros(4 * MIB, np.uint8))
        futures = [double.submit(np.zeros(1)) for _ in range(3)]
        wait_until(lambda: metric(server, "queued_calls") >= 2)
        others_wait.set()
        for future in futures:
            future.result(30)
    wait_until(lambda: metric(server, "call_seconds_count", function="double", phase="send") == 4)
    for phase, least in {"receive": 0.2, "queue": 0.1, "run": 0.8, "send": 0}.items():
        assert metric(server, "call_seconds_sum", function="double", phase=phase) > least, phase
    assert metric(server, "bytes_total", direction="received") == sum(each.bytes_sent for each in stats)
    assert metric(server, "bytes_total", direction="sent") == sum(each.bytes_received for each in stats)

    large, *small = stats
    assert (large.bytes_sent // MIB, large.bytes_received // MIB) == (4, 8)
    assert large.transfer_seconds > 0.4
    assert max(each.queue_seconds for each in small) > 0.1
    for each in stats:
        assert each.run_seconds >= 0.2
        assert each.transfer_seconds + each.queue_seconds + each.run_seconds == pytest.approx(each.total_seconds)


async def test_the_asyncio_client_reports_statistics_too(aio_client, ran):
    stats = []
    await aio_client.function("echo").options(on_stats=stats.append)(bytes(MIB))
    assert [(each.bytes_sent // MIB, each.bytes_received // MIB) for each in stats] == [(1, 1)]


def test_refs_and_running_calls_are_gauged(server, client, gate):
    ref = client.put(np.zeros(MIB, np.uint8))
    assert (metric(server, "refs"), metric(server, "leases"), metric(server, "stored_bytes") // MIB) == (1, 1, 1)
    ref.release()
    assert metric(server, "refs") == metric(server, "stored_bytes") == 0
    futures = [client.function("hold").options(metadata={"some": "bytes" * 99}).submit() for _ in range(6)]
    wait_until(lambda: (metric(server, "running_calls"), metric(server, "queued_calls")) == (4, 2))
    assert metric(server, "streams") >= 6
    assert metric(server, "inflight_bytes") > 0
    gate.set()
    assert all(future.result(30) for future in futures)


def test_batch_sizes_are_recorded(app, server, client):
    @app.function(batch=8)
    def negate(rows: np.ndarray) -> np.ndarray:
        return -rows

    for count in (3, 5):
        client.call("negate", np.ones((count, 2)))
    assert metric(server, "batch_rows_count", function="negate") == 2
    assert metric(server, "batch_rows_sum", function="negate") == 8


def test_labels_never_come_from_unknown_names(app, server, client):
    @app.object
    class Box:
        def open(self):
            return 1

    box = client.call("Box")
    box.open()
    vars(box)["_methods"] += ("invented",)
    for function in (box.invented, *(client.function(f'invented-{number}"\n') for number in range(5))):
        with pytest.raises(packcall.FunctionNotFound):
            function()
    assert metric(server, "calls_total", function="(unknown)", outcome="function_not_found") == 6
    wait_until(lambda: metric(server, "calls_total", function="Box.open", outcome="ok") == 1)
    assert "invented" not in scrape(server)


def test_a_metrics_port_in_use_fails_the_start(serve, server):
    with pytest.raises(OSError, match=f"cannot serve metrics on {server.metrics_address}"):
        serve(metrics=server.metrics_address)


def test_what_an_operator_must_act_on_is_logged_by_default(app, client, ran, caplog):
    caplog.set_level(logging.INFO, "packcall")
    app.function("fail")(lambda: 1 / 0)
    for name, args in (("fail", ()), ("note", (bytes(17 * MIB),)), ("missing", ())):
        with pytest.raises(packcall.PackcallError):
            client.call(name, *args)
    wait_until(lambda: len(caplog.records) >= 2)
    failure, refusal = (record.getMessage() for record in caplog.records)
    assert "fail ended in remote_error" in failure and "ZeroDivisionError" in failure
    assert "\n" not in failure and "1 / 0" in caplog.text
    assert "note ended in limit_exceeded" in refusal and "--max-call-bytes" in refusal


def test_a_callers_text_cannot_start_a_line_in_the_applications_own_log(app, client, caplog):
    caplog.set_level(logging.INFO, "packcall")

    @app.function
    def fail(text):
        raise ValueError(text)

    with pytest.raises(ValueError):
        client.call("fail", "x\nFORGED\rFORGED\u2028FORGED")
    first, *rest = logging.Formatter().format(wait_until(lambda: caplog.records)[0]).splitlines()
    assert first.startswith("fail ended in") and rest
    assert all(line.startswith("  ") and line.isprintable() for line in rest)


TRACING = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

exporter = ConsoleSpanExporter(out=open({path!r}, "a"), formatter=lambda span: span.to_json(None) + "\\n")
trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(exporter))
tracer = trace.get_tracer("test")
"""
TRACED_APP = """
from packcall_server import Registry
app = Registry()

@app.function
def plain():
    tracer.start_span("inside plain").end()

@app.function
async def waiting():
    tracer.start_span("inside waiting").end()

@app.function(batch=4)
async def batched():
    tracer.start_span("inside batched").end()

@app.function
def failing():
    tracer.start_span("inside failing").end()
    raise ValueError
"""
TRACED_CLIENT = """
import sys, packcall
with packcall.connect(sys.argv[1]) as client, tracer.start_as_current_span("job"):
    client.call("plain")
    client.call("batched")
    client.function("waiting").submit().result()
    client.function("failing").submit().exception()
"""


def test_one_trace_spans_the_client_and_the_function(serve_process, tmp_path):
    pytest.importorskip("opentelemetry.sdk")
    path = tmp_path / "spans"
    tracing = TRACING.format(path=str(path))
    (tmp_path / "traced.py").write_text(tracing + TRACED_APP)
    done = run_python(tracing + TRACED_CLIENT, serve_process(tmp_path / "traced.py").address)
    assert done.returncode == 0, done.stderr
    spans = {span["context"]["span_id"]: span for span in map(json.loads, path.read_text().splitlines())}
    assert len({span["context"]["trace_id"] for span in spans.values()}) == 1

    def lineage(span):
        return [span, *(lineage(spans[span["parent_id"]]) if span["parent_id"] else ())]

    for name in ("plain", "waiting", "batched", "failing"):
        _, served, called, job = lineage(next(span for span in spans.values() if span["name"] == f"inside {name}"))
        assert [span["name"] for span in (served, called, job)] == [name, name, "job"]
        assert (served["kind"], called["kind"]) == ("SpanKind.SERVER", "SpanKind.CLIENT")
        assert {span["status"]["status_code"] for span in (served, called)} == {
            "ERROR" if name == "failing" else "UNSET"
        }


def test_it_works_under_opentelemetrys_grpc_instrumentation(serve, ran):
    instrumentation = pytest.importorskip("opentelemetry.instrumentation.grpc")
    instrumentor = instrumentation.GrpcAioInstrumentorServer()
    instrumentor.instrument()
    try:
        server = serve(token="sesame")
    finally:
        instrumentor.uninstrument()
    with packcall.connect(server.address, token="sesame") as client, packcall.connect(server.address) as stranger:
        assert client.call("echo", 1) == 1 and client.status().state == "serving" and health_of(stranger) == "SERVING"
        with pytest.raises(packcall.Unauthenticated):
            stranger.call("echo")
