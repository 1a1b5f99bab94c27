"""Layer and batch normalisation of one example.

These functions compute in the type of their arguments. Under mixed precision, it is the step that
keeps normalisation layers in float32.
"""

import jax
from jaxtyping import Array, Float

from eqtrain.sharding.modes import left_to_the_compiler


def per_channel(
    values: Float[Array, " channels"], x: Float[Array, "*places channels"]
) -> Float[Array, "*#places channels"]:
    """`values` with as many axes as `x`. JAX can be set to refuse adding them implicitly."""
    return jax.lax.broadcast_to_rank(values, x.ndim)


def layer_norm(
    x: Float[Array, "*places channels"],
    weight: Float[Array, " channels"],
    bias: Float[Array, " channels"],
    epsilon: float,
) -> Float[Array, "*places channels"]:
    """Brings the last axis to mean 0 and variance 1, then applies `weight` and `bias`."""
    x = x - x.mean(-1, keepdims=True)
    variance = (x**2).mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(variance + epsilon) * per_channel(weight, x) + per_channel(bias, x)


@left_to_the_compiler  # jax 0.12 cannot take a mean over a `vmap` whose axis is split explicitly.
def batch_statistics(x: Float[Array, "*places channels"]) -> dict[str, Float[Array, " channels"]]:
    """Each channel's `mean` and `variance`, over all other axes and over the whole batch.

    Call it under a `vmap` whose axis is named `"batch"`. The variance is the biased one. It takes
    a second pass over `x`, because E[x²] - E[x]² loses its precision where the mean is large.
    """
    axes = range(x.ndim - 1)
    mean = jax.lax.pmean(x.mean(axes), "batch")
    squares = (x - per_channel(mean, x)) ** 2
    return {"mean": mean, "variance": jax.lax.pmean(squares.mean(axes), "batch")}


def batch_norm(
    x: Float[Array, "*places channels"],
    weight: Float[Array, " channels"],
    bias: Float[Array, " channels"],
    epsilon: float,
    *,
    mean: Float[Array, " channels"],
    variance: Float[Array, " channels"],
) -> Float[Array, "*places channels"]:
    """Normalises each channel by the given statistics, then applies `weight` and `bias`.

    The statistics are `batch_statistics` in training, and their running averages in inference.
    """
    scale = weight * jax.lax.rsqrt(variance + epsilon)
    return (x - per_channel(mean, x)) * per_channel(scale, x) + per_channel(bias, x)
