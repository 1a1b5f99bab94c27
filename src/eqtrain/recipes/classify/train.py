"""Training a classifier."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes._answers import announce_predict, make_answer
from eqtrain.recipes.classify.calibration import Calibration, Calibrations
from eqtrain.recipes.classify.config import AugmentConfig, Config
from eqtrain.recipes.classify.data import complete_config, open_data, training_loader, truth_of
from eqtrain.recipes.classify.loss import make_loss
from eqtrain.recipes.classify.metrics import scores
from eqtrain.recipes.classify.model import make_head
from eqtrain.recipes.classify.pictures import log_pictures


def train(
    config: Config, data: Any = None, *, model: Callable[..., Any] | None = None
) -> et.Result:
    """Trains a classifier, or resumes its run.

    `data` replaces `config.data`, and may be anything that `open_images` takes.
    `model` builds a network of your own, as the recipe's page describes.
    """
    config = config.with_model(model).inherit()
    train_images, valid_images, test_images = open_data(config, data)
    config = complete_config(config, train_images)
    loader = training_loader(config, train_images)
    step, state, phases = config.start(make_loss(config), loader, make_head(config))
    config.introduce(train_images, valid_images)
    if valid_images and config.multilabel and config.best_metric == "top1":
        config = config.settle(best_metric="map")  # Tags do not have the default.
    shown = loader
    if config.augment == AugmentConfig():
        train_images, valid_images = config.with_features(step, state, train_images, valid_images)
        loader = training_loader(config, train_images)
    validation = Validation(config, step, valid_images)
    result = config.fit(
        step,
        state,
        loader,
        valid=validation if valid_images else None,
        test=functools.partial(validation.test, test_images) if test_images else None,
        phases=phases,
        pictures=log_pictures(config, shown, lambda: validation.latest),
    )
    if valid_images and result.valid and result.step:
        _warn_if_no_better_than_constant(config, train_images, valid_images, result)
    announce_predict(config, "classify", has_images=bool(valid_images) and data is None)
    return result


class Validation:
    """Scores a model on `images`, and fits its calibration there. `test` only uses that."""

    def __init__(self, config: Config, step: et.Step, images: ImageSource | None) -> None:
        self._images, self._calibrations = images, Calibrations(config)
        self._answer = functools.partial(make_answer(config), step)
        self._scores = functools.partial(scores, with_top5=config.best_metric == "top5")
        self.loader = images and config.image_loader(images)

    def __call__(self, state: et.TrainState) -> dict[str, Any]:
        images, _, logits = self._answer(state, self._images)
        calibration = Calibration.fitted(logits, truth_of(images))
        self._calibrations.add(int(state.step), calibration)
        self.latest = logits, truth_of(images), calibration
        return self._scores(*self.latest)

    def test(self, images: ImageSource, state: et.TrainState) -> dict[str, Any]:
        images, _, logits = self._answer(state, images)
        return self._scores(logits, truth_of(images), self._calibrations.at(int(state.step)))


def _warn_if_no_better_than_constant(
    config: Config, train: ImageSource, valid: ImageSource, result: et.Result
) -> None:
    scores, name = result.valid, "map" if config.multilabel else "top1"
    # The margin is for rounding. A finished run returns what it stored, which may lack a baseline.
    if not scores[name] <= scores.get(f"{name}_baseline", -1) + 1e-6:
        return
    answer, advice = "giving all images the same answer", "Train for longer, or check the labels."
    if train.labels is not None and valid.labels is not None:
        counts, trained = np.bincount(valid.labels), np.unique(train.labels, return_counts=True)[1]
        answer = f"always answering {(config.classes or ())[counts.argmax()]!r}"
        chance = 1 / np.count_nonzero(counts)
        if config.balance and scores["balanced_top1"] > chance + 1e-6:
            advice = (
                f"That can be the price of --balance: balanced_top1 is "
                f"{scores['balanced_top1']:.3g}, where a constant answer has {chance:.3g}."
            )
        elif not config.balance and trained.max() > 2 * trained.min():
            advice = "The classes are uneven, so try --balance in a new --run-dir."
    config.warn_of_result(
        f"The model does no better than {answer}. After step {result.step} its {name} is "
        f"{scores[name]:.3g}, and {name}_baseline is {scores[f'{name}_baseline']:.3g}. {advice}"
    )
