import json
import os
import re
import urllib.parse
import urllib.request

import pytest

import packcall
from packcall_server._settings import Settings
from tests.deployment.containers import Container
from tests.deployment.programs import DOCKER, TOKEN, Daemon, edited, eventually, free_addresses, need, replica, run
from tests.operations.test_shipped_files import dashboard_targets

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

REPLICAS = ("replica-1", "replica-2")


def compose_config(token, **how):
    env = os.environ | {"PACKCALL_TOKEN": token}
    return run("docker-compose", "--file", DOCKER / "compose.yaml", "config", "--format=json", env=env, **how)


@pytest.fixture(scope="module")
def services():
    return json.loads(compose_config(TOKEN).stdout)["services"]


def test_compose_asks_for_a_token():
    done = compose_config("", check=False)
    assert done.returncode != 0
    assert "PACKCALL_TOKEN" in done.stderr


def test_the_files_agree_with_each_other(services):
    assert set(services) == {*REPLICAS, "nginx", "prometheus"}
    for name in REPLICAS:
        metrics_port = services[name]["environment"]["PACKCALL_METRICS"].partition(":")[2]
        assert f"{name}:{metrics_port}" in (DOCKER / "prometheus.yaml").read_text()
        assert f"server {name}:50051" in (DOCKER / "nginx.conf").read_text()
        assert float(services[name]["stop_grace_period"].removesuffix("s")) > Settings.grace
    for service in services.values():
        assert all(os.path.exists(volume["source"]) for volume in service["volumes"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


def test_the_image_serves_with_a_replicas_settings(image, services):
    service = services["replica-1"]
    flags = [f"--volume={volume['source']}:{volume['target']}:ro" for volume in service["volumes"]]
    flags += [f"--memory={service['mem_limit']}", *(f"--tmpfs={path}" for path in service["tmpfs"])]
    with Container(image, flags=[*flags, "--hostname=replica-1"], env=service["environment"]) as container:
        eventually(container.is_healthy, container.log)
        assert container.call("hostname") == "replica-1"


def test_prometheus_scrapes_both_replicas_and_takes_the_dashboards_queries(tmp_path):
    prometheus = need("prometheus")
    run("promtool", "check", "config", DOCKER / "prometheus.yaml")
    web, first, second, first_metrics, second_metrics = free_addresses(5)
    changes = {"replica-1:9464": first_metrics, "replica-2:9464": second_metrics, "15s": "1s"}
    (tmp_path / "prometheus.yaml").write_text(edited(DOCKER / "prometheus.yaml", changes))
    command = [prometheus, "--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={web}"]

    def ask(expression):
        query = urllib.parse.urlencode({"query": expression})
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(f"http://{web}/api/v1/query?{query}") as answer:
            return json.load(answer)["data"]["result"]

    def instances_with_calls():
        return {series["metric"]["instance"] for series in ask('packcall_calls_total{function="pid"} > 0')}

    with (
        replica(first, tmp_path, "--metrics", first_metrics),
        replica(second, tmp_path, "--metrics", second_metrics),
        Daemon(command, tmp_path / "prometheus.log", "Server is ready", cwd=tmp_path),
    ):
        for address in (first, second):
            with packcall.connect(address, token=TOKEN, timeout=60) as client:
                client.call("pid")
        eventually(lambda: instances_with_calls() == {first_metrics, second_metrics}, instances_with_calls)
        # Prometheus answers 400 to a query that it cannot parse.
        queries = [target["expr"] for target in dashboard_targets()]
        filled = [re.sub(r"\$(job|function)", ".+", each).replace("$__rate_interval", "1m") for each in queries]
        for each in filled:
            ask(each)
        eventually(lambda: ask(filled[0]), lambda: filled[0])
