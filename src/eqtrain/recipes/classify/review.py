"""What `eqtrain report` shows of a classifier: scores by class, and the worst mistakes."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from eqtrain import kit
from eqtrain.data import ImageSource
from eqtrain.recipes.classify.answers import (
    ClassAnswers,
    TagAnswers,
    answer_classes,
    answer_tags,
    tag_names,
)
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import validation_images
from eqtrain.recipes.classify.metrics import average_precision
from eqtrain.recipes.classify.model import load

Rows: TypeAlias = list[dict[str, Any]]

_MISTAKES_SHOWN = 24


def review(run_dir: Path, weights: kit.Weights = "best") -> dict[str, Rows]:
    """Sections about the run's validation images, by title. Rows with an `"image"` are a gallery.

    The worst classes come first. A score that is undefined, for lack of images, is `None`.
    """
    model, state, config = load(run_dir, weights)
    images = validation_images(config)
    if config.multilabel:
        return _review_tags(config, answer_tags(model, state, config, images))
    return _review_classes(config, answer_classes(model, state, config, images))


def _review_classes(config: Config, answers: ClassAnswers) -> dict[str, Rows]:
    classes, images = config.classes or (), answers.images
    labels, guesses = np.asarray(images.labels), answers.guesses[:, 0]
    is_wrong = labels != guesses
    hits, shown, guessed = (
        np.bincount(x, minlength=len(classes)) for x in (labels[~is_wrong], labels, guesses)
    )
    mistaken = [collections.Counter() for _ in classes]
    for label, guess in zip(labels[is_wrong], guesses[is_wrong], strict=True):
        mistaken[label][classes[guess]] += 1
    table = [
        {"class": name} | _class_scores(hits[k], shown[k], guessed[k]) | _commonest(mistaken[k])
        for k, name in enumerate(classes)
    ]
    mistakes = [
        _picture(config, images, row)
        | {
            "truth": classes[labels[row]],
            "prediction": classes[guesses[row]],
            "probability": float(answers.probabilities[row, 0]),
            "loss": float(answers.losses[row]),
        }
        for row in _worst(answers.losses, is_wrong)
    ]
    return {"Scores by class": _worst_first(table, "F1"), "Worst mistakes": mistakes}


def _review_tags(config: Config, answers: TagAnswers) -> dict[str, Rows]:
    classes, images = config.classes or (), answers.images
    tags, guesses = np.asarray(images.tags), answers.logits > 0
    missed, invented = tags & ~guesses, guesses & ~tags
    table = []
    for k, name in enumerate(classes):
        truth, guess = tags[:, k], guesses[:, k]
        precision = average_precision(answers.logits[:, k], truth)
        # A tag is mistaken for those that are wrongly predicted where it is missed.
        instead = dict(zip(classes, invented[missed[:, k]].sum(0).tolist(), strict=True))
        table.append(
            {"tag": name}
            | _class_scores((truth & guess).sum(), truth.sum(), guess.sum())
            | {"average precision": None if np.isnan(precision) else precision}
            | _commonest(+collections.Counter(instead))
        )
    mistakes = [
        _picture(config, images, row)
        | {
            "truth": _listed(tag_names(classes, tags[row])),
            "prediction": _listed(tag_names(classes, guesses[row])),
            "loss": float(answers.losses[row]),
        }
        for row in _worst(answers.losses, (tags != guesses).any(1))
    ]
    return {"Scores by tag": _worst_first(table, "average precision"), "Worst mistakes": mistakes}


def _class_scores(hits: int, shown: int, guessed: int) -> dict[str, Any]:
    """From how often a class was rightly predicted, was the truth, and was predicted."""

    def ratio(above: int, below: int) -> float | None:
        return float(above / below) if below else None

    return {
        "images": int(shown),
        "recall": ratio(hits, shown),
        "precision": ratio(hits, guessed),
        "F1": ratio(2 * hits, shown + guessed),
    }


def _commonest(mistaken: collections.Counter[str]) -> dict[str, Any]:
    name, times = mistaken.most_common(1)[0] if mistaken else (None, None)
    return {"most often mistaken for": name, "times": times}


def _worst_first(rows: Rows, score: str) -> Rows:
    return sorted(rows, key=lambda row: np.inf if row[score] is None else row[score])


def _worst(losses: Float[np.ndarray, " size"], is_wrong: Bool[np.ndarray, " size"]) -> list[int]:
    order = np.argsort(-losses, kind="stable")
    return order[is_wrong[order]][:_MISTAKES_SHOWN].tolist()


def _picture(config: Config, images: ImageSource, row: int) -> dict[str, Any]:
    """The part of an image that the model saw, and its name."""
    cut = config.model.preprocessing(config.image_shape).cut
    return {"image": cut(images.image(row)), "file": images.name(row)}


def _listed(tags: Sequence[str]) -> str:
    return ", ".join(tags) or "(no tag)"
