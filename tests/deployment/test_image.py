import json

import pytest
import trustme

import packcall
from packcall._version import RUNTIME_LINE, __version__
from tests.deployment.containers import Container, build, engine, removed_afterwards
from tests.deployment.programs import DOCKER, SERVED, TOKEN, edited, eventually, run

# The first test builds the image, and perhaps its base.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXAMPLE = f"--volume={DOCKER / 'example'}:/app:ro"
TEST_APP = f"--volume={SERVED}:/app/app.py:ro"
WITH_TOKEN = {"PACKCALL_TOKEN": TOKEN}

SLOW_HOOK = """
import os, time
from packcall_server import Registry

app = Registry()
app.function("pid")(os.getpid)

@app.init(name="weights")
def load(argv):
    print("loading", flush=True)
    while not os.path.exists("/app/loaded"):
        time.sleep(0.05)
"""


def test_the_dockerfile_passes_hadolint():
    assert run("hadolint", DOCKER / "Dockerfile").stdout == ""


def test_labels_give_the_version_and_the_runtime_line(image):
    labels = json.loads(engine("image", "inspect", image).stdout)[0]["Config"]["Labels"]
    assert labels["org.opencontainers.image.version"] == __version__
    assert RUNTIME_LINE in labels["org.opencontainers.image.description"]


def test_with_no_token_it_says_how_to_set_one(image):
    with Container(image, flags=[EXAMPLE]) as container:
        assert container.exit_code() == 1
        assert "set PACKCALL_TOKEN or --token-file" in container.log()
        assert "Traceback" not in container.log()


def test_with_nothing_mounted_it_names_the_missing_file(image):
    with Container(image, env=WITH_TOKEN) as container:
        assert container.exit_code() == 1
        assert "app.py" in container.log()
        assert "Traceback" not in container.log()


def test_serves_a_mounted_folder_to_callers_with_the_token(image):
    with Container(image, flags=[EXAMPLE, "--hostname=mounted"], env=WITH_TOKEN) as container:
        container.await_log("listening on 0.0.0.0:50051")
        assert container.is_healthy()
        assert container.call("hostname") == "mounted"
        refused = container.exec("env", "-u", "PACKCALL_TOKEN", "packcall", "call", "hostname", check=False)
        assert "Unauthenticated" in refused.stderr


def test_serves_http_and_the_page_when_asked(image):
    fetch = (
        "import sys, urllib.request as web; path, token, *body = sys.argv[1:]; "
        "request = web.Request('http://127.0.0.1:8000' + path, *map(str.encode, body)); "
        "request.add_header('Authorization', 'Bearer ' + token); print(web.urlopen(request).read().decode())"
    )
    asked = {**WITH_TOKEN, "PACKCALL_HTTP": "0.0.0.0:8000"}
    with Container(image, flags=[EXAMPLE, "--hostname=web"], env=asked) as container:
        container.await_log("listening on")
        assert container.exec("python", "-c", fetch, "/call/hostname", TOKEN, "[]").stdout == '"web"\n'
        assert "401" in container.exec("python", "-c", fetch, "/call/hostname", "wrong", "[]", check=False).stderr
        assert "askForToken" in container.exec("python", "-c", fetch, "/page/main.js", "none").stdout


def test_serves_an_image_made_by_the_three_line_dockerfile(image, tmp_path):
    dockerfile = tmp_path / "Dockerfile"
    dockerfile.write_text(edited(DOCKER / "example/Dockerfile", {"FROM packcall": f"FROM {image}"}))
    with removed_afterwards("localhost/packcall-test-app") as tag:
        build(tag, DOCKER / "example", "--file", dockerfile)
        with Container(tag, flags=["--hostname=built"], env=WITH_TOKEN) as container:
            eventually(container.is_healthy, container.log)
            assert container.call("hostname") == "built"


