"""Finding, among images that have been read, those that are the same or only saved differently."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from eqtrain.data.images.dataset import ImageSource

_SIDE, _BANDS, _BITS, _NEIGHBOURS, _ROWS_AT_ONCE = 16, 8, 16, 8, 2**14
_MOST_DIFFERENCE = 0.08
"""Between two thumbnails, as a share of their contrast. Saving or scaling again stays below it."""


class Seen(NamedTuple):
    split: str
    row: int
    size: tuple[int, ...]
    checksum: bytes
    thumbnail: bytes


def see(split: str, row: int, image: UInt8[np.ndarray, "height width channels"]) -> Seen:
    # The height is hashed too, so that the same bytes in another shape are another image.
    checksum = hashlib.blake2b(image.tobytes(), digest_size=16, person=b"%d" % len(image)).digest()
    picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).convert("L")
    thumbnail = picture.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes()
    return Seen(split, row, image.shape[:2], checksum, thumbnail)


def describe_repeats(sources: Mapping[str, ImageSource], seen: Sequence[Seen]) -> list[str]:
    """A line for each image that is in two splits, or that has two labels."""

    def name(image: Seen) -> str:
        return sources[image.split].name(image.row)

    def label(image: Seen) -> str | None:
        source = sources[image.split]
        labels = source.labels
        return None if labels is None else (source.classes or ())[int(labels[image.row])]

    firsts: dict[bytes, Seen] = {}
    lines = []
    for image in seen:
        first = firsts.setdefault(image.checksum, image)
        labels = label(image), label(first)
        if None not in labels and labels[0] != labels[1]:
            lines.append(
                f"{name(image)} is the same as {name(first)}, but has the label {labels[0]!r} "
                f"and not {labels[1]!r}."
            )
        elif first.split != image.split:
            lines.append(f"{name(image)} is the same as {name(first)}.")
    distinct = list(firsts.values())
    if len(sources) > 1 and distinct:
        small = np.frombuffer(b"".join(x.thumbnail for x in distinct), np.uint8)
        splits = np.unique([x.split for x in distinct], return_inverse=True)[1]
        pairs = {b: a for a, b in sorted(_alike(small.reshape(len(distinct), -1), splits))}
        lines += [
            f"{name(distinct[b])} looks like a copy of {name(distinct[a])}."
            for b, a in pairs.items()
        ]
    return lines


def _alike(
    small: UInt8[np.ndarray, "images pixels"], splits: Int[np.ndarray, " images"]
) -> Iterator[tuple[int, int]]:
    """Pairs across splits. Random planes sort them, so that few are compared (Charikar, 2002)."""
    rng, centre = np.random.default_rng(0), small.mean(0, np.float32)
    starts = range(0, len(small), _ROWS_AT_ONCE)
    for _ in range(_BANDS):
        planes = rng.standard_normal((small.shape[1], _BITS), np.float32)
        sides = np.concatenate([(small[x : x + _ROWS_AT_ONCE] - centre) @ planes for x in starts])
        keys = (sides > 0) @ 2 ** np.arange(_BITS)
        order = np.lexsort((sides[:, 0], keys))
        for distance in range(1, _NEIGHBOURS + 1):
            pairs = np.sort([order[:-distance], order[distance:]], 0)
            a, b = pairs[
                :, (keys[pairs[0]] == keys[pairs[1]]) & (splits[pairs[0]] != splits[pairs[1]])
            ]
            difference = np.sqrt(((small[a].astype(np.float32) - small[b]) ** 2).mean(1))
            is_copy = difference < _MOST_DIFFERENCE * small[a].std(1)
            yield from zip(a[is_copy].tolist(), b[is_copy].tolist(), strict=True)
