"""Spans and context as OpenTelemetry specifies them. A process has one provider, so this runs in another."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import contextlib, json, grpc, packcall
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.propagators import composite, textmap
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from packcall.v1.service_pb2 import CallRequest, CallResponse
from packcall_server import Registry, Server

class Region(textmap.TextMapPropagator):
    fields = {"X-Region"}

    def inject(self, carrier, context=None, setter=textmap.default_setter):
        setter.set(carrier, "X-Region", "north")

    def extract(self, carrier, context=None, getter=textmap.default_getter):
        return baggage.set_baggage("region", (getter.get(carrier, "X-Region") or [None])[0], context)

propagate.set_global_textmap(composite.CompositePropagator([propagate.get_global_textmap(), Region()]))
exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

def read():
    return f"{baggage.get_baggage('tenant')} {baggage.get_baggage('region')}"

async def read_later():
    return read()

def items():
    yield read()

app = Registry()
for function in (read, read_later, items):
    app.function(function)
app.function("pinned", concurrency=1)(read)
app.function("fail")(lambda: 1 / 0)
with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
    token = context.attach(baggage.set_baggage("tenant", "a"))
    seen = [*map(client.call, ["read", "read_later", "pinned"]), *client.call("items")]
    seen += [client.function("read").submit().result()]
    context.detach(token)
    seen += [client.call("pinned")]
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary("/packcall.v1.PackcallService/Call", None, CallResponse.FromString)
        headers = [("baggage", "tenant=b"), ("x-region", "south"), ("other-bin", b"0")]
        seen += [call(CallRequest(function="read").SerializeToString(), metadata=headers).result.text]
    with contextlib.suppress(packcall.RemoteError):
        client.call("fail")
spans = {f"{span.kind.name} {span.name}": dict(span.attributes) for span in exporter.get_finished_spans()}
print(json.dumps([seen, spans, server.address]))
"""


def run(**environment):
    pytest.importorskip("opentelemetry.sdk")
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | environment))


def test_the_propagators_carry_each_callers_context_and_spans_have_the_stable_names():
    seen, spans, address = run()
    assert seen == [*["a north"] * 5, "None north", "b south"]
    system = {"rpc.system.name": "packcall", "rpc.system": "packcall"}
    failed = {**system, "rpc.method": "fail", "rpc.status_code": "REMOTE_ERROR", "error.type": "ZeroDivisionError"}
    assert spans["SERVER read"] == {**system, "rpc.method": "read", "rpc.status_code": "OK"}
    assert spans["SERVER fail"] == failed
    assert spans["CLIENT fail"] == {**failed, "server.address": "127.0.0.1", "server.port": int(address.split(":")[1])}


@pytest.mark.slow
def test_the_environment_chooses_the_propagators_and_drops_the_former_name():
    seen, spans, _ = run(OTEL_PROPAGATORS="tracecontext", OTEL_SEMCONV_STABILITY_OPT_IN="http, rpc")
    assert set(seen) == {"None north", "None south"}
    assert spans["SERVER read"].keys() == {"rpc.system.name", "rpc.method", "rpc.status_code"}
