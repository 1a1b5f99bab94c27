"""Files of latents, and the names of the images that are decoded from them."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
from jaxtyping import Float

import eqtrain as et
from eqtrain import kit
from eqtrain.data import read_arrays

_LONGEST_STEM = 60  # A file's name may have 255 bytes, and a character takes up to four.


def write_latents(
    path: Path,
    names: Sequence[str],
    mean: Float[np.ndarray, "count *latent"],
    log_std: Float[np.ndarray, "count *latent"],
) -> None:
    with kit.replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, name=np.array(names), mean=mean, log_std=log_std)


def read_latents(
    path: Path, shape: tuple[int, ...]
) -> tuple[list[str], Float[np.ndarray, "count *latent"]]:
    """The names and the latents of this `shape` in a file. Without names, they are empty."""
    arrays = read_arrays(path)
    names = arrays.pop("name", None)
    if "mean" not in arrays and len(arrays) != 1:
        raise et.InputError(
            f"{path} has the arrays {sorted(arrays)}. Call the one with the latents 'mean'."
        )
    stored = arrays["mean" if "mean" in arrays else min(arrays)]
    if stored.shape[1:] != shape or stored.dtype.kind not in "fiu" or not len(stored):
        raise et.InputError(
            f"{path} holds {stored.dtype.name}{list(stored.shape)}, but this model decodes one or "
            f"more rows of numbers, each of the shape {list(shape)}. Is it from another run?"
        )
    latents = stored[:].astype(np.float32)
    if not (is_finite := np.isfinite(latents).reshape(len(latents), -1).all(1)).all():
        raise et.InputError(f"Row {is_finite.argmin()} of {path} has NaN or infinity. Remove it.")
    if names is None:
        return [""] * len(latents), latents
    if names.shape != latents.shape[:1]:
        raise et.InputError(
            f"{path} has {len(latents):,} latents, but its names have the shape {names.shape}. "
            "Give each latent one name, or leave the names out."
        )
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in names[:]]
    return texts, latents


def file_name(row: int, name: str) -> str:
    """`0007_cat.png` for row 7 and `photos/cat.jpg`.

    The number keeps equal names apart, and no name can lead out of the output folder.
    """
    stem = re.sub(r"[^\w.-]+", "-", PureWindowsPath(name).stem)[:_LONGEST_STEM]  # Either slash.
    return f"{row:04}_{stem}.png" if stem else f"{row:04}.png"
