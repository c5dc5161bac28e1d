import json
import logging

import pytest

from packcall_server._hosting import logs

FORGED = "2030-01-01T00:00:00.000Z ERROR packcall: forged"
BREAKS = ["\n", "\r", "\r\n", "\x0b", "\x0c", "\x1c", "\x85", "\u2028", "\x1b[2K\x1b[G", "\udc80\n"]


@pytest.fixture
def log(capsys, request, monkeypatch):
    # pytest adds its handler after set-up, and xdist cannot send a report whose captured log has a lone surrogate.
    plugin = request.config.pluginmanager.get_plugin("logging-plugin")
    monkeypatch.setattr(plugin.report_handler, "emit", lambda record: None)
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)
    monkeypatch.setattr(logs, "_log", None)
    monkeypatch.setattr(logs, "_format", None)
    root, ours = logging.getLogger(), logging.getLogger("packcall")
    handlers, level = root.handlers[:], root.level
    root.handlers.clear()
    yield logging.getLogger("packcall.test")
    logging.captureWarnings(False)
    root.handlers[:] = handlers
    root.setLevel(level)
    ours.setLevel(logging.NOTSET)
    ours.handlers, ours.propagate = [], True


def log_a_failure(log, text):
    try:
        raise ValueError(text)
    except ValueError:
        log.exception("failed on %s", text, extra={"function": text})


@pytest.mark.parametrize("line_break", BREAKS, ids=ascii)
def test_text_cannot_start_a_line(log, capsys, line_break):
    logs.configure("text", "info")
    log_a_failure(log, f"x{line_break}{FORGED}")
    first, *rest = capsys.readouterr().err.splitlines()
    assert " ERROR packcall.test: failed on x" in first
    assert "  | Traceback (most recent call last):" in rest
    assert all(line.startswith("  | ") for line in rest)
    assert all(line.isprintable() for line in (first, *rest))


@pytest.mark.parametrize("line_break", BREAKS, ids=ascii)
def test_a_json_record_is_one_line(log, capsys, line_break):
    logs.configure("json", "info")
    log_a_failure(log, text := f"x{line_break}{FORGED}")
    [line] = capsys.readouterr().err.splitlines()
    entry = json.loads(line)
    assert (entry["level"], entry["logger"]) == ("ERROR", "packcall.test")
    assert (entry["message"], entry["function"]) == (f"failed on {text}", text)
    assert entry["traceback"].endswith(f"ValueError: {text}")


def test_basicconfig_works_and_each_record_is_logged_once(log, capsys, tmp_path):
    logs.configure("json", "warning")
    logging.root.handlers.clear()  # pytest's own.
    to_file = logging.FileHandler(tmp_path / "app.log")
    logging.basicConfig(handlers=[logging.StreamHandler(), to_file], format="%(message)s")
    logs.join_the_apps_handlers()
    for logger in (log, logging.getLogger("app")):
        logger.info("quiet")
        logger.warning("loud")
    to_file.close()
    assert [json.loads(line)["logger"] for line in capsys.readouterr().err.splitlines()] == ["packcall.test", "app"]
    assert (tmp_path / "app.log").read_text() == "loud\n"
