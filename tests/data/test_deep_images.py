import io
import itertools
import json
import sys

import numpy as np
import pytest
from PIL import Image

from eqtrain import EqtrainWarning, InputError
from eqtrain.data import commands, open_images, read_image
from eqtrain.data.formats import decoding
from eqtrain.data.options import Options
from eqtrain.data.source import digest
from tests.data.test_decoding import STORED

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")
deep_files = pytest.importorskip("tests.data.deep_files")

RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32)


def uninstall_extras(monkeypatch):
    for name in "tifffile", "imagecodecs":
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture(scope="module")
def grid():
    return [*deep_files.tiff_grid(), *deep_files.png_grid(), *deep_files.jpeg2000_grid()]


def assert_shows(data, name, picture):
    # Pillow cuts colour and alpha to 8 bits before it divides by the one and multiplies again.
    tolerance = 3 if "assocalpha" in name else 2
    image = decoding.decode(name, data)
    assert image.shape == picture.shape and abs(image - 255 * picture).max() < tolerance, name
    assert decoding.is_grey(name, data) == (picture.shape[-1] == 1), name


def test_every_layout_gives_its_picture(grid):
    for name, data, picture in grid:
        assert_shows(data, name, picture)


@pytest.mark.slow
def test_so_does_every_tiled_one():
    for name, data, picture in deep_files.tiff_grid((None, "lzw", "zstd"), [(16, 16)]):
        assert_shows(data, name, picture)


def test_a_bare_install_reads_it_right_or_names_the_extra(grid, monkeypatch):
    uninstall_extras(monkeypatch)
    refused = set()
    for name, data, picture in grid:
        try:
            assert_shows(data, name, picture)
        except InputError as error:
            assert name in str(error) and "eqtrain[images]" in str(error)
            assert not isinstance(error, decoding.UnreadableImage)
            refused.add(name)
    usual = ("png", "jpeg2000 8", "jpeg2000 12 1", "tiff u1 8 rgb None", "tiff u2 16 rgb None con")
    usual += ("tiff u2 12 minisblack None contig <", "tiff u2 16 minisblack None con")
    assert not [name for name in refused if name.startswith(usual)]


def test_uint16_keeps_every_bit(grid, tmp_path):
    for name, data, picture in grid:
        is_deep = name.startswith(("tiff u2 1", "png 16", "jpeg2000 12", "jpeg2000 16"))
        if is_deep and not any(x in name for x in (" assocalpha", "separated")):
            (tmp_path / "a").write_bytes(data)
            image = read_image(tmp_path / "a", None, dtype=np.uint16)
            assert abs(image - 65535 * picture).max() < 2, name


@pytest.mark.parametrize(
    "options",
    [
        {"bigtiff": True, "byteorder": ">"},
        {"bigtiff": True},
        {"compression": "webp", "compressionargs": {"lossless": True}},
        {"compression": "jpeg2000", "compressionargs": {"reversible": True}},
        {"compression": "jpeg", "compressionargs": {"level": 100}},
        {
            "compression": "jpeg",
            "compressionargs": {"level": 100},
            "bigtiff": True,
            "byteorder": ">",
        },
        *({"compression": name} for name in ("png", "lerc", "lzma", "zstd", "packbits", "jpegxl")),
        {"compression": "lzw", "predictor": True},
    ],
    ids=str,
)
def test_compressions_and_bigtiff(options, tmp_path):
    picture = np.full((16, 16, 3), (200, 30, 90), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", picture, photometric="rgb", **options)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif").astype(int), picture, atol=2)


@pytest.mark.parametrize("layout", [*itertools.product(("contig", "separate"), (None, "zlib"))])
def test_ycbcr(layout, tmp_path, noise):
    picture = noise(6, 8, 3)
    stored = np.array(Image.fromarray(picture).convert("YCbCr"))
    stored = np.moveaxis(stored, -1, 0) if layout[0] == "separate" else stored
    options = {"planarconfig": layout[0], "compression": layout[1], "subsampling": (1, 1)}
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="ycbcr", **options)
    np.testing.assert_allclose(read_image(tmp_path / "a.tif").astype(int), picture, atol=3)


@pytest.mark.parametrize("orientation", STORED)
def test_unusual_files_load_upright(orientation, tmp_path):
    upright = np.arange(6).reshape(2, 3) * 51
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "a.tif", STORED[orientation](upright) / 255, extratags=tags)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", 1)[..., 0], upright)


