"""Building and running images, with podman or, if CONTAINER_ENGINE says so, with Docker.

Docker builds on the default base. With podman no registry is needed: the base is Debian 12, made from this machine's
apt sources, and the wheels come from a folder.
"""

import contextlib
import json
import os
import sys
import uuid
from pathlib import Path

from tests.deployment.programs import DOCKER, ROOT, eventually, run

ENGINE = os.environ.get("CONTAINER_ENGINE", "podman")
DEBIAN_BASE = "localhost/packcall-test-base"
PODMAN_FLAGS = ["--runtime=runc", "--cgroup-manager=cgroupfs"]
# Without its extra mounts, podman's read-only root is as strict as Docker's. Its default limits may exceed ours.
PODMAN_RUN_FLAGS = ["--read-only-tmpfs=false", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]


def engine(*args, **how):
    return run(ENGINE, *(PODMAN_FLAGS if ENGINE == "podman" else []), *args, **how)


def build(tag, context, *flags):
    if ENGINE == "docker":
        run("docker", "build", "--tag", tag, *flags, context)
    else:
        # OCI's own format has no HEALTHCHECK.
        run("buildah", "build", "--isolation=chroot", "--pull-never", "--format=docker", "--tag", tag, *flags, context)


def build_packcall(tag, extras, folder):
    flags = ["--file", DOCKER / "Dockerfile", f"--build-arg=EXTRAS={extras}"]
    if ENGINE == "podman":
        make_debian_base(folder)
        wheels = folder / "wheels"
        download = ["download", "--only-binary=:all:", "--python-version=3.11", "--dest", wheels]
        run(sys.executable, "-m", "pip", *download, f"{ROOT}[http,{extras}]", "hatchling", "dumb-init")
        flags += [f"--build-arg=BASE={DEBIAN_BASE}", f"--volume={wheels}:/wheels:ro"]
        flags += ["--build-arg=PIP_NO_INDEX=1", "--build-arg=PIP_FIND_LINKS=/wheels"]
    build(tag, ROOT, *flags)


def make_debian_base(folder):
    if engine("image", "exists", DEBIAN_BASE, check=False).returncode == 0:
        return
    archive = folder / "base.tar"
    sources = Path("/etc/apt/sources.list.d/debian.sources")
    packages = "--include=python3,python3-venv,ca-certificates"
    run("mmdebstrap", "--variant=minbase", packages, "bookworm", archive, *([sources] if sources.exists() else []))
    engine("import", archive, DEBIAN_BASE)


class Container:
    """Runs with a read-only root, no capabilities and no network but its own loopback. Clients run inside it."""

    def __init__(self, image, *command, flags=(), env=None):
        self._name = f"packcall-test-{uuid.uuid4().hex}"
        flags = [*flags, *(f"--env={name}={value}" for name, value in (env or {}).items())]
        flags += ["--network=none", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
        flags += PODMAN_RUN_FLAGS if ENGINE == "podman" else []
        engine("run", "--detach", "--pull=never", "--name", self._name, *flags, image, *command)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.log())
        engine("kill", self._name, check=False)
        engine("rm", "--force", "--volumes", self._name)

    def log(self):
        done = engine("logs", self._name)
        return done.stdout + done.stderr

    def await_log(self, text):
        eventually(lambda: text in self.log() or not self.is_running(), self.log)
        assert text in self.log()

    def is_running(self):
        return self._inspect()["State"]["Running"]

    def exec(self, *command, **how):
        return engine("exec", self._name, *command, **how)

    def call(self, function, *args):
        return json.loads(self.exec("packcall", "call", "--json", function, *args).stdout)

    def is_healthy(self):
        """Runs the image's HEALTHCHECK now, instead of waiting for its timer."""
        kind, *command = self._inspect()["Config"]["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.exec(*command, check=False).returncode == 0

    def terminate(self):
        engine("kill", "--signal=TERM", self._name)

    def exit_code(self):
        return int(engine("wait", self._name, timeout=60).stdout)

    def _inspect(self):
        return json.loads(engine("container", "inspect", self._name).stdout)[0]


@contextlib.contextmanager
def removed_afterwards(tag):
    try:
        yield tag
    finally:
        engine("rmi", tag, check=False)
