"""Mixing two examples: mixup (Zhang et al., 2017) and CutMix (Yun et al., 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqtrain._base.typecheck import typechecked
from eqtrain.vision.augment.edits import inside


@jax.custom_batching.custom_vmap
def partner(example: PyTree) -> PyTree:
    """Under `vmap`, the example half a batch away. Outside it, the example itself.

    Accumulation deals the examples out in turn, so it keeps these pairs while a microbatch is
    even. And unlike a permutation, a roll makes no device gather the whole batch.
    """
    return example


@partner.def_vmap
def _(size: int, batched: list[PyTree], batch: PyTree) -> tuple[PyTree, PyTree]:
    def roll(is_batched: bool, x: Any) -> Any:
        return jnp.roll(x, size // 2, axis=0) if is_batched else x

    return jax.tree.map(roll, batched[0], batch), batched[0]


@typechecked
def mixup(
    a: Float[Array, "h w c"], b: Float[Array, "h w c"], key: PRNGKeyArray, alpha: float = 0.2
) -> tuple[Float[Array, "h w c"], Float[Array, ""]]:
    """A blend of two images, and the share of `a` in it, which is drawn from Beta(alpha, alpha)."""
    share = jax.random.beta(key, alpha, alpha, dtype=jnp.float32)
    return share * a + (1 - share) * b, share


@typechecked
def cutmix(
    a: Float[Array, "h w c"], b: Float[Array, "h w c"], key: PRNGKeyArray
) -> tuple[Float[Array, "h w c"], Float[Array, ""]]:
    """`b` with a random box of `a`, and the share of the pixels that the box covers."""
    draws, size = jax.random.uniform(key, (3,)), np.array(a.shape[:2])
    centre, half = jnp.floor(draws[:2] * size), jnp.sqrt(draws[2]) * size / 2
    mask = inside(jnp.stack([centre - half, centre + half]), a.shape)[..., None]
    return jnp.where(mask, a, b), mask.mean(dtype=jnp.float32)