def test_deep_jpeg_volumes_and_missing_tiles(tmp_path):
    def read(stored, **options):
        tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", **options)
        return read_image(tmp_path / "a.tif", 1)[..., 0].astype(int)

    lossy = read(RAMP * 4, compression="jpeg", bitspersample=12, compressionargs={"level": 100})
    np.testing.assert_allclose(lossy, RAMP / 1023 * 255, atol=1)
    assert (read(np.stack([RAMP * 0, RAMP * 64]), volumetric=True) == 0).all()
    tiles = iter([np.full((16, 16), 9, np.uint8), None])
    sparse = read(tiles, shape=(16, 32), dtype="u1", tile=(16, 16))
    assert (sparse[:, :16] == 9).all() and (sparse[:, 16:] == 0).all()


@pytest.mark.parametrize("space", ["CMYK", "SYCC"])
def test_colour_spaces_of_deep_jpeg_2000(space):
    stored = {"CMYK": (0, 4095, 4095, 1638), "SYCC": (1224, 1357, 4095)}[space]
    options = {"colorspace": imagecodecs.JPEG2K.CLRSPC[space], "bitspersample": 12, "mct": False}
    data = imagecodecs.jpeg2k_encode(np.full((8, 8, len(stored)), stored, np.uint16), **options)
    red = 153 if space == "CMYK" else 255
    np.testing.assert_allclose(decoding.decode("a", bytes(data), 3)[0, 0], [red, 0, 0], atol=1)


def test_a_large_scan_is_scaled_like_a_small_one(tmp_path):
    Image.fromarray(stored := np.tile(RAMP, (9, 9))).save(tmp_path / "a.png")
    image = read_image(tmp_path / "a.png", 1, pixel_range=(10, 1023))[..., 0]
    np.testing.assert_array_equal(image, ((stored - 10.0) / 1013 * 255).round().clip(0))
    in_memory = decoding.to_array(Image.fromarray(stored), 1, pixel_range=(10, 1023))
    np.testing.assert_array_equal(in_memory[..., 0], image)


def test_alpha_can_be_kept(tmp_path, noise):
    stored = noise(4, 5, 4)
    tifffile.imwrite(tmp_path / "a.tif", stored / 255, photometric="rgb", extrasamples=[2])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", keep_alpha=True), stored)


@pytest.mark.parametrize(
    "stored, options, cause",
    [
        (np.ones((8, 8, 13), "u2"), {"planarconfig": "contig"}, "13 bands"),
        (np.ones((3, 8, 8), "u1"), {"planarconfig": "separate"}, "3 bands"),
        (np.ones((2, 8, 8), "f4"), {"planarconfig": "separate"}, "2 bands"),
        (np.ones((8, 8), "c8"), {}, "COMPLEX"),
        (np.ones((8, 8), "u2"), {"photometric": "cfa"}, "CFA"),
        (np.ones((8, 8, 3), "u2"), {"photometric": "cielab"}, "CIELAB"),
        (np.full((8, 8), np.nan), {}, "NaN"),
        (np.full((8, 8), -5, "i1"), {}, "-5.*pixel_range"),
        (np.full((8, 8), -1000, "i2"), {}, "-1000.*pixel_range"),
        (np.full((8, 8), 70000, "u4"), {}, "70000.*pixel_range"),
    ],
)
def test_valid_files_are_refused_for_their_true_reason(stored, options, cause, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **{"photometric": "minisblack"} | options)
    with pytest.raises(InputError, match=rf"a\.tif: .*{cause}") as refusal:
        read_image(tmp_path / "a.tif")
    assert "it is damaged" not in str(refusal.value)


def test_so_are_other_formats():
    bands = imagecodecs.jpeg2k_encode(np.ones((8, 8, 5), np.uint8), planar=False)
    deep = imagecodecs.jpeg8_encode(RAMP, bitspersample=12)
    for data, cause in (bands, "5 bands"), (deep, "12-bit"):
        with pytest.raises(InputError, match=cause):
            decoding.decode("a", bytes(data))


