"""The page, in a real Chromium. .ci/steps/page installs that, and Playwright."""

import dataclasses
import datetime
import importlib.util
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
import warnings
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

from tests.web.cases import FILES, VALUES, Speed, fingerprint, serve_cases  # noqa: E402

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
    return page.locator(".field", has=page.locator("label b").get_by_text(name, exact=True)).last


def call(page, **texts):
    for name, text in texts.items():
        field(page, name).locator("textarea").fill(text)
    page.get_by_role("button", name="Call").click()
    expect(page.get_by_role("status")).to_have_text(re.compile(r"\d [µm]?s$"))
    return page.locator(".output")


def pick(page, name, *files):
    payloads = [{"name": filename, "mimeType": "", "buffer": data} for filename, data in files]
    field(page, name).locator("input[type=file]").set_input_files(payloads)


def saved(page, suffix):
    with page.expect_download() as download:
        page.get_by_role("button", name=f"Save {suffix}").click()
    assert download.value.suggested_filename.endswith(suffix)
    return io.BytesIO(download.value.path().read_bytes())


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
    page.get_by_label("flag").select_option(label="True")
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


def test_the_result_on_screen_is_saved_whole(web, app, visit):
    made = []

    @app.function
    def draw():
        made.append(np.random.default_rng().integers(0, 256, (20, 1500), np.uint8))
        return {"picture": Image.fromarray(made[-1]), "row": made[-1][0]}

    page = visit(web)
    call(page)
    picture, row, whole = (saved(page, suffix) for suffix in (".png", ".npy", ".json"))
    [pixels] = made
    np.testing.assert_array_equal(Image.open(picture), pixels, strict=True)
    np.testing.assert_array_equal(np.load(row), pixels[0], strict=True)
    assert json.load(whole)["row"] == pixels[0].tolist()


def test_a_result_is_shown_truly(web, app, visit):
    app.function("get")(lambda: [np.array([1.000001, 1.000002]), (1,), {2}, ("a",), np.eye(20, dtype=np.uint8)])
    page = visit(web)
    output = call(page)
    expect(output.locator("dd")).to_contain_text(["[1.000001, 1.000002]", "(1,)", "{2}", "tuple", "white is 1"])
    mask = urllib.request.urlopen(output.locator("img").get_attribute("src")).read()
    np.testing.assert_array_equal(Image.open(io.BytesIO(mask)).convert("L"), 255 * np.eye(20))


@dataclasses.dataclass
class Options:
    label: str
    size: int = 1
    speed: Speed = Speed.SLOW
    tags: list[str] = dataclasses.field(default_factory=list)


USUAL = Options("usual", size=7)


def test_the_form_sends_what_was_meant(web, app, visit):
    calls = []

    @app.function
    def take(note: str | None, flag: bool | None, scale: float, day: datetime.date | None = datetime.date.max,
             title: str = "untitled", options: Options = USUAL):  # fmt: skip
        calls.append((note, flag, scale, day, title, options))

    page = visit(web)
    page.get_by_label("flag").select_option(label="None")
    expect(field(page, "size").locator("textarea")).to_have_attribute("placeholder", "default: 7")
    call(page, scale=".5")
    for box in ("note is empty", "day is None", "title is empty"):
        page.get_by_label(box).check()
    page.get_by_label("speed").select_option(label="FAST")
    field(page, "scale").locator("textarea").fill("-inf")
    page.get_by_role("button", name="Call").dblclick(delay=150)
    wait_until(lambda: len(calls) > 1)
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
    assert calls == [
        (None, None, 0.5, datetime.date.max, "untitled", USUAL),
        ("", None, -np.inf, None, "", Options("usual", 7, Speed.FAST)),
    ]


def test_a_model_has_a_field_for_each_of_its_own(web, app, visit):
    pydantic = pytest.importorskip("pydantic")

    class Order(pydantic.BaseModel):
        count: int = pydantic.Field(alias="Count")
        unit: str = "kg"

    @app.function
    def place(order: Order, rush: int = pydantic.Field(3, gt=0)) -> Order:
        return Order(Count=order.count * rush, unit=order.unit)

    page = visit(web)
    for name, default in (("unit", "'kg'"), ("rush", "3")):
        expect(field(page, name).locator("textarea")).to_have_attribute("placeholder", f"default: {default}")
    expect(call(page, count="2").locator("dd")).to_have_text(["6", "kg"])


