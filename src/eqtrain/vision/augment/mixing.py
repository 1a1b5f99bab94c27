"""Mixing two examples: mixup (Zhang et al., 2017) and CutMix (Yun et al., 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.augment.edits import box_mask


@in_either_mode
def partner(example: PyTree) -> PyTree:
    """Returns the example to mix with: under `vmap`, the one half a batch away.

    Use it to get the second image for `mixup` or `cutmix` in a loss on one example. Outside `vmap`,
    it returns `example` itself.

    The pairing is fixed, rather than a random permutation, for two reasons. Gradient accumulation
    assigns examples to microbatches in turn, so the pairs stay the same as long as a microbatch has
    an even size. And rolling a sharded batch makes no device gather all of it.

    >>> jax.vmap(et.vision.partner)(jnp.arange(4)).tolist()
    [2, 3, 0, 1]

    See also: `et.vision.mixup`, `et.vision.cutmix`, `et.per_example`.
    """
    with jax.named_scope("eqtrain.partner"):  # By this, a step refuses microbatches of an odd size.
        return _partner(example)


@in_either_mode
def is_in_first_half(example: Array) -> Bool[Array, ""]:
    """Under `vmap`, whether `example` is in the first half of the batch, or of a microbatch."""
    return _is_in_first_half(example)


@jax.custom_batching.custom_vmap
def _partner(example: PyTree) -> PyTree:
    return example


@_partner.def_vmap
def _partner_under_vmap(size: int, batched: list[PyTree], batch: PyTree) -> tuple[PyTree, PyTree]:
    """The batching rule of `partner`, which rolls every batched leaf by half the batch."""

    def roll(is_batched: bool, x: Any) -> Any:
        return jnp.roll(x, size // 2, axis=0) if is_batched else x

    return jax.tree.map(roll, batched[0], batch), batched[0]


@jax.custom_batching.custom_vmap
def _is_in_first_half(example: Array) -> Bool[Array, ""]:
    return jnp.array(True)


@_is_in_first_half.def_vmap
def _halves_under_vmap(size: int, *_: Any) -> tuple[Bool[Array, " batch"], bool]:
    return 2 * jnp.arange(size) < size, True


@typechecked
@in_either_mode
def mixup(
    a: Float[Array, "h w c"], b: Float[Array, "h w c"], key: PRNGKeyArray, alpha: float = 0.2
) -> tuple[Float[Array, "h w c"], Float[Array, ""]]:
    """Blends two images, and returns the blend and the weight of `a` in it.

    That weight is drawn from Beta(alpha, alpha). Blend the two labels with the same weight.

    >>> white, black = jnp.ones((8, 8, 3)), jnp.zeros((8, 8, 3))
    >>> blend, share = et.vision.mixup(white, black, jax.random.key(0))
    >>> np.allclose(blend, share)
    True

    See also: `et.vision.cutmix`, `et.vision.partner`, `et.vision.Augmentation`.
    """
    share = jax.random.beta(key, alpha, alpha, dtype=jnp.float32)
    return share * a + (1 - share) * b, share


@typechecked
@in_either_mode
def cutmix(
    a: Float[Array, "h w c"], b: Float[Array, "h w c"], key: PRNGKeyArray
) -> tuple[Float[Array, "h w c"], Float[Array, ""]]:
    """Pastes a random box of `a` into `b`, and returns the result and the share of `a` in it.

    Blend the two labels with the same share.

    >>> white, black = jnp.ones((8, 8, 3)), jnp.zeros((8, 8, 3))
    >>> mixed, share = et.vision.cutmix(white, black, jax.random.key(0))
    >>> np.allclose(mixed.mean(), share)
    True

    See also: `et.vision.mixup`, `et.vision.partner`, `et.vision.Augmentation`.
    """
    draws, size = jax.random.uniform(key, (3,)), np.array(a.shape[:2], float)
    centre, half = jnp.floor(draws[:2] * size), jnp.sqrt(draws[2]) * size / 2
    mask = box_mask(jnp.stack([centre - half, centre + half]), a.shape)[..., None]
    return jnp.where(mask, a, b), mask.mean(dtype=jnp.float32)
