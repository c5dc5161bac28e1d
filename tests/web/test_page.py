"""The page, in a real Chromium. .ci/steps/page installs that, and Playwright."""

import importlib.util
import io
import os
import re
import shutil
import subprocess
import sys
import threading
from typing import Literal

import numpy as np
import pytest
from numpy.typing import NDArray

from packcall_server import current_call
from tests.support import wait_until
from tests.web.client import image_file, npy

CHROMIUM = shutil.which("chromium")
if not (os.environ.get("REQUIRE_PROGRAMS") or (CHROMIUM and importlib.util.find_spec("playwright"))):
    pytest.skip("needs Chromium and Playwright: make test-page", allow_module_level=True)

from PIL import Image  # noqa: E402
from playwright.sync_api import expect, sync_playwright  # noqa: E402

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=NO_NETWORK)


@pytest.fixture
def visit(browser):
    """Open a server's page. A script's error, a breach of its policy or a request to elsewhere fails the test."""
    context, faults = browser.new_context(), []

    def open_page(web, fragment=""):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((web.url, "data:")) or faults.append(request.url))
        page.goto(f"{web.url}/{fragment}")
        return page

    yield open_page
    context.close()
    assert not faults


def field(page, name):
    return page.locator(".field", has=page.locator("label b").get_by_text(name, exact=True))


def call(page, **texts):
    for name, text in texts.items():
        field(page, name).locator("textarea").fill(text)
    page.get_by_role("button", name="Call").click()
    expect(page.get_by_role("status")).to_have_text(re.compile(r"\d [µm]?s$"))
    return page.locator(".output")


def pick(page, name, *files):
    payloads = [{"name": filename, "mimeType": "", "buffer": data} for filename, data in files]
    field(page, name).locator("input[type=file]").set_input_files(payloads)


def test_a_function_is_found_and_called_by_keyboard_alone(web, app, visit):
    app.function("aaa")(lambda: None)

    @app.function("math.add")
    def add(a: int, b: int = 1) -> int:
        """The sum of two numbers."""
        return a + b

    page = visit(web)
    expect(page.get_by_role("listitem")).to_have_count(2)
    page.keyboard.type("/SUM two")
    expect(page.get_by_role("listitem")).to_have_count(1)
    page.keyboard.press("Enter")
    expect(page.get_by_label("a int")).to_be_focused()
    expect(page.locator("article")).to_contain_text("(a: int, b: int = 1) -> intThe sum of two numbers.")
    page.keyboard.type("123456789012345678901234567890\n")
    expect(page.locator(".output .value")).to_have_text("123456789012345678901234567891")
    expect(page.locator(".legend span")).to_contain_text(["receive", "queue", "run", "transfer"])


def test_the_form_follows_the_signature(web, app, visit):
    @app.function
    def show(first, /, text: str, *rest: int, mode: Literal["a", 2] = "a", flag: bool = False, **more):
        return repr((first, text, rest, mode, flag, more))

    page = visit(web)
    page.get_by_role("button", name="Call").click()
    assert field(page, "first").locator("textarea").evaluate("area => area.validationMessage") == "Give a value."
    expect(call(page, first="two words", text="12")).to_contain_text("('two words', '12', (), 'a', False, {})")
    page.get_by_label("mode").select_option(label="2")
    page.get_by_label("flag").select_option(label="true")
    output = call(page, first="[NaN]", **{"*rest": "[1, 9007199254740993]", "**more": '{"k": {"a": [1, ",:"]}}'})
    expect(output).to_contain_text("([nan], '12', (1, 9007199254740993), 2, True, {'k': {'a': [1, ',:']}})")


def test_files_go_up_and_come_back_as_pictures_and_previews(web, app, visit):
    @app.function
    def look(images: list[Image.Image], x: NDArray[np.float32]):
        return {"image": images[1].resize((30, 20)), "pixels": np.asarray(images[0]), "tensor": x * 2}

    page = visit(web)
    pick(page, "images", *((f"{size}.png", image_file(Image.new("RGB", (size, size), "red"))) for size in (8, 9)))
    pick(page, "x", ("x.npy", npy(np.arange(1_000_000, dtype=np.float32).reshape(1000, 1000))))
    output = call(page)
    assert output.locator("img").evaluate_all("all => all.map(each => each.naturalWidth)") == [30, 8]
    expect(output).to_contain_text("float32[1000, 1000]")
    assert "..." in output.inner_text()
    assert len(output.inner_text()) < 1000


def test_a_result_can_be_saved(web, app, visit):
    app.function("ones")(lambda: np.ones(3, np.int8))
    page = visit(web)
    page.get_by_label("What to do with the result").select_option("Save as .npy")
    with page.expect_download() as download:
        call(page)
    assert download.value.suggested_filename == "ones.npy"
    saved = np.load(io.BytesIO(download.value.path().read_bytes()))
    np.testing.assert_array_equal(saved, np.ones(3, np.int8), strict=True)


