import functools
import hashlib
import http.server
import importlib.util
import json
import os
import random
import re
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest

import packcall
from tests.stubs import served
from tests.support import ROOT, ServerProcess

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NODE = os.environ.get("TEST_NODE", "node")
TOKEN = "a-token/with+signs,=???"
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]


@pytest.fixture(scope="module")
def package(require, run, pytestconfig):
    require("node", "npm")
    folder = pytestconfig.rootpath / "client/typescript"
    run("npm", "install", cwd=folder)
    return folder


def test_it_is_linted(package, run):
    run("npm", "run", "lint", cwd=package)


def test_its_own_suite(package, run, conformance_address):
    servers = {"TEST_SERVER": conformance_address, "TEST_PYTHON": sys.executable}
    assert re.search(r"\bpass [1-9]", run("npm", "test", cwd=package, env=os.environ | servers))


@pytest.fixture(scope="module")
def project(package, run, tmp_path_factory):
    """A user's project, on the packed package."""
    project = tmp_path_factory.mktemp("project")
    run("npm", "pack", "--pack-destination", project, cwd=package)
    (project / "package.json").write_text(json.dumps({"type": "module"}))
    run("npm", "install", f"./packcall-{packcall.__version__}.tgz", "@types/node@20", cwd=project)
    return project


@pytest.fixture(scope="module")
def compile_and_run(package, project, run):
    """The first file is the program."""

    def compile_and_run(sources, *arguments):
        for name, source in sources.items():
            (project / f"{name}.ts").write_text(source, "utf-8")
        program = next(iter(sources))
        flags = ["--strict", "--module", "nodenext", "--target", "es2022", "--types", "node"]
        run(package / "node_modules/.bin/tsc", *flags, f"{program}.ts", cwd=project)
        return run(NODE, f"{program}.js", *arguments, cwd=project)

    return compile_and_run


def stubs_of(run, address):
    return run(sys.executable, "-m", "packcall_server", "stubs", "--language", "typescript", "--server", address)


def documented(language, address):
    page = (ROOT / "docs/typescript.md").read_text("utf-8")
    code = "".join(re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    return re.sub(r"(http://)?127\.0\.0\.1:\d+", address, code)


def assert_prints_what_it_shows(example, lines):
    assert " ".join(lines) == " ".join(re.findall(r"console\.log.*// (.*)", example)) != ""


def test_the_manuals_javascript_runs_as_it_is(project, run, conformance_address):
    example = documented("js", conformance_address)
    (project / "example.mjs").write_text(example, "utf-8")
    assert_prints_what_it_shows(example, run(NODE, "example.mjs", cwd=project).splitlines())


def test_the_manuals_typescript_compiles_and_runs(compile_and_run, run, conformance_address):
    example = documented("ts", conformance_address)
    printed = compile_and_run({"example": example, "api": stubs_of(run, conformance_address)})
    assert_prints_what_it_shows(example, printed.splitlines())


def test_stubs_take_the_right_calls_and_refuse_the_wrong_ones(compile_and_run, run, app, serve):
    for name in ("class", "__proto__", 'q"); throw 1; // \\ é'):
        function = app.function(f"awkward.{name}")(lambda name=name: name)
        function.__doc__ = "*/ process.exit(1); /*\n/ \u2028 \x1b"

    @app.function
    def spread(default: int, /, *texts: str, new: bool, **others) -> int:
        return len(texts)

    address = serve(served.app, app).address
    usage = Path(__file__).with_name("stubs_usage.ts").read_text("utf-8")
    compile_and_run({"usage": usage, "api": stubs_of(run, address)}, address)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not (os.environ.get("REQUIRE_BROWSER") or (chromium and importlib.util.find_spec("playwright"))):
        pytest.skip("needs Chromium and Playwright, which .ci/steps/web-client installs")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def site(browser, package, project, run):
    """The URL of the example's page. Bundling for a browser fails at any import of Node's."""
    folder = shutil.copytree(ROOT / "examples/browser", project / "site", ignore=shutil.ignore_patterns("node_modules"))
    shutil.copy(Path(__file__).with_name("browser_checks.js"), folder)
    flags = ["--bundle", "--format=esm", "--splitting", "--outdir=bundle"]
    run(package / "node_modules/.bin/esbuild", "main.js", "browser_checks.js", *flags, cwd=folder)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


@pytest.fixture(scope="module")
def serve_to_site(site, tmp_path_factory):
    """Starts a server that lets the site in, and returns its URL."""
    servers = []

    @functools.cache
    def serve_to_site(*arguments):
        flags = ["--http", "127.0.0.1:0", "--http-origins", site]
        servers.append(ServerProcess([*arguments, *flags], tmp_path_factory.mktemp("server") / "log"))
        return re.search(r"http://127\.0\.0\.1:\d+", servers[-1].wait_until_ready().log)[0]

    yield serve_to_site
    for server in servers:
        server.stop(signal.SIGKILL)


@pytest.fixture
def page(browser, site):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_default_timeout(60_000)
    page.goto(site)
    yield page
    page.close()
    assert not errors


BROWSER_CHECKS = {
    "values": [3, []],
    "tensors": [[4096, 4096], True],
    "generators": [100, ["RemoteError", True]],
    "objects": [11, ["StaleRef", False]],
    "callbacks": [115, ["RemoteError", True]],
    "deadlocks": [["BadArgument", False], 6],
    "cancelling": [["Cancelled", None], ["DeadlineExceeded", None]],
    "crowds": [True, True],
    "features": [3, 3, "done"],
    "refusals": [["Unauthenticated", False]] * 2 + [["Unavailable", False]] * 2,
    "replicas": 2,
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", BROWSER_CHECKS)
def test_a_browser_has(name, page, serve_to_site, project):
    (project / "token").write_text(TOKEN)
    url = serve_to_site("packcall_server.conformance", "--token-file", project / "token", "--lease-seconds", 3)
    page.add_script_tag(url="bundle/browser_checks.js", type="module")
    assert page.evaluate("(given) => check(...given)", [name, url, TOKEN]) == BROWSER_CHECKS[name]


def test_the_manuals_browser_example_runs(page, serve_to_site, package, project, run):
    example = documented("javascript", serve_to_site("packcall_server.conformance"))
    bundle = run(package / "node_modules/.bin/esbuild", "--bundle", "--format=esm", input=example, cwd=project)
    with page.expect_console_message() as printed:
        page.add_script_tag(content=bundle, type="module")
    assert_prints_what_it_shows(example, [printed.value.text])


def test_the_browser_example_streams_a_file_and_the_microphone(page, serve_to_site, tmp_path):
    page.get_by_label("Server").fill(serve_to_site("examples/browser/app.py"))
    data = random.Random(0).randbytes(40 << 20)
    (tmp_path / "file").write_bytes(data)
    page.get_by_label("File").set_input_files(tmp_path / "file")
    assert page.locator("#checksum:not(:empty)").inner_text() == hashlib.sha256(data).hexdigest()
    assert page.get_by_label("Sent").evaluate("(bar) => bar.value") == 1

    page.get_by_role("button", name="Listen").click()
    # Chromium's own microphone beeps.
    page.wait_for_function("document.getElementById('level').value > -60")
    page.get_by_role("button", name="Stop").click()
    page.get_by_text(re.compile(r"Heard [1-9]\d* chunks")).wait_for()
