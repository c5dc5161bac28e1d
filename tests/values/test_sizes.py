"""No wall at 2 GiB, where protobuf's messages and Arrow's 32-bit offsets end."""

import numpy as np
import pytest

import packcall

pytestmark = pytest.mark.slow
SIZE = (2 << 30) + (1 << 20)


@pytest.fixture
def look(app, serve):
    """Applies a function to a value on a server."""
    with packcall.connect(serve(max_call_bytes=8 << 30, max_inflight_bytes=9 << 30).address) as client:

        def look(value, function):
            app.function("look")(function)
            return client.call("look", value)

        yield look


def marked():
    data = np.zeros(SIZE, np.uint8)
    data[-1] = 7
    return data


def test_a_frame(look):
    pytest.importorskip("pyarrow")
    frame = pytest.importorskip("pandas").DataFrame({"a": marked()}, copy=False)
    assert look(frame, lambda frame: (len(frame), frame.iloc[-1, 0])) == (SIZE, 7)


def test_an_image(look):
    image = pytest.importorskip("PIL.Image").fromarray(marked().reshape(-1, 1 << 16))
    assert look(image, lambda image: (image.width * image.height, image.getpixel((-1, -1)))) == (SIZE, 7)