def test_a_stream_shows_as_it_comes_and_so_does_its_failure(web, app, visit):
    go_on = threading.Event()

    @app.function
    def tokens():
        yield "Hello"
        go_on.wait(60)
        yield " world"
        raise ValueError("out of words")

    page = visit(web)
    page.get_by_role("button", name="Call").click()
    expect(page.locator(".items")).to_have_text("Hello")
    go_on.set()
    expect(page.get_by_role("alert")).to_contain_text("ValueError: out of words")
    expect(page.get_by_role("alert")).to_contain_text("in tokens")
    expect(page.locator(".items")).to_have_text("Hello world")
    expect(page.get_by_role("status")).to_contain_text("failed · 2 items")


def test_cancel_reaches_the_function(web, app, visit):
    calls = []

    @app.function
    def spin():
        calls.append(current_call())
        wait_until(lambda: current_call().cancelled, 60)

    page = visit(web)
    page.get_by_role("button", name="Call").click()
    wait_until(lambda: calls)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("Cancelled")
    wait_until(lambda: calls[0].cancelled)


def test_it_asks_for_the_token_and_never_shows_it(serve_web, app, visit):
    app.function("one")(lambda: 1)
    page = visit(serve_web(token="sesame"))
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("refused that token")
    page.get_by_label("Token").fill(" sesame ")
    page.keyboard.press("Enter")
    expect(call(page).locator(".value")).to_have_text("1")
    assert "sesame" not in page.content() + page.url
    page.get_by_role("button", name="Forget token").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_names_docs_and_results_stay_text_and_fit_a_phone(web, app, visit):
    def marked(choice: Literal[MARKUP] = MARKUP, fail: bool = False):
        if fail:
            raise ValueError(MARKUP)
        return {MARKUP: [MARKUP * 9, np.array([MARKUP]), np.zeros((9, 99))]}

    marked.__doc__ = MARKUP
    app.function(MARKUP)(marked)
    page = visit(web)
    page.set_viewport_size({"width": 340, "height": 700})
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    for fail in ("false", "true"):
        page.get_by_label("fail").select_option(fail)
        expect(call(page)).to_contain_text(MARKUP)
        assert page.locator("body img, body script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert page.title() != "ran"


@pytest.mark.parametrize("with_file", [False, True])
def test_the_snippets_make_the_same_call(serve_web, app, visit, tmp_path, with_file):
    calls = []

    @app.function("it's $(odd)\"")
    def note(text: str, x: np.ndarray, **more):
        calls.append((text, x.tolist(), more))

    page = visit(serve_web(token="sesame"))
    page.get_by_label("Token").fill("sesame")
    page.keyboard.press("Enter")
    text, filename = "@'\"; $(touch ran) `x` \\ true\né;type=a", "it's; a,b.npy"
    field(page, "x").locator("textarea").fill("[1, 2]")
    if with_file:
        np.save(tmp_path / filename, [1, 2])
        pick(page, "x", (filename, (tmp_path / filename).read_bytes()))
    call(page, text=text, **{"**more": '{"class": [null, true, 18446744073709551617], "a b": "\\/"}'})
    for program, language in ((sys.executable, "Python"), ("bash", "curl")):
        code = page.get_by_label(language, exact=True).inner_text()
        subprocess.run([program, "-c", code], cwd=tmp_path, env={**os.environ, "PACKCALL_TOKEN": "sesame"}, check=True)
    assert calls == [(text, [1, 2], {"class": [None, True, 2**64 + 1], "a b": "/"})] * 3


def test_an_admin_sees_and_cancels_calls_and_sees_named_values(serve_web, app, visit, client_of, access_file):
    app.function("spin")(lambda: wait_until(lambda: current_call().cancelled, 120))
    web = serve_web(access_file=access_file)
    for size in (1, 2048):
        client_of(web, token="boss").named("team/<b>").publish(np.zeros(size, np.uint8))
    call_of_robot = client_of(web, token="robot").function("spin").submit()
    robot, boss = visit(web, "#admin"), visit(web)
    for page, token in ((robot, "robot"), (boss, "boss")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("spin")
    expect(robot.get_by_role("link", name="Activity")).to_be_hidden()
    boss.get_by_role("link", name="Activity").click()
    expect(boss.get_by_role("row", name="spin")).to_contain_text("robotrunning")
    expect(boss.get_by_role("row", name="team/<b>")).to_contain_text(re.compile(r"2\.\d KiB.*1, 2$"))
    boss.get_by_role("button", name="Cancel spin").click()
    assert "boss cancelled" in str(call_of_robot.exception(60))
    expect(boss.get_by_text("Nothing is running.")).to_be_visible()


def test_another_site_can_call_only_if_it_is_allowed(serve_web, app, browser):
    calls = []
    app.function("note")(lambda: calls.append(None))
    site = serve_web()
    closed, opened = serve_web(), serve_web(http_origins=site.url)
    page = browser.new_page()
    page.goto(f"{site.url}/health")
    page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors', body: '[]'})", f"{closed.url}/call/note")
    assert not calls
    post = "url => fetch(url, {method: 'POST', headers: {'Content-Type': 'application/json'}}).then(r => r.text())"
    assert page.evaluate(post, f"{opened.url}/call/note") == "null"
    page.close()
