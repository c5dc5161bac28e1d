import errno
import os
import pathlib
import pickle

import pytest

import packcall
from packcall._protocol import failures
from packcall.v1.error_pb2 import ERROR_CODE_REMOTE_ERROR, Error, OsError
from tests.calls.either import got


def throw(error):
    raise error


CASES = [
    lambda: open("no such \udcff file"),  # noqa: SIM115
    lambda: os.rename(b"no such file", b"other"),
    lambda: os.stat(1 << 20),
    lambda: throw(OSError(errno.ECONNREFUSED, "refused")),
    lambda: throw(OSError("only words")),
]


def fields(error):
    return error.errno, error.strerror, error.filename, error.filename2


async def test_an_os_error_has_its_fields_and_its_class(app, client):
    app.function("fail")(lambda number: CASES[number]())
    for number, case in enumerate(CASES):
        with pytest.raises(OSError) as local:
            case()
        with pytest.raises(local.type) as remote:
            await got(client.call("fail", number))
        assert fields(remote.value) == fields(pickle.loads(pickle.dumps(remote.value))) == fields(local.value)


async def test_a_path_is_text_and_what_cannot_travel_is_left_out(app, client):
    app.function("odd")(lambda: throw(OSError(1 << 40, ["a list"], pathlib.Path("a/b"), None, "x" * 50_000)))
    with pytest.raises(packcall.RemoteError) as raised:
        await got(client.call("odd"))
    assert fields(raised.value) == (None, None, "a/b", None)


def test_a_number_is_read_by_its_name():
    from_a_mac = Error(code=ERROR_CODE_REMOTE_ERROR, builtin="OSError", os_error=OsError(number=35, name="EAGAIN"))
    assert failures.read_error(from_a_mac).errno == errno.EAGAIN
