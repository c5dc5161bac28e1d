import base64
import os

import pytest

from tests.deployment.programs import run
from tests.deployment.test_kubernetes import BASE, build, pod, yaml

pytestmark = pytest.mark.slow


def test_an_overlay_with_the_component_gives_each_pod_the_store(tmp_path):
    base = os.path.relpath(BASE, tmp_path)
    secret = {"name": "packcall-store", "literals": ["PACKCALL_STORE=s3://weights/a"]}
    overlay = {"resources": [base], "components": [f"{base}/store"], "secretGenerator": [secret]}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    (tmp_path / "all.yaml").write_text(built := run("kustomize", "build", tmp_path).stdout)
    run("kubernetes-validate", "--strict", tmp_path / "all.yaml")
    (source,) = pod(build(tmp_path))["containers"][0]["envFrom"]
    (given,) = (item for item in yaml.safe_load_all(built) if item["metadata"]["name"] == source["secretRef"]["name"])
    assert base64.b64decode(given["data"]["PACKCALL_STORE"]) == b"s3://weights/a"
