"""Training a regressor."""

from typing import Any

import jax
import numpy as np

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import make_loader, open_data, settle, targets_of
from eqtrain.recipes.regress.loss import make_loss, make_predict, scores
from eqtrain.recipes.regress.model import make_head
from eqtrain.recipes.regress.pictures import draw_scatter


def train(config: Config, data: Any = None) -> et.Result:
    """Trains, or resumes. `data`, anything that `open_images` takes, replaces `config.data`."""
    config = config.inherit("target_mean", "target_std", *config.model.learned_with)
    train_images, valid_images = open_data(config, data)
    config = settle(config, train_images)
    loader = make_loader(config, train_images)
    step = config.make_step(make_loss(config), loader)
    head, key = make_head(config), jax.random.key(config.seed)
    state = config.model.init(step, config.image_shape, head, freeze=config.freeze, key=key)
    valid = Validation(config, step, train_images, valid_images) if valid_images else None
    result = config.fit(step, state, loader, valid=valid, pictures=valid and valid.log_pictures)
    config.announce(f"Apply it with: eqtrain regress predict {config.run_dir} IMAGES")
    return result


class Validation:
    """Scores the validation images, and equally many training images in the same way.

    So `gap`, the difference of their `rmse`, owes nothing to dropout or augmentation.
    """

    def __init__(
        self, config: Config, step: et.Step, train: ImageSource, valid: ImageSource
    ) -> None:
        sample = np.random.default_rng(config.seed).permutation(len(train))[: len(valid)]
        self._train, self._valid = train.select(np.sort(sample)), valid
        self._config, self._step, self._predict = config, step, make_predict(config)
        self.fingerprint = valid.fingerprint

    def __call__(self, state: et.TrainState) -> dict[str, float]:
        self._latest = self._compare(state, self._valid)
        measured = scores(self._config, *self._latest)
        on_train = scores(self._config, *self._compare(state, self._train))
        return measured | {"gap": measured["rmse"] - on_train["rmse"]}

    def log_pictures(self, event: et.Event) -> None:
        guesses, targets = self._latest
        event.log_image("predictions", draw_scatter(targets, guesses))

    def _compare(self, state: et.TrainState, images: ImageSource) -> tuple[np.ndarray, np.ndarray]:
        loader = make_loader(self._config, images)
        guesses = et.predict(self._step, state, loader, self._predict, ema=self._config.use_ema)
        return guesses, targets_of(images, "the data")
