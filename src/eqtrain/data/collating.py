"""Making one batch of several examples."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.data.formats.decoding import to_array


def stack(examples: Sequence[PyTree], name: Callable[[int], str]) -> Batch:
    """Stacks `examples` leaf by leaf. `name(row)` is what an error calls one of them."""
    try:
        return jax.tree.map(_stack_leaves, *examples, is_leaf=_is_vector)
    except ValueError:
        shapes = [_shapes(example) for example in examples]
        for row, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise InputError(
                    f"One batch cannot hold both {name(0)} and {name(row)}: their shapes are "
                    f"{shapes[0]} and {shape}. Crop, resize or pad them in the loader's transform."
                ) from None
        raise


def is_pillow_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, getattr(pillow, "Image", ()))


def _is_vector(node: Any) -> bool:
    """Hugging Face gives arrays as nested lists, which JAX would take apart number by number."""
    if not isinstance(node, list):
        return False
    return not node or isinstance(node[0], int | float | np.number) or _is_vector(node[0])


def _stack_leaves(*rows: Any) -> np.ndarray:
    if is_pillow_image(rows[0]):
        rows = tuple(to_array(image, channels=None) for image in rows)
    batch = np.array([np.asarray(row) for row in rows])
    if batch.dtype == object and any(row is None for row in rows):
        raise ValueError("Some examples lack a value.")
    return batch


def _shapes(example: PyTree) -> dict[str, Any]:
    def shape(leaf: Any) -> tuple[int, ...]:
        return to_array(leaf, channels=None).shape if is_pillow_image(leaf) else np.shape(leaf)

    leaves = jax.tree.leaves_with_path(example, is_leaf=_is_vector)
    return {trees.dotted(path) or "example": shape(leaf) for path, leaf in leaves}
