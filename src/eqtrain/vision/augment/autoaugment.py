"""AutoAugment's policy for ImageNet (Cubuk et al., 2019, table 9)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from eqtrain.vision.augment import edits
from eqtrain.vision.augment.operations import IMAGENET, Given

POLICY = (
    (("posterize", 0.4, 8), ("rotate", 0.6, 9)),
    (("solarize", 0.6, 5), ("autocontrast", 0.6, 0)),
    (("equalize", 0.8, 0), ("equalize", 0.6, 0)),
    (("posterize", 0.6, 7), ("posterize", 0.6, 6)),
    (("equalize", 0.4, 0), ("solarize", 0.2, 4)),
    (("equalize", 0.4, 0), ("rotate", 0.8, 8)),
    (("solarize", 0.6, 3), ("equalize", 0.6, 0)),
    (("posterize", 0.8, 5), ("equalize", 1.0, 0)),
    (("rotate", 0.2, 3), ("solarize", 0.6, 8)),
    (("equalize", 0.6, 0), ("posterize", 0.4, 6)),
    (("rotate", 0.8, 8), ("color", 0.4, 0)),
    (("rotate", 0.4, 9), ("equalize", 0.6, 0)),
    (("equalize", 0.0, 0), ("equalize", 0.8, 0)),
    (("invert", 0.6, 0), ("equalize", 1.0, 0)),
    (("color", 0.6, 4), ("contrast", 1.0, 8)),
    (("rotate", 0.8, 8), ("color", 1.0, 2)),
    (("color", 0.8, 8), ("solarize", 0.8, 7)),
    (("sharpness", 0.4, 7), ("invert", 0.6, 0)),
    (("shear_x", 0.6, 5), ("equalize", 1.0, 0)),
    (("color", 0.4, 0), ("equalize", 0.6, 0)),
    (("equalize", 0.4, 0), ("solarize", 0.2, 4)),
    (("solarize", 0.6, 5), ("autocontrast", 0.6, 0)),
    (("invert", 0.6, 0), ("equalize", 1.0, 0)),
    (("color", 0.6, 4), ("contrast", 1.0, 8)),
    (("equalize", 0.8, 0), ("equalize", 0.6, 0)),
)
"""Each image gets one row: two operations, each with its probability and a magnitude up to 9.

An operation that has no magnitude has 0."""

_CHANGES = sorted({(name, magnitude) for row in POLICY for name, _, magnitude in row})
_INDICES = np.array([[_CHANGES.index((x[0], x[2])) for x in row] for row in POLICY], np.int32)
_CHANCES = np.array([[x[1] for x in row] for row in POLICY], np.float32)


def autoaugment(image: UInt8[Array, "h w c"], key: PRNGKeyArray) -> UInt8[Array, "h w c"]:
    row_key, chance_key, amount_key = jax.random.split(key, 3)
    row = jax.random.randint(row_key, (), 0, len(POLICY))
    applies = jax.random.uniform(chance_key, (2,), jnp.float32) < jnp.asarray(_CHANCES)[row]
    indices = jnp.where(applies, jnp.asarray(_INDICES)[row], len(_CHANGES))

    def layer(planes: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
        index, uniform = drawn
        counts = jax.vmap(edits.histogram)(planes)
        candidates = [
            IMAGENET[name](Given(image.shape[:2], counts, _strength(name, size, uniform), uniform))
            for name, size in _CHANGES
        ]
        edit = edits.choose(index, [*candidates, edits.Edit()])
        return edits.apply(edit, planes, fill=128, bilinear=False), None

    drawn = indices, jax.random.uniform(amount_key, (2, 4), jnp.float32)
    return jax.lax.scan(layer, image.transpose(2, 0, 1), drawn)[0].transpose(1, 2, 0)


def _strength(name: str, magnitude: int, uniform: Float[Array, " 4"]) -> float | Array:
    """From this paper's magnitude, for which 0 changes nothing, to RandAugment's scale."""
    share = magnitude / 9
    match name:
        case "posterize":
            return (8 - round(4 * share)) / 4
        case "solarize":
            return 1 - share
        case "color" | "contrast" | "sharpness":
            return (1 + jnp.where(uniform[0] < 0.5, -share, share)) / 2
    return share
