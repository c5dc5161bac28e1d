"""The base, applied to a real API server. There is no node, so no pod runs."""

import json
import os

import pytest

from tests.deployment.programs import TOKEN, Daemon, eventually, free_addresses, need, run
from tests.deployment.test_kubernetes import BASE, yaml

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def kubectl(tmp_path):
    clients, peers, api = free_addresses(3)
    run("openssl", "genrsa", "-out", tmp_path / "accounts.key", "2048")
    (tmp_path / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    etcd = [need("etcd"), f"--listen-peer-urls=http://{peers}", "--unsafe-no-fsync"]
    etcd += [f"--{kind}-client-urls=http://{clients}" for kind in ("listen", "advertise")]
    server = [need("kube-apiserver"), f"--etcd-servers=http://{clients}", "--cert-dir=.", "--token-auth-file=tokens"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={api.partition(':')[2]}"]
    server += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"]
    server += ["--service-account-issuer=test", "--service-account-key-file=accounts.key"]
    server += ["--service-account-signing-key-file=accounts.key"]

    def kubectl(*words, **how):
        flags = [f"--server=https://{api}", f"--token={TOKEN}", f"--certificate-authority={tmp_path}/apiserver.crt"]
        return run("kubectl", f"--kubeconfig={os.devnull}", f"--cache-dir={tmp_path}/cache", *flags, *words, **how)

    with (
        Daemon(etcd, tmp_path / "etcd.log", "ready to serve client requests", cwd=tmp_path),
        Daemon(server, tmp_path / "api.log", "Serving securely", cwd=tmp_path) as daemon,
    ):
        eventually(lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0, daemon.log, 180)
        yield kubectl


def test_two_apps_are_accepted_and_each_selects_only_its_own_pods(kubectl, tmp_path):
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    for name, renaming in {"plain": {}, "asr": {"namePrefix": "asr-"}, "tts": {"nameSuffix": "-tts"}}.items():
        (folder := tmp_path / name).mkdir()
        overlay = {"resources": [os.path.relpath(BASE, folder)], **renaming}
        (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
        kubectl("apply", "--validate=strict", "--warnings-as-errors", "--kustomize", folder)
    items = json.loads(kubectl("get", "deploy,svc,pdb,hpa", "-l", "app.kubernetes.io/name", "-o=json").stdout)["items"]
    pods = {each["metadata"]["name"]: each["spec"]["template"] for each in items if each["kind"] == "Deployment"}
    assert pods.keys() == {"packcall", "asr-packcall", "packcall-tts"} and len(items) == 12

    def selected(selector):
        wanted = selector.get("matchLabels", selector).items()
        return [name for name, pod in pods.items() if wanted <= pod["metadata"]["labels"].items()]

    for item in items:
        spec = item["spec"]
        found = selected(spec["selector"]) if "selector" in spec else [spec["scaleTargetRef"]["name"]]
        assert found == [item["metadata"]["name"]], item["kind"]
    for name, pod in pods.items():
        assert selected(pod["spec"]["topologySpreadConstraints"][0]["labelSelector"]) == [name]
