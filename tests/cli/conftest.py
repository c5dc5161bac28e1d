import os

import pytest


@pytest.fixture(autouse=True)
def clean_surroundings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PACKCALL_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
