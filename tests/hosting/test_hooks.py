"""Init hooks: their order, their arguments, their failures and their remainders."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import packcall
from packcall_server import Registry, Server
from packcall_server._registry import hooks as hooks_module
from packcall_server._registry.hooks import HookError, Hooks, Startup
from tests.support import wait_until


@pytest.fixture
def events():
    return []


def serving(*apps, **settings):
    return Server(*apps, listen="127.0.0.1:0", **settings)


def add_resource(app, events, name, early=False):
    @app.init(name=name, early=early)
    def resource():
        events.append(f"open {name}")
        yield
        events.append(f"close {name}")


def states(client):
    return {hook.name: hook.state for hook in client.info().hooks}


def test_early_hooks_run_first_then_registration_order_across_registries(events):
    first, second = Registry(), Registry()
    for registry, name, early in [(first, "a", False), (second, "b", False), (second, "c", True), (first, "d", False)]:
        add_resource(registry, events, name, early)
    add_resource(first, events, "e", early=True)
    assert events == []
    with serving(first, second):
        assert events == [f"open {name}" for name in "ceabd"]
    assert events[5:] == [f"close {name}" for name in "dbaec"]


def test_hooks_are_described_and_may_register_functions_and_hooks(app):
    @app.init(name="weights")
    def load_weights():
        """Load the weights."""

        @app.init()
        def publish():
            app.function("answer")(lambda: 42)

    @app.init(early=True)
    def first(): ...

    with serving(app) as server, packcall.connect(server.address) as client:
        assert client.call("answer") == 42
        assert [(hook.name, hook.description, hook.early, hook.state) for hook in client.info().hooks] == [
            ("first", "", True, "done"),
            ("weights", "Load the weights.", False, "done"),
            ("publish", "", False, "done"),
        ]
    assert load_weights.__name__ == "load_weights"


def test_each_hook_sees_the_words_that_earlier_ones_left(app, events):
    @app.init()
    def second(*, argv):
        events.append(list(argv))
        argv.clear()

    @app.init(early=True)
    def first(argv):
        events.append(list(argv))
        argv.remove("--fast")

    with serving(app, argv=["--size", "3", "--fast"]):
        assert events == [["--size", "3", "--fast"], ["--size", "3"]]


def test_leftover_words_are_named(app, events):
    add_resource(app, events, "a")
    with pytest.raises(HookError) as caught:
        serving(app, argv=["--typo", "two words"]).start()
    assert str(caught.value) == "no init hook consumed these arguments: --typo 'two words'"
    assert events == ["open a", "close a"]


def returns_false():
    return False


def raises():
    raise OSError("no weights")


def exits():
    raise SystemExit(2)


def gives_up_before_yielding():
    return False
    yield


@pytest.mark.parametrize(
    ("hook", "message", "cause"),
    [
        (returns_false, "returned False", type(None)),
        (gives_up_before_yielding, "returned False", type(None)),
        (raises, "raised OSError: no weights", OSError),
        (exits, "raised SystemExit: 2", SystemExit),
    ],
)
def test_a_failure_stops_start_up_and_unwinds_the_earlier_hooks(app, events, hook, message, cause):
    add_resource(app, events, "a", early=True)
    add_resource(app, events, "b")
    app.init(name="weights")(hook)
    add_resource(app, events, "never")
    with pytest.raises(HookError) as caught:
        serving(app).start()
    assert str(caught.value) == f"the init hook 'weights' {message}"
    assert type(caught.value.__cause__) is cause
    assert events == ["open a", "open b", "close b", "close a"]


def test_other_falsy_results_are_no_failure(app):
    app.init(name="zero")(lambda: 0)
    with serving(app) as server, packcall.connect(server.address) as client:
        assert states(client) == {"zero": "done"}


def test_a_broken_remainder_is_logged_and_the_others_still_run(app, events, caplog):
    add_resource(app, events, "a")

    @app.init()
    def broken():
        yield
        raise OSError("disk gone")

    @app.init()
    def twice():
        yield
        yield
        events.append("never")

    with serving(app):
        pass
    assert events == ["open a", "close a"]
    assert [record.getMessage() for record in caplog.records if record.name == "packcall.hooks"] == [
        "the init hook 'twice' yielded twice, so the rest of it was skipped",
        "the init hook 'broken' failed to shut down",
    ]


def test_a_context_manager_is_a_hook_that_yields(app, events):
    @app.init()
    @contextlib.contextmanager
    def resource():
        events.append("open")
        yield
        events.append("close")

    with serving(app):
        assert events == ["open"]
    assert events == ["open", "close"]


def test_running_a_hook_again_first_finishes_its_earlier_run(app, events):
    @app.init()
    def weights(argv):
        version = argv.pop() if argv else "v1"
        events.append(f"open {version}")
        yield
        events.append(f"close {version}")

    with serving(app):
        app.run_init("weights", argv=["v2"])
        assert events == ["open v1", "close v1", "open v2"]
        with pytest.raises(HookError, match="'weights' did not consume these arguments: extra"):
            app.run_init("weights", argv=["extra", "v3"])
        with pytest.raises(HookError, match="no init hook is named 'wieghts'; this registry has 'weights'"):
            app.run_init("wieghts")
    assert events[3:] == ["close v2", "open v3", "close v3"]


def test_a_failed_second_run_shows_and_the_server_goes_on(app):
    app.function("one")(lambda: 1)
    app.init(name="weights")(lambda argv: not argv)
    with serving(app) as server, packcall.connect(server.address) as client:
        with pytest.raises(HookError, match="'weights' returned False"):
            app.run_init("weights", argv=["bad"])
        assert (states(client), client.call("one")) == ({"weights": "failed"}, 1)


def test_after_its_phase_a_normal_hook_runs_at_once_and_an_early_one_is_an_error(app, events):
    with serving(app) as server, packcall.connect(server.address) as client:
        add_resource(app, events, "late")
        assert events == ["open late"]
        with pytest.raises(HookError, match="the early init hook 'too late' comes too late"):
            add_resource(app, events, "too late", early=True)
        with pytest.raises(HookError, match="'raises' raised OSError"):
            app.init()(raises)
        assert states(client) == {"late": "done"}
    assert events == ["open late", "close late"]


def test_a_name_is_taken_once_unless_its_definition_runs_again(app, events):
    for version in (1, 2):
        notebook = {"__name__": "notebook", "app": app, "events": events}
        exec(f"@app.init()\ndef setup(): events.append({version})", notebook)
    with pytest.raises(ValueError, match="an init hook named 'setup' is already registered"):
        app.init(name="setup")(raises)
    app.init(name="lambda")(lambda: None)
    with pytest.raises(ValueError, match="already registered"):
        app.init(name="lambda")(lambda: False)
    with serving(app):
        assert events == [2]


def test_what_cannot_be_a_hook_is_refused_at_registration(app):
    with pytest.raises(TypeError, match="may need argv, but nothing else"):
        app.init(name="needy")(lambda argv, path: None)


def test_two_servers_share_one_run_and_the_registry_can_start_again(app, events):
    add_resource(app, events, "a")
    with serving(app):
        with serving(app):
            assert events == ["open a"]
        assert events == ["open a"]
    with serving(app):
        assert events == ["open a", "close a", "open a"]


def test_while_hooks_run_the_server_is_live_and_calls_are_unavailable(app, tmp_path):
    address = f"unix:{tmp_path}/s"
    running, may_finish = threading.Event(), threading.Event()
    app.function("one")(lambda: 1)

    @app.init()
    def slow():
        running.set()
        return may_finish.wait(60)

    app.init(name="next")(lambda: None)
    server = Server(app, listen=address)
    with ThreadPoolExecutor(1) as pool, packcall.connect(address) as client:
        starting = pool.submit(server.start)
        try:
            assert running.wait(60)
            assert states(client) == {"slow": "running", "next": "pending"}
            with pytest.raises(packcall.Unavailable, match="starting"):
                client.call("one")
            may_finish.set()
            starting.result()
            assert client.call("one") == 1
        finally:
            may_finish.set()
            server.stop()


def test_each_phase_runs_once_in_the_calling_thread(events):
    hooks = Hooks()
    hooks.add(lambda: events.append(("early", threading.current_thread())), "early", True)
    hooks.add(lambda: events.append(("normal", threading.current_thread())), "normal", False)
    startup = Startup([hooks, hooks], [])
    startup.run_early()
    startup.run_early()
    assert len(events) == 1
    startup.run_normal()
    startup.run_normal()
    assert events == [("early", threading.current_thread()), ("normal", threading.current_thread())]


def test_no_hook_starts_once_a_shutdown_is_asked_for(events):
    hooks = Hooks()
    startup = Startup([hooks], [])
    hooks.add(startup.shut_down, "stops", False)
    hooks.add(lambda: events.append("never"), "never", False)
    for _ in range(2):
        with pytest.raises(HookError, match="start-up was stopped"):
            startup.run_normal()
    assert events == []


def test_a_hook_that_hangs_holds_up_no_other_call_and_no_shutdown(app, events, monkeypatch):
    monkeypatch.setattr(hooks_module, "_SHUTDOWN_SECONDS", 0.1)
    may_go_on = threading.Event()
    add_resource(app, events, "pool")

    @app.init
    def weights(argv):
        if argv:
            events.append(argv.pop())
            may_go_on.wait()
        yield
        events.append("close weights")

    @app.function
    def reload():
        events.append("asked")
        try:
            app.run_init("weights", ["hangs"])
        except packcall.PackcallError:
            events.append("gave up")

    app.function("ping")(lambda: "pong")
    with serving(app, threads=2, grace=0) as server, packcall.connect(server.address, timeout=30) as client:
        client.function("reload").submit()
        wait_until(lambda: "hangs" in events)
        second = client.function("reload").submit()
        wait_until(lambda: events.count("asked") == 2)
        assert client.call("ping") == "pong"
        second.cancel()
        wait_until(lambda: "gave up" in events)
    assert events[-1] == "close pool"
    may_go_on.set()
    wait_until(lambda: events[-1] == "close weights")
