"""The objective: the error of sampled pixels, and the field's total variation."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.superres.config import Config
from eqtrain.recipes.superres.model import Thera


def make_loss(config: Config) -> Callable[..., Any]:
    """The loss for batches of examples as `draw_example` makes them.

    `psnr`, and `psnr_gain` over bicubic interpolation, are computed from the error pooled over all
    patches. In a mean of each patch's own PSNR, a flat patch with almost no error would dominate.
    """

    @et.per_example
    def loss_fn(
        model: Thera, example: dict[str, Array], key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], dict[str, Any]]:
        prediction, jacobian = model(
            example["source"] / 255, example["cells"], example["offsets"], example["time"], key=key
        )
        target = example["target"] / 255
        mse = jnp.mean((prediction - target) ** 2)
        metrics = {"mae": jnp.abs(prediction - target).mean(), "mse": mse}
        loss = metrics[config.loss]
        if config.tv_weight:  # If the Jacobian is not used, the compiler does not compute it.
            metrics["tv"] = jnp.abs(jacobian).mean()
            loss += config.tv_weight * metrics["tv"]
        ratios = {"psnr": et.Mean(mse, 1, _decibels)}
        if "bicubic" in example:
            baseline = jnp.mean((example["bicubic"] / 255 - target) ** 2)
            ratios["psnr_gain"] = et.Mean(mse, baseline, _decibels)
        return loss, metrics | ratios

    return loss_fn


def _decibels(ratio: Float[Array, ""]) -> Float[Array, ""]:
    return -10 * jnp.log10(ratio)
