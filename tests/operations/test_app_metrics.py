"""An app's own Prometheus metrics, beside the server's."""

import http.client

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import packcall
from tests.deployment.programs import free_addresses

APP = """
import prometheus_client
from packcall_server import Registry

app = Registry()
tokens = prometheus_client.Counter("app_tokens", "Tokens made.")

@app.function
def here():
    tokens.inc(1)

@app.function(process=True, concurrency=1)
def there():
    tokens.inc(10)
"""


def scrape(address):
    connection = http.client.HTTPConnection(address, timeout=20)
    connection.request("GET", "/metrics")
    families = list(text_string_to_metric_families(connection.getresponse().read().decode()))
    connection.close()
    assert len({each.name for each in families}) == len(families)
    return {each.name: each.samples[0].value for each in families if each.samples}


def test_the_default_registry_is_served_by_each_server_with_only_its_own_calls(app, serve):
    servers = [serve(metrics="127.0.0.1:0") for _ in range(2)]
    tokens = prometheus_client.Counter("app_tokens", "Tokens made.")
    try:
        app.function("work")(lambda: tokens.inc(3))
        with packcall.connect(servers[0].address) as client:
            client.call("work")
        first, second = (scrape(server.metrics_address) for server in servers)
    finally:
        prometheus_client.REGISTRY.unregister(tokens)
    assert first["app_tokens"] == second["app_tokens"] == 3
    assert "packcall_refs" in second and "packcall_calls" not in second


@pytest.mark.slow
def test_workers_count_too_in_the_librarys_multiprocess_mode(serve_process, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    [address] = free_addresses(1)
    environment = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    server = serve_process(tmp_path / "app.py", "--metrics", address, env=environment)
    with packcall.connect(server.address) as client:
        client.call("here")
        client.call("there")
        stored = client.put(1)
        metrics = scrape(address)
        stored.release()
    assert (metrics["app_tokens"], metrics["packcall_refs"]) == (11, 1)
