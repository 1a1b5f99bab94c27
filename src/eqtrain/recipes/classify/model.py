"""A backbone with a dense head that puts out one logit for each class."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx

from eqtrain import kit
from eqtrain.recipes.classify.calibration import Calibrations
from eqtrain.recipes.classify.config import Config
from eqtrain.vision import Classifier


def make_head(config: Config) -> Callable[..., Classifier]:
    """A function from a backbone and a key to the whole model."""
    return functools.partial(Classifier, outputs=len(config.classes or ()))


def load(
    run_dir: str | Path, weights: kit.Weights = "best", *, model: Callable[..., Any] | None = None
) -> tuple[Classifier, eqx.nn.State, Config]:
    """A run's model in inference mode, its layer state, and its configuration.

    Its logits are calibrated, since the run's temperature is built into the head.
    """
    config = Config.of_run(run_dir).with_model(model)
    trained, state = config.load_model(make_head(config), weights)
    return Calibrations(config).of(weights).built_into(trained), state, config
