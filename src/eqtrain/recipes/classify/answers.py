"""What a classifier says about each image, beside the truth where that is known."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes.classify.calibration import Calibration, Calibrations, Logits, Truth
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.loss import logits_of
from eqtrain.recipes.classify.metrics import scores
from eqtrain.vision import Classifier


class Answers(NamedTuple):
    """The logits of those images that could be read, which are these `rows` of all."""

    images: ImageSource
    rows: Int[np.ndarray, " size"]
    logits: Logits

    @property
    def truth(self) -> Truth:
        return np.asarray(self.images.labels if self.images.tags is None else self.images.tags)


def make_answer(config: Config, *, flip: bool = False) -> Callable[..., Answers]:
    """A function from a step, a state and images to the answers. It is compiled only once."""

    def logits(
        model: Classifier, batch: dict[str, Array], key: Any, state: Any, *, context: et.Context
    ) -> Array:
        if "features" in batch:
            return jax.vmap(model.head)(context.cast(batch["features"])).astype("float32")
        return logits_of(config, model, state, batch["image"], flip=flip, cast=context.cast)

    def answer(step: et.Step, state: et.TrainState, images: ImageSource) -> Answers:
        rows, outputs = config.apply(step, state, images, logits)
        return Answers(images if len(rows) == len(images) else images.select(rows), rows, outputs)

    return answer


class Validation:
    """Scores a model on `images`, and fits its calibration there. `test` only uses that."""

    def __init__(self, config: Config, step: et.Step, images: ImageSource | None) -> None:
        self._images, self._calibrations = images, Calibrations(config)
        self._answer = functools.partial(make_answer(config), step)
        self._scores = functools.partial(scores, with_top5=config.best_metric == "top5")
        self.loader = images and config.image_loader(images)

    def __call__(self, state: et.TrainState) -> dict[str, Any]:
        answers = self._answer(state, self._images)
        self.latest = (
            answers.logits,
            answers.truth,
            Calibration.fitted(answers.logits, answers.truth),
        )
        self._calibrations.add(int(state.step), self.latest[2])
        return self._scores(*self.latest)

    def test(self, images: ImageSource, state: et.TrainState) -> dict[str, Any]:
        answers = self._answer(state, images)
        return self._scores(answers.logits, answers.truth, self._calibrations.at(int(state.step)))


class Known(NamedTuple):
    """What is known of the classes of some images."""

    names: list[Sequence[str] | None]
    """Each image's class or tags, or `None` if they are unknown."""
    has_loss: Bool[np.ndarray, " size"]
    """Whether they are known, and the model has an output for each."""


def own_truth(images: ImageSource) -> Known:
    """The truth of images whose labels or tags index the model's classes."""
    classes = images.classes or ()
    if images.tags is None:
        names: list[Any] = [[classes[label]] for label in np.asarray(images.labels)]
    else:
        names = [tag_names(classes, row) for row in images.tags]
    return Known(names, np.ones(len(images), bool))


def with_truth(
    config: Config, images: ImageSource, found: Sequence[dict[str, Any]]
) -> tuple[ImageSource, Known]:
    """Gives `images` the labels or tags that `read_truth` has `found`, or else placeholders."""
    indices = {name: index for index, name in enumerate(config.classes or ())}
    names: list[Any] = [[x["label"]] if "label" in x else x.get("tags") for x in found]
    if not any(name in indices for some in names for name in some or ()) and any(names):
        names = [None] * len(images)  # These are folders such as 2023 and 2024, and no classes.
    has_loss = np.array([x is not None and all(name in indices for name in x) for x in names])
    if config.multilabel:
        tags = np.zeros((len(images), len(indices)), bool)
        for row in np.flatnonzero(has_loss):
            tags[row, [indices[name] for name in names[row]]] = True
        return dataclasses.replace(images, tags=tags), Known(names, has_loss)
    has_loss &= [len(x or ()) == 1 for x in names]
    labels = [indices[x[0]] if known else 0 for x, known in zip(names, has_loss, strict=True)]
    return dataclasses.replace(images, labels=np.array(labels, np.int32)), Known(names, has_loss)


def tag_names(classes: Sequence[str], marks: Bool[np.ndarray, " classes"]) -> list[str]:
    return list(itertools.compress(classes, marks))
