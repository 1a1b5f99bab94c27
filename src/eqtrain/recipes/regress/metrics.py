"""A regressor's predictions, and their errors. Both have a column for each target, even for one."""

import numpy as np
from jaxtyping import Float

from eqtrain.recipes._answers import Answers
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import scaling

Values = Float[np.ndarray, "size count"]


def guesses_and_targets(config: Config, answers: Answers) -> tuple[Values, Values]:
    """Both are in the targets' units."""
    (mean, std), targets = scaling(config), np.asarray(answers.images.targets)
    return mean + std * answers.outputs, targets.reshape(len(targets), -1)


def suffixes(config: Config) -> list[str]:
    """What tells the metrics and columns of the targets apart, such as `/age`, if they are many."""
    names = config.target_names or ()
    return [f"/{name}" for name in names] if len(names) > 1 else [""]


def losses(config: Config, guesses: Values, targets: Values) -> Float[np.ndarray, " size"]:
    """Each image's squared error in standardised units, as a mean over the targets."""
    _, std = scaling(config)
    return np.mean(((guesses.astype(np.float64) - targets) / std) ** 2, axis=1)


def scores(config: Config, guesses: Values, targets: Values) -> dict[str, float]:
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
