"""Grids of TIFF, PNG and JPEG 2000 files, each with the picture that it holds, from 0 to 1."""

import io
import itertools
import struct

import imagecodecs
import numpy as np
import png
import tifffile

SHAPE = (19, 21)
TIFF_DEPTHS = [("u1", n) for n in (1, 2, 4, 8)] + [("u2", n) for n in (10, 12, 14, 16)]
TIFF_DEPTHS += [(kind, 8 * int(kind[1])) for kind in ("i1", "i2", "i4", "u4", "f2", "f4", "f8")]
TIFF_COLOURS = {"minisblack": 1, "miniswhite": 1, "palette": 1, "rgb": 3, "separated": 4}


def ramp(bands, white):
    """Noise that reaches both 0 and `white`."""
    values = np.random.default_rng(0).integers(0, white, (*SHAPE, bands), endpoint=True)
    values[0, 0], values[0, 1] = 0, white
    return values


def over_white(colour, alpha):
    return colour * alpha + 1 - alpha


def tiff_grid(compressions=(None, "zlib"), tiles=(None,)):
    for (kind, bits), photometric, extra, planar, order, compression, tile in itertools.product(
        TIFF_DEPTHS,
        TIFF_COLOURS,
        (None, "unassalpha", "assocalpha", "unspecified"),
        ("contig", "separate"),
        "<>",
        compressions,
        tiles,
    ):
        colours, is_packed = TIFF_COLOURS[photometric], bits != 8 * int(kind[1])
        bands = colours + bool(extra)
        if (
            (photometric == "palette" and (extra or kind not in ("u1", "u2")))
            or (extra == "unspecified" and colours == 1)
            or (is_packed and compression)  # tifffile cannot write these.
            or (bits == 1 and (bands > 1 or photometric == "palette"))
        ):
            continue
        white = 1024 if kind[0] == "f" else 2 ** min(bits, 16) - 1
        stored = ramp(bands, min(white, np.iinfo(kind).max) if kind[0] == "i" else white)
        alpha = stored[..., -1:] / white if extra and "alpha" in extra else np.ones((*SHAPE, 1))
        if extra == "assocalpha":
            stored[..., :-1] = stored[..., :-1] * alpha
        picture = stored[..., :colours] / white
        if extra == "assocalpha":
            picture = picture / np.where(alpha > 0, alpha, 1)
        options = {"bitspersample": bits} if is_packed and bits > 1 else {}
        if photometric == "palette":
            table = np.random.default_rng(1).integers(0, 65536, (3, 256 ** int(kind[1])), np.uint16)
            picture, options["colormap"] = table.T[stored[..., 0]] / 65535, table
        elif photometric == "miniswhite":
            picture = 1 - picture
        elif photometric == "separated":
            picture = (1 - picture[..., :3]) * (1 - picture[..., 3:])
        stored = (stored / white if kind[0] == "f" else stored).astype(bool if bits == 1 else kind)
        if is_packed and order == ">":  # tifffile swaps the bytes before it packs the bits.
            stored = stored.byteswap()
        if bands == 1:
            stored = stored[..., 0]
        else:
            stored = np.moveaxis(stored, -1, 0) if planar == "separate" else stored
            options |= {"planarconfig": planar, "extrasamples": [extra] if extra else None}
        options |= {"byteorder": order, "compression": compression, "tile": tile}
        tifffile.imwrite(file := io.BytesIO(), stored, photometric=photometric, **options)
        name = f"tiff {kind} {bits} {photometric} {extra} {planar} {order} {compression} {tile}"
        data = file.getvalue()
        if bands == 1 and planar == "separate":
            # tifffile writes no such tag for one band, as others do, so it takes another's place.
            unit, planes = (
                struct.pack(f"{order}HHIH", tag, 3, 1, x) for tag, x in [(296, 1), (284, 2)]
            )
            assert unit in data
            data = data.replace(unit, planes, 1)
        yield name, data, over_white(picture, alpha)


def png_grid():
    for bits, bands, interlace, keyed in itertools.product(
        (1, 2, 4, 8, 16), (1, 2, 3, 4), (False, True), (False, True)
    ):
        has_alpha = bands in (2, 4)
        if (bits < 8 and bands > 1) or (keyed and has_alpha):
            continue
        stored = ramp(bands, 2**bits - 1)
        picture, key = stored / (2**bits - 1), stored[1, 1]
        if has_alpha:
            picture = over_white(picture[..., :-1], picture[..., -1:])
        if keyed:
            picture[(stored == key).all(-1)] = 1
        png.Writer(
            *SHAPE[::-1],
            greyscale=bands < 3,
            alpha=has_alpha,
            bitdepth=bits,
            interlace=interlace,
            transparent=tuple(key.tolist()) if keyed else None,
        ).write(file := io.BytesIO(), stored.reshape(SHAPE[0], -1).tolist())
        yield f"png {bits} {bands} {interlace} {keyed}", file.getvalue(), picture


def jpeg2000_grid():
    for bits, bands, signed, container in itertools.product(
        (1, 4, 7, 8, 9, 10, 12, 15, 16, 20), (1, 2, 3, 4), (False, True), ("jp2", "j2k")
    ):
        stored = ramp(bands, 2**bits - 1)
        picture = stored / (2**bits - 1)
        if bands in (2, 4):
            picture = over_white(picture[..., :-1], picture[..., -1:])
        kind = f"{'i' if signed else 'u'}{1 if bits <= 8 else 2 if bits <= 16 else 4}"
        data = imagecodecs.jpeg2k_encode(
            (stored - signed * 2 ** (bits - 1)).astype(kind),
            codecformat=container,
            colorspace=imagecodecs.JPEG2K.CLRSPC["GRAY" if bands < 3 else "SRGB"],
            bitspersample=bits,
            reversible=True,
            planar=False,
        )
        yield f"jpeg2000 {bits} {bands} {signed} {container}", bytes(data), picture
