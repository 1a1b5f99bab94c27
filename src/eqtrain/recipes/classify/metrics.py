"""The scores of a classifier, from the logits of all its images."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from eqtrain.recipes.classify.calibration import (
    Calibration,
    Logits,
    Truth,
    calibration_error,
    log_softmax,
)

MAX_CONFUSION_CLASSES = 1000
"""With more classes than this there is no confusion matrix, because it would be larger than the
checkpoints that store it."""


def scores(
    logits: Logits, truth: Truth, calibration: Calibration, *, with_top5: bool = False
) -> dict[str, Any]:
    """Only the metrics that say so are calibrated. The loss is not smoothed."""
    is_tags = truth.ndim == 2
    if is_tags:
        measured = _tag_scores(logits, truth)
        measured["macro_f1_calibrated"] = _macro_f1(calibration.tags(logits), truth)
    else:
        measured = _class_scores(logits, truth, with_top5 or logits.shape[1] > 5)
    for name, used in {"ece": Calibration(), "ece_calibrated": calibration}.items():
        measured[name] = calibration_error(used.probabilities(logits, of_tags=is_tags), truth)
    return {"loss": _mean(losses(logits, truth))} | measured


def losses(logits: Logits, truth: Truth) -> Float[np.ndarray, " size"]:
    """Each image's cross-entropy. For tags it is the mean of the binary ones."""
    if truth.ndim == 1:
        return -log_softmax(logits)[np.arange(len(truth)), truth].astype(float)
    with np.errstate(invalid="ignore"):  # The logits of a model that has diverged are NaN.
        return np.logaddexp(0, np.where(truth, -logits, logits)).mean(1, dtype=float)


def _class_scores(
    logits: Logits, labels: Int[np.ndarray, " size"], with_top5: bool
) -> dict[str, Any]:
    """The confusion matrix has a row for each true class, and a column for each predicted one."""
    classes, own = logits.shape[1], np.take_along_axis(logits, labels[:, None], axis=1)
    # The rank is the number of classes ahead of the true one. Ties go to the earlier class, as in
    # `argmax`, so a model whose logits are all equal scores chance rather than 100%.
    behind = np.where(np.arange(classes) < labels[:, None], logits < own, logits <= own)
    rank, guesses = np.where(np.isnan(own[:, 0]), np.inf, classes - behind.sum(1)), logits.argmax(1)
    hits, shown, guessed = (
        np.bincount(x, minlength=classes) for x in (labels[rank < 1], labels, guesses)
    )
    measured: dict[str, Any] = {
        "top1": _mean(rank < 1),
        "balanced_top1": _mean_ratio(hits, shown),
        "macro_f1": _mean_ratio(2 * hits, shown + guessed),
        "top1_baseline": float(shown.max() / len(labels)),
    }
    if with_top5:
        measured["top5"] = _mean(rank < 5)
    if classes == 2:
        measured["auroc"] = auroc(logits[:, 1] - logits[:, 0], labels == 1)
    if classes <= MAX_CONFUSION_CLASSES:
        pairs = np.bincount(labels.astype(int) * classes + guesses, minlength=classes**2)
        measured["confusion"] = pairs.reshape(classes, classes)
    return measured


def _tag_scores(logits: Logits, tags: Bool[np.ndarray, "size classes"]) -> dict[str, Any]:
    """A tag is predicted if its probability is above one half.

    `map` and its baseline, that of a constant answer, cover the tags that some image has, and
    `auroc` those of them that some image lacks. `macro_f1` also covers those only predicted.
    """
    hits, shown, guessed = (x.sum(0) for x in (tags & (logits > 0), tags, logits > 0))
    seen = np.flatnonzero(shown)
    return {
        "map": _mean([average_precision(logits[:, k], tags[:, k]) for k in seen]),
        "map_baseline": _mean(shown[seen] / len(tags)),
        "auroc": _mean([auroc(logits[:, k], tags[:, k]) for k in seen if shown[k] < len(tags)]),
        "macro_f1": _macro_f1(logits > 0, tags),
        "micro_f1": _mean_ratio(2 * hits.sum(keepdims=True), (shown + guessed).sum(keepdims=True)),
    }


def average_precision(
    logits: Float[np.ndarray, " size"], truth: Bool[np.ndarray, " size"]
) -> float:
    """The mean, over the images that have a tag, of the precision among all that score as high."""
    if not truth.any() or np.isnan(logits).any():
        return np.nan
    everything, positives = np.sort(-logits), np.sort(-logits[truth])
    found, ranks = (np.searchsorted(x, positives, side="right") for x in (positives, everything))
    return float(np.mean(found / ranks))


def auroc(logits: Float[np.ndarray, " size"], truth: Bool[np.ndarray, " size"]) -> float:
    """The chance that a positive image scores above a negative one, where a tie counts half."""
    if truth.all() or not truth.any() or np.isnan(logits).any():
        return np.nan
    negatives, positives = np.sort(logits[~truth]), logits[truth]
    below = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return _mean(below) / (2 * len(negatives))


def _macro_f1(
    said: Bool[np.ndarray, "size classes"], tags: Bool[np.ndarray, "size classes"]
) -> float:
    return _mean_ratio(2 * (said & tags).sum(0), said.sum(0) + tags.sum(0))


def _mean_ratio(above: Int[np.ndarray, " classes"], below: Int[np.ndarray, " classes"]) -> float:
    """It leaves out the classes whose denominator is 0."""
    return _mean(above[below > 0] / below[below > 0])


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else np.nan
