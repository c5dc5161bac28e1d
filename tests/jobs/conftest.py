import time
from types import SimpleNamespace

import pytest

from tests.calls.conftest import connect, latch  # noqa: F401
from tests.named.conftest import s3_server, s3_url, store, use_s3  # noqa: F401
from tests.rights.conftest import access, connect_as, team  # noqa: F401


@pytest.fixture
def let_pass(monkeypatch):
    """Move on, by so many seconds, the clock by which jobs expire."""
    skipped = []
    monkeypatch.setattr("packcall_server._jobs.store.time", SimpleNamespace(time=lambda: time.time() + sum(skipped)))
    return skipped.append
