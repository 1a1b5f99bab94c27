"""Image files as they come, and where their enlargements go."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

import eqtrain as et
from eqtrain.data import find_images, resize
from eqtrain.recipes.superres.upscaling import Upscaler

_BLEED = 6


def enlarge(
    upscaler: Upscaler,
    image: UInt8[np.ndarray, "h w channels"],
    size: tuple[int, int],
    progress: Callable[[float], Any],
) -> UInt8[np.ndarray, "height width channels"]:
    """`image`, grey or RGB and perhaps with alpha, at `size` and with the same channels."""
    colour, alpha = np.split(image, [1 if image.shape[-1] < 3 else 3], axis=-1)
    if alpha.size:
        colour = _bleed(colour, alpha > 0)
    result = upscaler(np.broadcast_to(colour, (*image.shape[:2], 3)), size, progress)
    if colour.shape[-1] == 1:
        result = result.mean(-1, keepdims=True)
    result *= 255
    # Unlike the model, interpolation leaves what is opaque exactly opaque.
    alphas = [resize(alpha, size, "bicubic")] if alpha.size else []
    return np.concatenate([result.round(out=result).astype(np.uint8), *alphas], axis=-1)


def _bleed(colour: UInt8[np.ndarray, "h w c"], is_seen: np.ndarray) -> UInt8[np.ndarray, "h w c"]:
    """Spreads colours a few pixels into what is transparent, which would otherwise tint edges."""
    colour, is_seen = colour.copy(), is_seen[..., 0].copy()
    for turn in list(range(4)) * _BLEED:
        values, known = np.rot90(colour, turn), np.rot90(is_seen, turn)
        fresh = known[:-1] & ~known[1:]
        values[1:][fresh], known[1:][fresh] = values[:-1][fresh], True
    return colour


def destinations(images: Path, output: Path) -> dict[Path, Path]:
    """Each input with its output. None takes the place of an input, or of another output."""
    if images.is_file():
        is_folder = output.is_dir() or not output.suffix
        jobs = {images: output / f"{images.stem}.png" if is_folder else output}
    elif names := images.is_dir() and find_images(images):
        stems = [name.rpartition(".")[0] for name in names]
        if len({stem.casefold() for stem in stems}) < len(stems):  # As for a.jpg beside a.png.
            stems = names
        jobs = {images / a: output / f"{b}.png" for a, b in zip(names, stems, strict=True)}
    else:
        raise et.InputError(f"There are no images at {images}. Check the path.")
    inputs = {_identity(path) for path in jobs}
    for path in filter(Path.exists, jobs.values()):
        if _identity(path) in inputs:
            raise et.InputError(f"The output {path} is also an input. Choose another --output.")
    return jobs


def _identity(path: Path) -> tuple[int, int]:
    """What two names of one file share, even through links or in another letter case."""
    status = path.stat()
    return status.st_dev, status.st_ino
