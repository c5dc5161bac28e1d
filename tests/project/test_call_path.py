"""What one small call costs in our own Python. Each step on that path slows every call."""

import collections
import sys
import threading

import packcall
from packcall import _tracing

CALLS = 200


def test_a_plain_call_takes_few_steps(app, serve, monkeypatch):
    monkeypatch.delitem(sys.modules, _tracing.MODULE, raising=False)  # Another test may have imported it.

    @app.function
    def add(a: int, b: int) -> int:
        return a + b

    steps = collections.Counter()

    def count(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("packcall"):
            steps[threading.get_ident(), module, frame.f_code.co_name] += 1

    threading.setprofile(count)
    try:
        with packcall.connect(serve().address, shared_memory=False) as client:
            stats, call = [], client.function("add")
            while not stats or stats[-1].transport != "direct":
                call.options(on_stats=stats.append)(1, 2)
            for _ in range(CALLS):
                call(1, 2)
            sys.setprofile(count)
            steps.clear()
            for _ in range(CALLS):
                call(1, 2)
            counted = dict(steps)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    # This leaves out what timers do.
    usual = {step: round(times / CALLS) for step, times in counted.items() if times > CALLS // 2}
    assert 20 < sum(usual.values()) <= 70
    assert len({(thread, module) for thread, module, _ in usual}) <= 26
    assert len({thread for thread, _, _ in usual}) == 2
