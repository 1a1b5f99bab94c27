"""Telling which examples show the same image, without reading any."""

import itertools
import os
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int, Int64

from eqtrain._base.errors import abridge, warn
from eqtrain.data.combining import Concatenation, Subset
from eqtrain.data.images.dataset import ImageSource, _Resized
from eqtrain.data.images.folders import ImageFiles
from eqtrain.data.images.packed import PackedImages
from eqtrain.data.source import Source


def image_keys(source: Source) -> Int64[np.ndarray, " size"]:
    """A number for each example, equal for those of one image. It holds only in this process."""
    if isinstance(source, ImageSource | _Resized):
        return image_keys(source._pixels)
    if isinstance(source, Subset):
        return image_keys(source.source)[source.indices]
    if isinstance(source, Concatenation):
        return np.concatenate([image_keys(part) for part in source.parts])
    if isinstance(source, ImageFiles):
        root = os.path.realpath(source._root)
        keys = (os.path.normpath(os.path.join(root, name)) for name in source._names)  # noqa: PTH118
    elif isinstance(source, PackedImages):
        keys = ((id(source), name) for name in source._names[:].tolist())
    else:
        return np.arange(len(source)) + hash(str(id(source))) // 2
    return np.fromiter(map(hash, keys), np.int64, len(source))


def join_groups(
    groups: Int[np.ndarray, " size"], keys: Int64[np.ndarray, " size"]
) -> Int[np.ndarray, " size"]:
    """The numbers `groups`, where those that share an image have become the lowest of them."""
    order = np.argsort(keys, kind="stable")
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    parent = list(range(groups.max() + 1))

    def root(group: int) -> int:
        while parent[group] != group:
            parent[group] = parent[parent[group]]
            group = parent[group]
        return group

    for pair in zip(*(groups[x[is_repeat]].tolist() for x in (order[1:], order[:-1])), strict=True):
        low, high = sorted(map(root, pair))
        parent[high] = low
    return np.array([root(x) for x in range(len(parent))])[groups] if is_repeat.any() else groups


def warn_of_shared_images(sources: Mapping[str, ImageSource]) -> None:
    """Warns if an image is in several splits, which flatters validation."""
    for a, b in itertools.combinations(sources, 2):
        shared = np.flatnonzero(np.isin(image_keys(sources[b]), image_keys(sources[a])))
        if len(shared) > 0:
            names = abridge(map(sources[b].name, shared[:3].tolist()))
            warn(f"{len(shared):,} of the {b} images are also {a} images, such as {names}.")
