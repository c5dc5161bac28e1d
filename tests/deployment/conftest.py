import pytest

from tests.deployment import containers


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    with containers.removed_afterwards("localhost/packcall-test") as tag:
        containers.build_packcall(tag, "otel", tmp_path_factory.mktemp("image"))
        yield tag


@pytest.fixture
def shared_folder(tmp_path):
    """A folder that the image's user can read."""
    tmp_path.chmod(0o755)
    return tmp_path