def test_reaps_orphans_and_runs_without_root_or_any_writable_folder(image):
    with Container(image, flags=[TEST_APP], env=WITH_TOKEN) as container:
        container.await_log("listening on")
        orphan = container.exec("sh", "-c", "sleep 0.2 > /dev/null & echo $!").stdout.strip()
        eventually(lambda: container.exec("test", "-e", f"/proc/{orphan}", check=False).returncode, container.log)
        assert "Uid:\t10001\t10001" in container.exec("cat", "/proc/1/status").stdout
        assert "Read-only file system" in container.exec("touch", "/tmp/probe", check=False).stderr
        assert container.call("worker_pid") > 1


def test_holds_the_chosen_extras_and_no_sources(image):
    with Container(image, "-c", "pip freeze && test ! -e /src", flags=["--entrypoint=sh"]) as container:
        assert container.exit_code() == 0
        assert "opentelemetry-api" in container.log()
        assert "onnx" not in container.log()


def test_is_unhealthy_until_its_init_hooks_end(image, shared_folder):
    (shared_folder / "app.py").write_text(SLOW_HOOK)
    with Container(image, flags=[f"--volume={shared_folder}:/app:ro"], env=WITH_TOKEN) as container:
        container.await_log("loading")
        assert not container.is_healthy()
        (shared_folder / "loaded").touch()
        eventually(container.is_healthy, container.log)


def test_the_health_check_follows_its_port_and_needs_no_certificate(image, shared_folder):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(shared_folder / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(shared_folder / "server.pem")
    env = {
        "PACKCALL_TLS_CERT": "/tls/server.pem",
        "PACKCALL_TLS_KEY": "/tls/server.pem",
        "PACKCALL_TLS_CLIENT_CA": "/tls/ca.pem",
        "PACKCALL_HEALTH_LISTEN": "0.0.0.0:7000",
    }
    with Container(image, flags=[EXAMPLE, f"--volume={shared_folder}:/tls:ro"], env=env) as container:
        container.await_log("listening on")
        assert container.is_healthy()


def test_sigterm_lets_a_running_call_finish(image, shared_folder):
    # The caller must outlive the container, so it calls from outside, through a socket in a shared folder.
    shared_folder.chmod(0o777)
    flags = [TEST_APP, f"--volume={shared_folder}:/shared"]
    env = WITH_TOKEN | {"PACKCALL_LISTEN": "unix:/shared/socket"}
    with (
        Container(image, flags=flags, env=env) as container,
        packcall.connect(f"unix:{shared_folder}/socket", token=TOKEN, timeout=120) as client,
    ):
        container.await_log("listening on")
        container.exec("chmod", "a+rw", "/shared/socket")
        running = client.function("wait_for_file").submit("/shared/go")
        container.await_log("waiting for the file")

        container.terminate()
        eventually(lambda: not container.is_healthy(), container.log)
        container.exec("packcall", "health", "--server=127.0.0.1:50052", "--service=liveness")
        with pytest.raises(packcall.Unavailable):
            client.call("pid")

        (shared_folder / "go").touch()
        assert running.result() == "finished"
        assert container.exit_code() == 0


def test_sigterm_ends_a_slow_start(image, shared_folder):
    (shared_folder / "app.py").write_text(SLOW_HOOK)
    with Container(image, flags=[f"--volume={shared_folder}:/app:ro"], env=WITH_TOKEN) as container:
        container.await_log("loading")
        container.terminate()
        assert container.exit_code() == 0


def test_defaults_follow_the_cgroup_limits(image):
    def limits(*flags):
        with Container(image, flags=[EXAMPLE, *flags], env=WITH_TOKEN) as container:
            container.await_log("listening on")
            return json.loads(container.exec("packcall", "info", "--json").stdout)["limits"]

    small, large = limits("--memory=600m", "--cpus=1"), limits("--memory=1200m", "--cpus=2")
    assert small["max_call_bytes"] < small["max_inflight_bytes"] < 600 << 20
    assert large["max_call_bytes"] == 2 * small["max_call_bytes"]
    assert large["max_inflight_bytes"] == 2 * small["max_inflight_bytes"]
    assert small["threads"] < large["threads"]
