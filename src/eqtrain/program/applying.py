"""One pass of an image model over images: its outputs, or its backbone's features."""

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tqdm import tqdm

from eqtrain.data.images.dataset import ImageSource
from eqtrain.step.loss import Context
from eqtrain.vision.preprocessing import Preprocessing

Rows = Int[np.ndarray, " readable"]

_BATCHES_AT_ONCE = 32


def readable_outputs(
    predict: Callable[[ImageSource], Any], images: ImageSource, batch_size: int
) -> tuple[Rows, Any]:
    """The rows of the images that could be read, and what `predict` gives for those."""
    rows, whole = np.arange(len(images)), images
    if len(images) > batch_size and len(images) % batch_size:
        # A smaller last batch would be compiled by itself, which takes longer than filling it.
        whole = images.select(np.resize(rows, math.ceil(len(rows) / batch_size) * batch_size))
    outputs = predict(whole)
    if images.replaced:
        rows = np.flatnonzero([images.name(row) not in images.replaced for row in rows.tolist()])
    return rows, jax.tree.map(lambda x: x[rows], outputs)


@functools.cache
def features_fn(preprocessing: Preprocessing) -> Callable[..., Float[Array, "batch features"]]:
    def features(model: Any, batch: Any, key: Any, state: Any, *, context: Context) -> Array:
        inputs = context.cast(preprocessing.normalize(batch["image"]))
        return jax.vmap(lambda x: model.backbone(x, state)[0])(inputs).astype(jnp.float32)

    return features


def gather_features(
    apply: Callable[[ImageSource], tuple[Rows, np.ndarray]],
    sources: Sequence[ImageSource],
    width: int,
    batch_size: int,
    *,
    quiet: bool,
) -> tuple[list[ImageSource], Float[np.ndarray, "images width"]]:
    """The readable images of each source, and all their features, which lie in a scratch file."""
    total, readable = sum(map(len, sources)), []
    bar = tqdm(total=total, unit="image", leave=False, disable=quiet or None)
    with bar, tempfile.TemporaryFile() as file:
        for images in sources:
            kept, at_once = [], _BATCHES_AT_ONCE * batch_size
            for start in range(0, len(images), at_once):
                count = min(at_once, len(images) - start)
                # A short last part is filled up, so that all batches have one shape.
                rows = (start + np.arange(max(count, min(batch_size, total)))) % len(images)
                found, values = apply(images.select(rows))
                file.write(values[found < count].tobytes())
                kept.append(start + found[found < count])
                bar.update(count)
            rows = np.concatenate(kept)
            readable.append(images if len(rows) == len(images) else images.select(rows))
        file.flush()
        return readable, np.memmap(file, np.float32, "r+").reshape(-1, width)


def is_random(backbone: Any) -> bool:
    def is_dropout(node: Any) -> bool:
        return isinstance(node, eqx.nn.Dropout)

    return any(is_dropout(x) and x.p > 0 for x in jax.tree.leaves(backbone, is_leaf=is_dropout))
