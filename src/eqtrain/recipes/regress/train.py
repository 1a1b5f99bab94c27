"""Training a regressor."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes._answers import announce_predict, make_answer
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import complete_config, open_data
from eqtrain.recipes.regress.loss import make_loss
from eqtrain.recipes.regress.metrics import guesses_and_targets, scores, suffixes
from eqtrain.recipes.regress.model import make_head
from eqtrain.recipes.regress.pictures import draw_scatters


def train(
    config: Config, data: Any = None, *, model: Callable[..., Any] | None = None
) -> et.Result:
    """Trains a regressor, or resumes its run.

    `data` replaces `config.data`, and may be anything that `open_images` takes.
    `model` builds a network of your own, as the recipe's page describes.
    """
    config = config.with_model(model).inherit("head_width")
    train_images, valid_images, test_images = open_data(config, data)
    config = complete_config(config, train_images)
    loader = config.image_loader(train_images)
    step, state, phases = config.start(make_loss(config), loader, make_head(config))
    config.introduce(train_images, valid_images)
    if valid_images and len(suffixes(config)) > 1 and config.best_metric == "rmse":
        config = config.settle(best_metric="loss")  # Targets in different units share no rmse.
    answer = functools.partial(make_answer(config), step)
    test = test_images and Validation(config, answer, train_images, test_images)
    if not config.augment.layers:
        train_images, valid_images = config.with_features(step, state, train_images, valid_images)
        loader = config.image_loader(train_images)
    valid = Validation(config, answer, train_images, valid_images) if valid_images else None
    pictures = valid and valid.log_pictures
    result = config.fit(
        step, state, loader, valid=valid, test=test, pictures=pictures, phases=phases
    )
    announce_predict(config, "regress", has_images=bool(valid_images) and data is None)
    return result


class Validation:
    """Scores the validation images, and an equally large sample of the training images.

    Both are scored in inference mode and without augmentation. So `gap`, the validation `rmse`
    minus the training `rmse`, measures overfitting alone.
    """

    def __init__(
        self, config: Config, answer: Callable[..., Any], train: ImageSource, valid: ImageSource
    ) -> None:
        sample = np.random.default_rng(config.seed).permutation(len(train))[: len(valid)]
        self._train, self._valid = train.select(np.sort(sample)), valid
        self._config, self._answer, self.loader = config, answer, config.image_loader(valid)

    def __call__(self, state: et.TrainState) -> dict[str, float]:
        self._latest, trained = (
            guesses_and_targets(self._config, self._answer(state, images))
            for images in (self._valid, self._train)
        )
        measured, on_train = scores(self._config, *self._latest), scores(self._config, *trained)
        return measured | {
            f"gap{suffix}": measured[f"rmse{suffix}"] - on_train[f"rmse{suffix}"]
            for suffix in suffixes(self._config)
        }

    def log_pictures(self, event: et.Event) -> None:
        guesses, targets = self._latest
        event.log_image("predictions", draw_scatters(targets, guesses, self._config.target_names))
