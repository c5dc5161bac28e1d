import io
import struct

import numpy as np
import pytest

import packcall
from packcall import Extension, Jpeg
from tests.values.same import assert_same

Image = pytest.importorskip("PIL.Image")

SCENE = np.dstack(np.broadcast_arrays(np.arange(64) * 4, np.arange(48)[:, None] * 5, 30)).astype(np.uint8)


def noise(mode, size):
    length = len(Image.new(mode, size).tobytes())
    return Image.frombytes(mode, size, np.random.default_rng(0).bytes(length))


@pytest.mark.parametrize("mode", Image.MODES)
def test_an_image_of_any_mode_keeps_every_pixel(echo, mode):
    images = [noise(mode, size) for size in [(1, 1), (13, 5), (0, 3), (3, 0), (1100, 1000)]]
    received = echo(images)
    assert_same(received, images)
    assert repr(received[1].getpixel((7, 3))) == repr(images[1].getpixel((7, 3)))
    received[1].putpixel((0, 0), images[1].getpixel((7, 3)))


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("P", "GIF", {"transparency": 3}),
        ("P", "PNG", {"transparency": bytes([0, 128]), "dpi": (72, 72)}),
        ("P", "BMP", {}),
        ("RGB", "PNG", {"transparency": (0, 0, 30), "icc_profile": b"profile"}),
        ("RGB", "TIFF", {"dpi": (300, 300)}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"}),
    ],
)
def test_an_opened_file_keeps_its_palette_transparency_and_orientation(echo, mode, kind, options):
    Image.fromarray(SCENE).convert(mode).save(file := io.BytesIO(), kind, **options)
    received = echo(opened := Image.open(file))
    assert received.info == opened.info
    assert received.convert("RGBA").tobytes() == opened.convert("RGBA").tobytes()
    assert received.getexif().get(274) == (6 if kind == "JPEG" else None)


def test_a_palette_keeps_its_alpha(echo):
    image = Image.fromarray(np.dstack([SCENE, SCENE[..., 0]])).quantize(7)
    assert_same(echo(image), image)


@pytest.mark.parametrize("pixels", [SCENE, SCENE[..., 0], SCENE[::-1, :, ::-1]], ids=["RGB", "grey", "strided"])
def test_a_jpeg_arrives_as_an_array(echo, pixels):
    frame = pixels.copy()
    sent = [Jpeg(frame), Jpeg(pixels, quality=5)]
    frame[...] = 0
    good, poor = echo(sent)
    assert (type(good), good.dtype, good.shape, good.flags.writeable) == (np.ndarray, np.uint8, pixels.shape, True)
    assert np.abs(good - pixels.astype(int)).mean() < 2 < np.abs(poor - pixels.astype(int)).mean()


def test_a_jpeg_is_small_on_the_wire(echo):
    stats, frame = [], np.kron(SCENE, np.ones((10, 10, 1), np.uint8))
    echo.options(on_stats=stats.append)(Jpeg(Image.fromarray(frame)))
    assert stats[0].bytes_sent < frame.nbytes / 10


def test_jpeg_says_what_it_takes():
    for pixels in (SCENE / 255, SCENE.transpose(2, 0, 1), SCENE[:0], SCENE[0, 0]):
        with pytest.raises(ValueError, match=r"uint8 of the shape \(height, width, 3\)"):
            Jpeg(pixels)
    for quality in (0, 101, 0.9):
        with pytest.raises(ValueError, match="quality is an int from 1 to 100"):
            Jpeg(SCENE, quality=quality)
    with pytest.raises(TypeError, match="of the mode RGB or L"):
        Jpeg(Image.new("P", (1, 1)))


def test_only_a_whole_jpeg_is_read(echo):
    Image.fromarray(SCENE).save(png := io.BytesIO(), "PNG")
    for data in (png.getvalue(), Jpeg(SCENE).data[:-100], b""):
        with pytest.raises(packcall.UnsupportedValue, match=r"cannot read a packcall.jpeg .* at args\[0\]\[0\]"):
            echo([Extension("packcall.jpeg", data)])


def test_a_small_image_that_unfolds_is_refused(small_client):
    boastful = Jpeg(SCENE).data.replace(struct.pack(">HH", 48, 64), struct.pack(">HH", 65000, 65000), 1)
    for value in (
        Extension("packcall.jpeg", boastful),
        [Jpeg(np.zeros((1000, 1000), np.uint8))] * 10,
        Extension("packcall.image", {"mode": "L", "pixels": np.zeros((2**31 - 1, 0), np.uint8)}),
    ):
        with pytest.raises(packcall.LimitExceeded, match="--max-call-bytes"):
            small_client.call("ignore", value)


def test_a_client_that_asks_for_torch_gets_a_jpeg_so_and_an_image_as_it_is(app, server):
    torch = pytest.importorskip("torch")
    app.function("frames")(lambda: (Jpeg(SCENE), Image.fromarray(SCENE), SCENE))
    with packcall.connect(server.address, tensors="torch") as client:
        assert list(map(type, client.call("frames"))) == [torch.Tensor, Image.Image, torch.Tensor]
