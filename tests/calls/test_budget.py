"""Whatever is claimed of `--max-inflight-bytes` comes back, in whichever order a claim is used and closed."""

import pytest

from packcall import LimitExceeded, Unavailable
from packcall_server._dispatch.budget import Budget, Claim
from packcall_server._settings import Settings


@pytest.fixture
def budget():
    return Budget(Settings(max_call_bytes=800, max_inflight_bytes=1000))


def test_a_claim_holds_its_bytes_and_buffers_until_it_is_closed(budget):
    claim = Claim(budget)
    claim.add(300, streamed=200)
    assert budget.used == 500
    claim.end_streaming()
    assert budget.used == 300
    claim.close()
    claim.close()
    assert budget.used == 0


def test_what_is_added_to_a_closed_claim_is_not_held(budget):
    """A function's thread may still be converting an argument when its call ends."""
    claim = Claim(budget)
    claim.add(300)
    claim.close()
    for _ in range(3):
        claim.add(600, streamed=100)
        assert budget.used == 0
    claim.end_streaming()
    claim.close()
    assert budget.used == 0


def test_a_closed_claim_still_refuses_what_does_not_fit(budget):
    closed = Claim(budget)
    closed.close()
    Claim(budget).add(700)
    with pytest.raises(LimitExceeded, match="--max-call-bytes"):
        closed.add(801)
    with pytest.raises(Unavailable, match="--max-inflight-bytes"):
        closed.add(301)
    assert budget.used == 700
