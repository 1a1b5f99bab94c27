"""Arrays as pictures to look at."""

import math
from typing import TypeAlias

import numpy as np
from jaxtyping import Shaped, UInt8

from eqtrain._base import files
from eqtrain._base.errors import InputError
from eqtrain._base.paths import as_path
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import AnyArray, PathLike

Image: TypeAlias = Shaped[AnyArray, "height width *channels"]
Pixels: TypeAlias = UInt8[np.ndarray, "_height _width _channels"]


def as_pixels(image: Image) -> Pixels:
    """`image` as uint8 with a channel axis. Floats are taken to lie in [0, 1], and rounded."""
    pixels = np.asarray(image)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 2, 3, 4):
        raise InputError(
            f"An image is (height, width) or (height, width, 1 to 4), not {np.shape(image)}. "
            "Move the channels to the end, or tile several images with `image_grid`."
        )
    if pixels.dtype.kind not in "iu":
        pixels = np.rint(255 * np.nan_to_num(pixels.astype(np.float32)).clip(0, 1))
    return pixels.clip(0, 255).astype(np.uint8)


@typechecked
def image_grid(
    images: Shaped[AnyArray, "count height width *channels"],
    columns: int | None = None,
    *,
    min_height: int = 32,
) -> Pixels:
    """Tiles `images`, uint8 or in [0, 1], row by row. Tiny ones are enlarged to `min_height`.

    >>> image_grid(np.zeros((6, 8, 8)), columns=3, min_height=16).shape
    (38, 56, 1)
    """
    gap = 2
    zoom = max(1, math.ceil(min_height / images.shape[1]))
    tiles = np.stack([as_pixels(image) for image in np.asarray(images)])
    tiles = tiles.repeat(zoom, 1).repeat(zoom, 2)
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    padding = (0, -len(tiles) % columns), (gap, 0), (gap, 0), (0, 0)
    tiles = np.pad(tiles, padding, constant_values=128)
    _, height, width, channels = tiles.shape
    rows = tiles.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    grid = rows.reshape(-1, columns * width, channels)
    return np.pad(grid, ((0, gap), (0, gap), (0, 0)), constant_values=128)


@typechecked
def save_image(path: PathLike, image: Image) -> None:
    """Writes `image`, uint8 or in [0, 1], in the format that the suffix of `path` names."""
    import PIL.Image

    path, pixels = as_path(path), as_pixels(image)
    format = PIL.Image.registered_extensions().get(path.suffix.lower())
    if format not in PIL.Image.SAVE:
        raise InputError(f"The name {path} gives no image format. End it in .png.")
    if format == "JPEG" and pixels.shape[-1] in (2, 4):
        raise InputError(f"The image has transparency, which {path} cannot hold. End it in .png.")
    with files.replacing(path) as scratch:
        PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(
            scratch, format
        )
