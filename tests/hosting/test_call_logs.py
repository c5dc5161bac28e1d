"""`options(logs=True)`."""

import asyncio
import gc
import logging
import re
import sys
import threading
import weakref

import numpy as np
import pytest

import packcall
from packcall_server import current_call
from tests.cli.harness import run
from tests.support import ServerProcess, wait_until

pytestmark = pytest.mark.both_links

log = logging.getLogger("model")


class Heard(list):
    def __call__(self, is_error, text):
        self.append((is_error, text))

    def __bool__(self):
        return True

    @property
    def text(self):
        return "".join(text for _, text in self)


@pytest.fixture
def heard():
    return Heard()


def chatter(word):
    print(word, 1)
    print(word, 2, file=sys.stderr)
    log.warning("%s 3", word)
    print(word, 4, end="")


def chatter_of(word):
    return [(False, f"{word} 1\n"), (True, f"{word} 2\n"), (True, f"WARNING model: {word} 3\n"), (False, f"{word} 4")]


async def chatter_async(word):
    await asyncio.to_thread(chatter, word)


def chatter_generator(word):
    yield chatter(word)


@pytest.mark.parametrize("function", [chatter, chatter_async, chatter_generator])
def test_each_kind_of_function_is_heard(app, client, heard, function, capsys):
    app.function("f")(function)
    list(client.function("f").options(logs=heard)("a") or ())
    assert heard == chatter_of("a")
    assert capsys.readouterr().out == "a 1\na 4"


async def test_with_asyncio(app, aio_client, heard):
    app.function(chatter)
    await aio_client.function("chatter").options(logs=heard)("a")
    assert heard == chatter_of("a")


def test_lines_come_as_they_happen_and_before_a_failure(app, client, heard):
    @app.function
    def slow():
        print("began")
        wait_until(lambda: heard.text)
        print("last words", end="")
        raise KeyError

    with pytest.raises(KeyError):
        client.function("slow").options(logs=heard)()
    assert heard.text == "began\nlast words"


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_no_call_hears_another(app, client, kind):
    threads, arrived = threading.Barrier(4), []

    @app.function
    def plain(word):
        print(word, end=" ")
        threads.wait(20)
        print(word)

    @app.function("async")
    async def on_the_loop(word):
        print(word, end=" ")
        arrived.append(word)
        while len(arrived) < 4:
            await asyncio.sleep(0.01)
        print(word)

    listeners = {"a": Heard(), "b": Heard(), "c": Heard(), "d": False}
    for call in [client.function(kind).options(logs=each).submit(word) for word, each in listeners.items()]:
        call.result()
    assert [listeners[word].text for word in "abc"] == ["a a\n", "b b\n", "c c\n"]


def test_a_batch_of_several_callers_is_heard_by_none(app, client, heard):
    sizes = []

    @app.function(batch=2, batch_wait=60)
    def double(rows):
        sizes.append(len(rows))
        print(len(rows))
        return rows * 2

    function = client.function("double").options(logs=heard)
    assert [call.result()[0] for call in [function.submit(np.ones(1)) for _ in range(2)]] == [2, 2]
    assert 2 in sizes
    assert "2" not in heard.text
    function(np.ones(2))
    assert heard.text.endswith("2\n")


def test_a_flood_is_bounded_and_accounted_for(app, client, heard):
    @app.function
    def flood():
        for number in range(20_000):
            print(f"{number:0500}")
        print("x" * 100_000)

    client.function("flood").options(logs=heard)()
    lines = heard.text.splitlines()
    dropped = sum(map(int, re.findall(r"packcall dropped (\d+) lines", heard.text)))
    assert dropped > 10_000
    assert sum(map(str.isdigit, lines)) + dropped == 20_000
    assert lines[-2] == f"{19_999:0500}"
    assert re.fullmatch(r"x{16384} \[packcall dropped \d+ more characters\]", lines[-1])


def test_the_arguments_do_not_wait_for_the_collector(app, client, heard):
    seen = []
    app.function("watch")(lambda array: print(seen.append(weakref.ref(current_call()))))
    gc.disable()
    try:
        client.function("watch").options(logs=heard)(np.ones(100_000))
        wait_until(lambda: seen[0]() is None)
    finally:
        gc.enable()


def test_a_map_and_a_timer_are_heard(app, client, heard):
    app.function("say")(lambda word: print(word))
    say = client.function("say").options(logs=heard)
    list(say.map(range(50)))
    say.timer(repeat=1)(50)
    assert sorted(map(int, heard.text.split())) == [*range(51), 50]


def test_a_servers_switches(app, serve):
    @app.function
    def careful():
        try:
            raise KeyError("secret")
        except KeyError:
            log.exception("failed")

    def text_with(**settings):
        with packcall.connect(serve(**settings).address) as client:
            client.function("careful").options(logs=(heard := Heard()))()
        return heard.text

    assert re.fullmatch(r"(?s)ERROR model: failed\nTraceback.*KeyError: 'secret'\n", text_with())
    assert text_with(tracebacks=False) == "ERROR model: failed\n"
    assert text_with(call_logs=False) == "[this server has --no-call-logs]\n"


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    server = ServerProcess(["tests/hosting/app.py"], tmp_path_factory.mktemp("logs") / "log")
    yield server.wait_until_ready()
    server.stop()


@pytest.mark.parametrize("place", ["server", "worker"])
def test_at_the_caller_escapes_stay_text(hosted, capsys, place):
    with packcall.connect(hosted.address) as client:
        client.function(place).options(logs=True)("say", "\x1b]0;x\x07\té\rz")
        client.function(place).options(logs=True)("log", place)
        client.call(place, "say", "not asked for")
    out, err = capsys.readouterr()
    assert out == "\\x1b]0;x\\x07\té\nz\n"
    assert err == f"INFO model.{place}: {place}!\nWARNING alone.{place}: {place}?\n"


def test_the_command_line_keeps_them_apart_from_the_result(hosted):
    result = run("call", "--server", hosted.address, "--logs", "--json", "worker", "say", "hello")
    assert (result.stdout, result.stderr) == ("null\n", "hello\n")


def test_what_a_worker_printed_before_it_crashed_is_heard(hosted, heard):
    with packcall.connect(hosted.address) as client, pytest.raises(packcall.WorkerCrashed):
        client.function("worker").options(logs=heard)("say_and_crash", "so far")
    assert heard.text == "so far\n"
