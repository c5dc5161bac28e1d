from tests.calls.conftest import connect, latch  # noqa: F401
from tests.named.conftest import s3_server, s3_url, store, use_s3  # noqa: F401
from tests.rights.conftest import access, connect_as, team  # noqa: F401
