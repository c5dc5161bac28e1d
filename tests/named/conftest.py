import os
import secrets
import shutil

import pytest

from tests.named import s3


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    program = os.environ.get("WEED") or shutil.which("weed")
    if program is None:
        pytest.skip("needs SeaweedFS, which .ci/steps/s3 installs")
    with s3.running(program, tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def use_s3(monkeypatch):
    """Replace every AWS_* variable with those given."""

    def use(variables):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return use


@pytest.fixture
def s3_url(s3_server, use_s3):
    use_s3(s3_server)
    return f"s3://{s3.BUCKET}/{secrets.token_hex(4)}/store"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path):
    """What `--store` takes, of each kind."""
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "store")
