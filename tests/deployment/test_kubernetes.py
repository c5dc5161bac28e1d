import base64
import json
import os
import re

import pytest

from packcall_server._settings import Settings
from tests.deployment.containers import Container
from tests.deployment.programs import DOCKER, ROOT, TOKEN, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

yaml = pytest.importorskip("yaml")

BASE = DOCKER / "kubernetes"


def build(folder):
    return {item["kind"]: item for item in yaml.safe_load_all(run("kustomize", "build", folder).stdout)}


@pytest.fixture(scope="module")
def base():
    return build(BASE)


@pytest.fixture(scope="module")
def overlay(tmp_path_factory):
    """The one in the manual."""
    folder = tmp_path_factory.mktemp("overlay")
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    (folder / "kustomization.yaml").write_text(text.replace("../docker/kubernetes", os.path.relpath(BASE, folder)))
    (folder / "token").write_text(f"{TOKEN}\n")
    return build(folder)


def pod(manifests):
    return manifests["Deployment"]["spec"]["template"]["spec"]


def start_like_the_kubelet(image, manifests, folder):
    (spec,) = pod(manifests)["containers"]
    for name, content in manifests["Secret"]["data"].items():
        (folder / name).write_bytes(base64.b64decode(content))
    mounts = {mount["name"]: mount["mountPath"] for mount in spec["volumeMounts"]}
    flags = [f"--volume={folder}:{mounts['token']}:ro", f"--tmpfs={mounts['tmp']}", "--hostname=pod"]
    flags += [f"--volume={DOCKER / 'example'}:/app:ro"]
    return Container(image, flags=flags, env={each["name"]: each["value"] for each in spec["env"]})


@pytest.mark.parametrize("version", [[], ["--kubernetes-version=1.30"]], ids=["newest", "1.30"])
def test_the_manifests_fit_the_schemas(base, overlay, tmp_path, version):
    assert set(base) == {"Deployment", "Service", "Secret", "PodDisruptionBudget", "HorizontalPodAutoscaler"}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all([*base.values(), *overlay.values()]))
    done = run("kubernetes-validate", "--strict", *version, tmp_path / "all.yaml")
    assert done.stdout.count("passed for resource") == 10, done.stdout


def test_the_manifests_agree_with_each_other(overlay):
    labels = overlay["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert overlay["Service"]["spec"]["clusterIP"] == "None"
    assert overlay["Service"]["spec"]["selector"] == labels
    assert overlay["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    scaled = overlay["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"]
    assert scaled == overlay["Deployment"]["metadata"]["name"]
    assert pod(overlay)["volumes"][0]["secret"]["secretName"] == overlay["Secret"]["metadata"]["name"]
    assert pod(overlay)["containers"][0]["image"] == "registry.example.com/my-app:1"
    assert pod(overlay)["terminationGracePeriodSeconds"] > Settings.grace


def test_the_base_alone_refuses_to_start(image, base, shared_folder):
    with start_like_the_kubelet(image, base, shared_folder) as container:
        assert container.exit_code() == 1
        assert "/etc/packcall/token must hold one token" in container.log()


def test_a_pod_answers_its_probes_and_calls(image, overlay, shared_folder):
    (spec,) = pod(overlay)["containers"]
    with start_like_the_kubelet(image, overlay, shared_folder) as container:
        container.await_log("listening on")
        for probe in (spec[name]["grpc"] for name in ("startupProbe", "readinessProbe", "livenessProbe")):
            # A port that is bound only to 127.0.0.1 would refuse this address, as it would the pod's.
            server = f"--server=127.0.0.2:{probe['port']}"
            container.exec("packcall", "health", server, f"--service={probe.get('service', '')}")
        assert container.call("hostname") == "pod"
        assert all(isinstance(json.loads(line), dict) for line in container.log().splitlines())
