"""Collating: stacking several examples into one batch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch


def stack(examples: Sequence[PyTree], name: Callable[[int], str]) -> Batch:
    """Stacks `examples` leaf by leaf. Error messages call the example in a row `name(row)`."""

    def stack_leaves(*rows: Any) -> np.ndarray:
        modes = [getattr(row, "mode", "") for row in rows] if is_pillow_image(rows[0]) else []
        if "P" in modes:
            raise InputError(
                f"{name(modes.index('P'))} has a palette image, which may be a mask or a picture. "
                "In the Loader's transform, take np.asarray(image) for a mask's indices, or "
                'image.convert("RGB") for the colours.'
            )
        batch = np.array([_leaf_to_array(row) for row in rows])
        if batch.dtype == object and any(row is None for row in rows):
            raise ValueError("Some examples lack a value.")
        return batch

    try:
        return jax.tree.map(stack_leaves, *examples, is_leaf=is_list_of_numbers)
    except InputError:
        raise
    except ValueError:
        shapes = [_shapes(example) for example in examples]
        for row, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise InputError(
                    f"One batch cannot hold both {name(0)} and {name(row)}: their shapes are "
                    f"{shapes[0]} and {shape}. Crop, resize or pad them in the loader's transform, "
                    "or in its `collate`."
                ) from None
        raise


def is_pillow_image(value: Any) -> bool:
    """Whether `value` is a Pillow image. It cannot be unless something has imported Pillow."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_list_of_numbers(node: Any) -> bool:
    """Whether `node` is a list of numbers, perhaps nested, which counts as one array.

    Hugging Face gives arrays as such lists, and JAX would treat each number as a leaf.
    """
    if not isinstance(node, list):
        return False
    return not node or isinstance(node[0], int | float | np.number) or is_list_of_numbers(node[0])


def _leaf_to_array(leaf: Any) -> np.ndarray:
    if not is_pillow_image(leaf):
        return np.asarray(leaf)
    # Imported here, so that a loader of plain arrays needs no image reader.
    from PIL import ImageOps

    from eqtrain.data.formats.decoding import to_array

    if leaf.mode.startswith(("I", "F")):  # These may be labels or depths, and so are not scaled.
        values = np.asarray(ImageOps.exif_transpose(leaf))
        return values.astype(values.dtype.newbyteorder("="))[..., None]
    return to_array(leaf, channels=None)


def _shapes(example: PyTree) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(example, is_leaf=is_list_of_numbers)
    return {trees.dotted(path) or "example": _leaf_to_array(leaf).shape for path, leaf in leaves}