@pytest.mark.parametrize("kept", [0.002, 0.02, 0.6])
def test_truncated_files_are_unreadable(kept, noise):
    tifffile.imwrite(file := io.BytesIO(), noise(40, 40) / 255)
    for data in file.getvalue(), imagecodecs.jpeg2k_encode(noise(40, 40, 3) * np.uint16(257)):
        with pytest.raises(decoding.UnreadableImage, match="Replace or remove"):
            decoding.decode("a", bytes(data[: int(kept * len(data))]))


@pytest.mark.parametrize("tags", [("ImageWidth", "ImageLength"), ("TileWidth", "TileLength")])
def test_the_limit_on_size_holds(tags, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((16, 16)), tile=(16, 16), compression="zlib")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in tags:
            tiff.pages.first.tags[tag].overwrite(16_000)
    with pytest.raises(InputError, match="160,000,000"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("encode", ["png_encode", "tiff_encode", "jpeg2k_encode"])
def test_pixel_range_applies_to_files(encode, bands, tmp_path):
    stored = np.dstack([RAMP, RAMP.T, RAMP[::-1]][:bands])
    (tmp_path / "a.png").write_bytes(getattr(imagecodecs, encode)(stored.squeeze()))
    image = open_images(tmp_path, pixel_range=(0, 1023)).train[0]["image"]
    np.testing.assert_array_equal(image, (stored / 1023 * 255).round())
    with pytest.raises(InputError, match=r"a\.png.*0 to 1023.*0 to 511.*pixel_range"):
        open_images(tmp_path, pixel_range=(0, 511)).train[0]


@pytest.mark.parametrize("kind, low", [("i2", -500), ("u4", 3 * 10**9), ("f4", -7.5), ("f8", 9)])
def test_pixel_range_is_in_the_units_of_the_file(kind, low, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", (RAMP.astype(float) + low).astype(kind))
    image = read_image(tmp_path / "a.tif", 1, pixel_range=(low, low + 1023))
    np.testing.assert_array_equal(image[..., 0], (RAMP / 1023 * 255).round())


def test_pixel_range_and_files_of_8_bits(tmp_path):
    Image.fromarray(stored := np.array([[0, 20, 100]], np.uint8)).save(path := tmp_path / "a.png")
    assert read_image(path, 1, pixel_range=(0, 100)).ravel().tolist() == [0, 51, 255]
    for other in (0, 4095), (0, 1), (-200, 200):
        with pytest.warns(EqtrainWarning, match="read as 0 to 255"):
            np.testing.assert_array_equal(read_image(path, 1, pixel_range=other)[..., 0], stored)


def test_the_fingerprint_changes_only_with_the_pixels(tmp_path):
    def is_as_released(**options):
        paths = sorted(tmp_path.iterdir())
        files = digest("\n".join(x.name for x in paths), *(x.read_bytes() for x in paths))
        return open_images(tmp_path, **options).train.fingerprint == digest(files, 1, None, None)

    tifffile.imwrite(tmp_path / "a.tif", RAMP)
    assert is_as_released(pixel_range=(0, 65535))
    assert not is_as_released(pixel_range=(0, 1023))
    tifffile.imwrite(tmp_path / "b.tif", RAMP, photometric="miniswhite")
    assert not is_as_released(pixel_range=(0, 65535))


def problems(path, capsys, **options):
    commands.inspect(path, json=True, reading=Options(**options))
    return json.loads(capsys.readouterr().out)["problems"]


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_inspect_notices_unused_bits(bits, tmp_path, capsys, noise):
    (folder := tmp_path / "images").mkdir()
    stored = RAMP << bits - 10
    Image.fromarray(stored).save(folder / "a.png")
    Image.fromarray(noise(8, 8)).save(folder / "b.png")
    np.save(tmp_path / "x.npy", np.stack([stored] * 5))
    for path in folder, tmp_path / "x.npy":
        (problem,) = problems(path, capsys)
        assert f"pixel_range to black and white, such as (0, {2**bits - 1})" in problem
        with pytest.raises(InputError, match="nearly one shade"):
            open_images(path)
    (folder / "b.png").unlink()
    assert not problems(folder, capsys, pixel_range=(0, 2**bits - 1))
    Image.fromarray(RAMP << 6).save(folder / "c.png")
    assert not problems(folder, capsys)


def test_inspect_leaves_dark_images_of_8_bits_alone(tmp_path, capsys, noise):
    Image.fromarray(noise(8, 8) // 64).save(tmp_path / "a.png")
    assert not problems(tmp_path, capsys)
