"""The dashboard, the systemd unit and the manual's commands, against the server as it is."""

import configparser
import json
import re
import shlex
import shutil
import subprocess
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import packcall
from packcall_server._cli.serve import serve as serve_command
from packcall_server._settings import Settings
from tests.support import ROOT, on_link, wait_until


def dashboard_targets():
    panels = json.loads((ROOT / "docker/grafana-dashboard.json").read_text())["panels"]
    return [target for panel in panels for target in panel["targets"]]


@pytest.fixture
def samples(app, serve):
    """The metrics of a server that has seen every kind of event."""
    app.function("double", batch=2)(lambda x: x * 2)
    server = serve(metrics="127.0.0.1:0", token="sesame")
    with packcall.connect(server.address, token="sesame") as client:
        client.call("double", np.ones(1))
        with pytest.raises(packcall.FunctionNotFound):
            client.call("missing")
    with packcall.connect(server.address) as stranger, pytest.raises(packcall.Unauthenticated):
        stranger.call("double", np.ones(1))

    def scrape():
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(f"http://{server.metrics_address}/metrics") as answer:
            text = answer.read().decode()
        return 'phase="send"' in text and "function_not_found" in text and text

    return [sample for family in text_string_to_metric_families(wait_until(scrape)) for sample in family.samples]


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(samples):
    for target in dashboard_targets():
        selectors = re.findall(r"(\w+)\{(.*?)\}", target["expr"])
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))
        in_legend = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
        assert selectors and (not grouped or set(in_legend) <= set(grouped))
        for name, matchers in selectors:
            # Prometheus adds these two.
            labels = {*re.findall(r"(\w+)[=!]", matchers), *grouped, *in_legend} - {"job", "instance"}
            values = dict(re.findall(r'(\w+)="(\w+)"', matchers)).items()
            fitting = [each for each in samples if each.name == name and values <= each.labels.items()]
            assert fitting and labels <= fitting[0].labels.keys(), target


def test_buckets_tell_latencies_apart_that_differ_twofold(samples):
    bounds = {float(each.labels["le"]) for each in samples if each.name == "packcall_call_seconds_bucket"}
    for seconds in (0.00015, 0.002, 0.035, 0.049, 1.1, 60):
        assert any(seconds <= bound < 2 * seconds for bound in bounds)


def test_the_unit_runs_a_valid_command_and_outwaits_the_grace(tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "docker/packcall.service")
    (config,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    (tmp_path / "packcall.toml").write_text(config)
    _, command, *words = shlex.split(unit["Service"]["ExecStart"].replace("/etc/packcall", str(tmp_path)))
    assert command == "serve"
    assert serve_command.make_context(command, words).params["config"]["token_file"] == str(tmp_path / "token")
    assert float(unit["Service"]["TimeoutStopSec"]) >= Settings.grace + 10


@pytest.mark.skipif(shutil.which("openssl") is None, reason="needs openssl")
def test_the_manuals_commands_make_certificates_for_mutual_tls(serve, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)
    (commands,) = (block for block in blocks if "openssl req" in block)
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, check=True, capture_output=True)
    ca, client_files = tmp_path / "ca.pem", (tmp_path / "client.pem", tmp_path / "client.key")
    server = serve(tls_cert=tmp_path / "server.pem", tls_key=tmp_path / "server.key", tls_client_ca=ca)
    with packcall.connect(server.address, tls=packcall.TLS(ca, *client_files, server_name="gpubox")) as client:
        assert on_link(client, "direct").put(1).fetch() == 1
