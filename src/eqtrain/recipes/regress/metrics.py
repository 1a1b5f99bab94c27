"""A regressor's predictions, and their errors. Both have a column for each target, even for one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import scaling
from eqtrain.recipes.regress.loss import estimate
from eqtrain.recipes.regress.model import Regressor


class Answers(NamedTuple):
    """What a model says about `images`, and the truth."""

    images: ImageSource
    guesses: Float[np.ndarray, "size count"]
    targets: Float[np.ndarray, "size count"]


def make_predict(config: Config, *, flip: bool = False) -> Callable[..., Any]:
    """The function for `et.predict` that gives each image's predictions, and its targets.

    With `flip`, a prediction is the mean of those for the image and for its mirror image.
    """

    @et.per_example
    def predict(
        model: Regressor,
        example: dict[str, Array],
        key: PRNGKeyArray,
        state: eqx.nn.State,
        *,
        context: et.Context,
    ) -> tuple[Float[Array, " count"], Float[Array, " count"]]:
        views = [example, {"image": example["image"][:, ::-1]}] if flip else [example]
        guesses = [estimate(config, model, state, view, cast=context.cast)[0] for view in views]
        return jnp.stack(guesses).mean(0).reshape(-1), example["target"].reshape(-1)

    return predict


def answer(
    model: Regressor,
    state: eqx.nn.State,
    config: Config,
    images: ImageSource,
    *,
    flip: bool = False,
) -> Answers:
    """The predictions of a trained model for those of `images` that are readable."""
    predict = make_predict(config, flip=flip)
    rows, outputs = config.apply(*et.for_inference(model, state), images, predict)
    return Answers(images.select(rows), *outputs)


def suffixes(config: Config) -> list[str]:
    """What tells the metrics and columns of the targets apart, such as `/age`, if they are many."""
    names = config.target_names or ()
    return [f"/{name}" for name in names] if len(names) > 1 else [""]


def losses(
    config: Config,
    guesses: Float[np.ndarray, "size count"],
    targets: Float[np.ndarray, "size count"],
) -> Float[np.ndarray, " size"]:
    """Each image's squared error in standardised units, as a mean over the targets."""
    _, std = scaling(config)
    return np.mean(((guesses.astype(np.float64) - targets) / std) ** 2, axis=1)


def scores(
    config: Config,
    guesses: Float[np.ndarray, "size count"],
    targets: Float[np.ndarray, "size count"],
) -> dict[str, float]:
    """The errors of these predictions. `rmse_baseline` is that of predicting `target_mean`."""
    mean, _ = scaling(config)
    errors, deviations = guesses.astype(np.float64) - targets, targets.astype(np.float64) - mean
    each = {
        "rmse": np.sqrt(np.mean(errors**2, axis=0)),
        "mae": np.abs(errors).mean(0),
        "rmse_baseline": np.sqrt(np.mean(deviations**2, axis=0)),
    }
    return {"loss": float(losses(config, guesses, targets).mean())} | {
        f"{name}{suffix}": float(value)
        for name, values in each.items()
        for suffix, value in zip(suffixes(config), values, strict=True)
    }
