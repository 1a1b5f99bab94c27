"""The objective. Both terms are means, so `alpha` trades them off; it is not the ELBO."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.data import to_signed
from eqtrain.recipes.vae.model import VAE


@et.typechecked
def kl_divergence(
    mean: Float[Array, "*shape"], log_std: Float[Array, "*shape"]
) -> Float[Array, ""]:
    """From the standard normal, per latent value."""
    return jnp.mean(mean**2 + jnp.exp(2 * log_std) - 1 - 2 * log_std) / 2


def make_loss(config: Config) -> Callable[..., Any]:
    """The loss for batches of `{"image": uint8}`. Validation always has the full KL weight."""
    alpha, kl_warmup = config.alpha, config.kl_warmup

    @et.per_example
    @et.typechecked
    def loss_fn(
        model: VAE,
        example: dict[str, Array],
        key: PRNGKeyArray,
        *,
        context: et.Context,
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        image = to_signed(example["image"])
        reconstruction, mean, log_std = model(image, key=key)
        error = jnp.mean((image - reconstruction) ** 2)
        divergence = kl_divergence(mean, log_std)
        weight = 1 - alpha
        if kl_warmup and context.training:
            weight *= jnp.minimum(context.step / kl_warmup, 1)
        return alpha * error + weight * divergence, {"rec_loss": error, "kl_loss": divergence}

    return loss_fn
