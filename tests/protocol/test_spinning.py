import itertools

import pytest

from packcall._io import spinning


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each look at it takes 0.1 ms."""
    ticks = itertools.count()
    monkeypatch.setattr(spinning, "time", type("Clock", (), {"perf_counter": lambda: next(ticks) * 1e-4}))


def count_spins(spinner, waits, answers):
    spins = 0
    for _ in range(waits):
        polls = []
        spinner.wait(lambda timeout, polls=polls: polls.append(timeout) or answers)
        spins += bool(polls)
    return spins


def test_slow_answers_are_seldom_spun_for():
    spinner = spinning.Spinner()
    assert count_spins(spinner, 2000, answers=False) <= 12
    assert count_spins(spinner, 10_000, answers=False) <= 10


def test_it_spins_again_once_answers_are_quick():
    spinner = spinning.Spinner()
    count_spins(spinner, 5000, answers=False)
    count_spins(spinner, 1025, answers=True)
    assert count_spins(spinner, 100, answers=True) == 100