def test_the_form_follows_the_server_and_keeps_what_was_typed(web, app, visit):
    app.function("aaa")(lambda: None)
    page = visit(web, "#/late")
    expect(page.locator("main")).to_contain_text("no function “late”")
    app.function("late")(lambda text, data, size=1: None)
    field(page, "text").locator("textarea").fill("typed")
    pick(page, "data", ("a.bin", b"picked"))
    app.function("late", override=True)(lambda text, data, size=2: f"{text} {data.decode()} {size}")
    expect(field(page, "size").locator("textarea")).to_have_attribute("placeholder", "default: 2")
    expect(call(page)).to_contain_text("typed picked 2")
    page.reload()
    expect(field(page, "text").locator("textarea")).to_have_value("typed")


def test_an_endless_stream_shows_its_tail_and_can_be_stopped(web, app, visit):
    closed = threading.Event()

    @app.function
    def endless():
        try:
            yield from map("{} ".format, itertools.count())
        finally:
            closed.set()

    page = visit(web)
    page.get_by_role("button", name="Call").click()
    expect(page.get_by_role("status")).to_contain_text("the last 2,000 shown")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_contain_text("stopped")
    assert closed.wait(60)
    items = json.load(saved(page, ".json"))
    assert items == [f"{number} " for number in range(len(items))]
    expect(page.locator(".piece").last).to_be_in_viewport()
    assert page.locator(".items").text_content() == "".join(items[-2000:])


def test_a_job_outlasts_the_page(web, app, visit):
    calls, finish = [], threading.Event()

    @app.function
    def train():
        calls.append(current_call())
        print(MARKUP)
        current_call().report(step=7)
        wait_until(lambda: finish.is_set() or current_call().cancelled, 60)
        return "trained"

    page = visit(web)
    for ending in ("stopped", "trained"):
        page.get_by_role("button", name="Start as a job").click()
        expect(page.locator(".output")).to_contain_text("Job ")
        wait_until(lambda: calls and not calls[-1].cancelled)
        page.reload()
        expect(page.get_by_label("Progress")).to_have_text("step: 7")
        expect(page.get_by_label("Output")).to_have_text(MARKUP)
        if ending == "stopped":
            page.get_by_role("button", name="Cancel").click()
        else:
            finish.set()
        expect(page.locator(".output")).to_contain_text(ending)
        expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
    assert calls[0].cancelled
    assert len(calls) == 2


def test_a_caller_whose_token_is_revoked_is_forgotten(serve_web, app, visit, access_file):
    app.function("note")(lambda text: f"noted {text}")
    web = serve_web(access_file=access_file)
    page = visit(web, "#/note")
    page.get_by_label("Token").fill("robot")
    page.keyboard.press("Enter")
    expect(call(page, text="secret")).to_contain_text("noted secret")
    access_file.write_text(access_file.read_text().partition("[callers.robot]")[0])
    web.server.reload_credentials()
    expect(page.get_by_role("alert")).to_contain_text("refused that token")
    page.get_by_label("Token").fill("boss")
    page.keyboard.press("Enter")
    expect(field(page, "text").locator("textarea")).to_have_value("")
    assert "secret" not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")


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
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_role("status")).to_contain_text("stopped")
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


def fill(page, name, value):
    """With the JSON that a result has."""
    place = field(page, name)
    if place.locator(".group").count():
        for inner, item in json.loads(value).items():
            fill(page, inner, json.dumps(item))
    elif place.locator("select").count():
        place.locator("select").select_option(value)
    elif value != "null":
        is_text = value.startswith('"') and "float" not in place.locator("label span").inner_text()
        place.locator("textarea").fill(json.loads(value) if is_text else value)


def test_the_page_and_its_snippets_give_what_every_way_does(web, app, visit, tmp_path, monkeypatch):
    cases = {name: each for name, each in VALUES.items() if name != "bytes"} | FILES
    received, page = serve_cases(app, cases), visit(web)
    monkeypatch.chdir(tmp_path)
    for name, (_, *case) in cases.items():
        page.goto(f"{web.url}/#/{urllib.parse.quote(name)}")
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        if name in FILES:
            filename, data, value = case
            (tmp_path / filename).write_bytes(data)
            pick(page, "x", (filename, data))
        else:
            value, text = case
            fill(page, "x", text)
        received.clear()
        call(page)
        python, curl = (page.get_by_label(language, exact=True).inner_text() for language in ("Python", "curl"))
        subprocess.run(["bash", "-c", curl], check=True, capture_output=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            exec(python, names := {})
            names.pop("client").close()
            names.clear()
        assert received == [fingerprint(value)] * 3, python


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
