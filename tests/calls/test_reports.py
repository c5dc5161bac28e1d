import threading

import numpy as np
import pytest

import packcall
from packcall_server import current_call
from tests.calls.either import finished, got, listed, until


async def test_reports_come_in_order_while_it_runs_and_the_last_for_sure(app, client, latch):
    @app.function
    def train(steps):
        call = current_call()
        helper = threading.Thread(target=call.report, kwargs={"step": 0, "loss": np.float32(0.5)})
        helper.start()
        helper.join()
        latch.hold()
        for step in range(1, steps + 1):
            call.report(step=step)

    reports = []
    future = client.function("train").options(on_report=reports.append).submit(5000)
    await until(lambda: reports == [{"step": 0, "loss": 0.5}])
    latch.open()
    await finished(future)
    steps = [report["step"] for report in reports]
    assert steps == sorted(set(steps)) and steps[-1] == 5000 and len(steps) < 2500
    assert await got(client.call("train", 3)) is None


async def test_the_last_report_comes_before_an_error_or_a_generators_end(app, client):
    app.function("fail")(lambda: current_call().report(step=1) or 1 / 0)
    app.function("items")(lambda: (current_call().report(step=step) for step in (2, 3)))
    reports = []
    with pytest.raises(ZeroDivisionError):
        await got(client.function("fail").options(on_report=reports.append)())
    await listed(client.function("items").options(on_report=reports.append)())
    assert (reports[0], reports[-1]) == ({"step": 1}, {"step": 3})


async def test_a_report_has_a_size_whether_or_not_anybody_asks(app, client):
    app.function("report")(lambda size: current_call().report(text="x" * size))
    await got(client.call("report", 16_000))
    with pytest.raises(packcall.RemoteError, match="at most 16384 bytes"):
        await got(client.call("report", 16_385))
