import struct
import subprocess
import sys
import warnings
import zlib

import jax
import numpy as np
import pytest
from PIL import Image

from eqtrain import InputError
from eqtrain.data import read_image, resize_and_crop
from eqtrain.data.formats import jpeg


def write_png(path, width, height, depth, colour_type, rows):
    """Pillow cannot write 16-bit colour, nor a header that lies."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in rows))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_rgb_tiff(path, pixels, order, deflate):
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    height, width, _ = pixels.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", k, 3, 1, x, 0) for k, x in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    path.write_bytes(start + entries + bytes(4) + data)


# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_loads_upright(orientation, suffix, tmp_path):
    upright = np.kron(np.arange(6).reshape(2, 3) * 50, np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(STORED[orientation](upright)).save(path, exif=exif, lossless=True)
    np.testing.assert_allclose(read_image(path, 1)[..., 0], upright, atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_a_16_bit_ramp_stays_a_ramp(suffix, tmp_path):
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    Image.fromarray(ramp).save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_image(path), np.dstack([(ramp / 257).round()] * 3))
    np.testing.assert_array_equal(read_image(path, 1, dtype=np.uint16)[..., 0], ramp, strict=True)


@pytest.mark.parametrize("colour_type, samples", [(2, 3), (6, 4), (4, 2)])
def test_16_bit_png_in_colour_or_with_alpha(colour_type, samples, tmp_path):
    stored = np.random.default_rng(0).integers(0, 65536, (4, 5, samples))
    write_png(path := tmp_path / "a.png", 5, 4, 16, colour_type, stored)
    alpha = stored[..., -1:] / 65535
    expected = stored if samples == 3 else stored[..., :-1] * alpha + 65535 * (1 - alpha)
    np.testing.assert_allclose(read_image(path, None, dtype=np.uint16), expected, atol=0.51)
    np.testing.assert_allclose(read_image(path, None), expected / 257, atol=2)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_16_bit_tiff_in_colour(order, deflate, tmp_path):
    stored = np.random.default_rng(0).integers(0, 65536, (4, 5, 3))
    write_rgb_tiff(path := tmp_path / "a.tif", stored, order, deflate)
    np.testing.assert_array_equal(read_image(path, dtype=np.uint16), stored)
    np.testing.assert_allclose(read_image(path), stored / 257, atol=1)


def palette_image(transparency=None):
    image = Image.new("P", (4, 3), 1)
    image.putpalette([0, 0, 0, 200, 30, 90])
    image.info |= {} if transparency is None else {"transparency": transparency}
    return image


@pytest.mark.parametrize(
    "image, suffix, colour, own_channels",
    [
        (Image.new("1", (4, 3), 1), "png", (255, 255, 255), 1),
        (Image.new("L", (4, 3), 77), "jpg", (77, 77, 77), 1),
        (Image.new("L", (4, 3), 77), "gif", (77, 77, 77), 1),
        (Image.new("LA", (4, 3), (0, 51)), "png", (204, 204, 204), 1),
        (Image.new("F", (4, 3), 0.2), "tif", (51, 51, 51), 1),
        (Image.new("RGB", (4, 3), (200, 30, 90)), "bmp", (200, 30, 90), 3),
        (Image.new("RGBA", (4, 3), (255, 0, 0, 51)), "png", (255, 204, 204), 3),
        (Image.new("RGBA", (4, 3), (0, 0, 0, 0)), "webp", (255, 255, 255), 3),
        (Image.new("CMYK", (4, 3), (255, 0, 255, 0)), "jpg", (0, 255, 0), 3),
        (Image.new("CMYK", (4, 3), (0, 255, 255, 102)), "tif", (153, 0, 0), 3),
        (palette_image(), "png", (200, 30, 90), 3),
        (palette_image(transparency=1), "png", (255, 255, 255), 3),
    ],
)
def test_modes_give_the_right_colour(image, suffix, colour, own_channels, tmp_path):
    image.save(path := tmp_path / f"a.{suffix}")
    rgb, grey = read_image(path), read_image(str(path), channels=1)
    assert (rgb.shape, grey.shape, rgb.dtype) == ((3, 4, 3), (3, 4, 1), np.uint8)
    assert rgb.flags.writeable and read_image(path, None).shape == (3, 4, own_channels)
    np.testing.assert_allclose(rgb, np.broadcast_to(colour, rgb.shape), atol=1)
    np.testing.assert_allclose(grey, np.dot(colour, [0.299, 0.587, 0.114]), atol=1)
    np.testing.assert_array_equal(read_image(path, dtype=np.uint16), rgb.astype(int) * 257)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "comment": "a"}])
@pytest.mark.parametrize("shape", [(21, 34), (21, 34, 3)])
def test_the_short_cut_for_jpeg_equals_pillow(shape, options, tmp_path, noise):
    Image.fromarray(noise(*shape)).save(path := tmp_path / "a.jpg", **options)
    assert jpeg.read_plain(path) is not None
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path, None), np.atleast_3d(image))
        np.testing.assert_array_equal(read_image(path, 1)[..., 0], image.convert("L"))
    content = path.read_bytes()
    for length in range(0, len(content) - 2, 37):
        path.write_bytes(content[:length])
        assert jpeg.read_plain(path) is None


def test_the_content_decides_the_format(tmp_path, noise):
    Image.fromarray(pixels := noise(4, 5, 3)).save(tmp_path / "a.jpg", "PNG")
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), pixels)


@pytest.mark.parametrize("kept", [0, 0.02, 0.6])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "gif"])
def test_a_truncated_file_is_named(suffix, kept, tmp_path, noise):
    Image.fromarray(noise(40, 40, 3)).save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"cut\.{suffix}: .*Replace or remove"):
        read_image(path)


@pytest.mark.parametrize("side", [13_000, 60_000])
@pytest.mark.parametrize("action", ["error", "ignore"])
def test_too_many_pixels_are_refused_from_the_header(side, action, tmp_path):
    write_png(tmp_path / "huge.png", side, side, 8, 0, [])
    with warnings.catch_warnings(action=action), pytest.raises(InputError, match="160,000,000"):
        read_image(tmp_path / "huge.png")


def test_other_refusals(tmp_path):
    Image.new("F", (2, 2), 900.0).save(tmp_path / "depth.tif")
    Image.new("L", (2, 2)).save(tmp_path / "program.png", "EPS")
    for name, cause in ("depth.tif", "900"), ("program.png", "none of JPEG"), ("no.png", "No such"):
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)
    with pytest.raises(InputError, match="1 for grey or 3"):
        read_image(tmp_path / "depth.tif", channels=4)
    with pytest.raises(InputError, match="uint8 or uint16"):
        read_image(tmp_path / "depth.tif", dtype=np.float32)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "shape, size", [((40, 90), (16, 16)), ((30, 20), (45, 24)), ((9, 7), (3, 6))]
)
def test_resize_and_crop_agrees_with_jax(shape, size, channels, noise):
    image = noise(*shape, channels)
    scale = max(np.divide(size, shape))
    height, width = (round(side * scale) for side in shape)
    scaled = jax.image.resize(image.astype(np.float32), (height, width, channels), "bilinear")
    top, left = (height - size[0]) // 2, (width - size[1]) // 2
    expected = np.asarray(scaled)[top : top + size[0], left : left + size[1]]
    np.testing.assert_allclose(resize_and_crop(image, size).astype(np.float32), expected, atol=1.1)
    assert resize_and_crop(image, shape) is image


def test_importing_loads_no_file_library():
    code = "import sys, eqtrain.data; print({'PIL', 'h5py', 'tyro', 'tqdm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "layout", [{"photometric": "separated"}, {"photometric": "rgb", "extrasamples": [1]}]
)
def test_16_bit_cmyk_and_premultiplied_alpha_give_the_same_picture_as_8_bits(layout, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    stored = np.random.default_rng(0).integers(0, 65536, (4, 5, 4), np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **layout)
    expected = read_image(path).astype(int) * 257
    np.testing.assert_array_equal(read_image(path, dtype=np.uint16), expected)
