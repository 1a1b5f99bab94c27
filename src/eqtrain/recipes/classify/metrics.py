"""The validation metrics of a classifier. All are exact over the whole set of images."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

import eqtrain as et
from eqtrain.data import ImageSource
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import evaluation_loader
from eqtrain.recipes.classify.loss import logits_of
from eqtrain.vision import Classifier

MAX_CONFUSION_CLASSES = 1000
"""With more classes than this there is no confusion matrix, because it would be larger than the
checkpoints that store it."""


def make_measure(config: Config, *, flip: bool = False) -> Callable[..., dict[str, Any]]:
    """The function that gives the validation metrics of a batch. Its loss is not smoothed."""

    def measure(
        model: Classifier,
        batch: dict[str, Array],
        key: PRNGKeyArray,
        state: eqx.nn.State,
        *,
        context: et.Context,
    ) -> dict[str, Any]:
        logits = logits_of(config, model, state, batch["image"], flip=flip, cast=context.cast)
        return scores(logits, batch["label"])

    return measure


@et.typechecked
def scores(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> dict[str, Any]:
    """The metrics of a batch, in forms that add up over batches.

    The confusion matrix has a row for each true class, and a column for each predicted one.
    """
    classes, true_logit = logits.shape[1], jnp.take_along_axis(logits, labels[:, None], axis=1)
    # The rank is the number of classes ahead of the true one. Ties go to the earlier class, as in
    # `argmax`, so a model whose logits are all equal scores chance rather than 100%.
    behind = jnp.where(
        jnp.arange(classes)[None] < labels[:, None], logits < true_logit, logits <= true_logit
    )
    rank = jnp.where(jnp.isnan(true_logit[:, 0]), jnp.inf, classes - behind.sum(1).astype(float))
    guesses, size, zeros = logits.argmax(1), len(labels), jnp.zeros(classes, int)
    hits = zeros.at[labels].add((rank < 1).astype(int))
    shown, guessed = zeros.at[labels].add(1), zeros.at[guesses].add(1)
    measured: dict[str, Any] = {
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(),
        "top1": et.Mean((rank < 1).sum(), size),
        "top5": et.Mean((rank < 5).sum(), size),
        # These add up counts for each class, and only the sums of the whole set are finished.
        "balanced_top1": et.Mean(jnp.stack([hits, shown]), size, _mean_ratio),
        "macro_f1": et.Mean(jnp.stack([2 * hits, shown + guessed]), size, _mean_ratio),
        "top1_baseline": et.Mean(shown, size, jnp.max),
    }
    if classes <= MAX_CONFUSION_CLASSES:
        counts = jnp.zeros((classes, classes), int).at[labels, guesses].add(1)
        measured["confusion"] = et.Sum(counts)
    return measured


def _mean_ratio(fractions: Float[Array, "2 classes"]) -> Float[Array, ""]:
    """The mean of numerators over denominators, leaving out the classes whose denominator is 0."""
    above, below = fractions
    return jnp.mean(above / jnp.where(below > 0, below, 1), where=below > 0)


class TagValidation:
    """Scores a model of tags. Average precision ranks all images, so it needs all their logits."""

    def __init__(
        self, config: Config, step: et.Step, images: ImageSource, *, flip: bool = False
    ) -> None:
        def logits_and_tags(
            model: Classifier, batch: dict[str, Array], key: Any, state: Any, *, context: et.Context
        ) -> tuple[Array, Array]:
            logits = logits_of(config, model, state, batch["image"], flip=flip, cast=context.cast)
            return logits, batch["tags"]

        self._step, self._fn, self._ema = step, logits_and_tags, config.use_ema
        self._loader, self.fingerprint = evaluation_loader(config, images), images.fingerprint

    def __call__(self, state: et.TrainState) -> dict[str, float]:
        return tag_scores(*et.predict(self._step, state, self._loader, self._fn, ema=self._ema))


def tag_scores(
    logits: Float[np.ndarray, "size classes"], tags: Bool[np.ndarray, "size classes"]
) -> dict[str, float]:
    """The metrics of a model of tags. A tag is predicted if its probability is above one half.

    `map` and its baseline, that of a constant answer, cover the tags that some image has.
    `macro_f1` also covers those that are only predicted.
    """
    hits, shown, guessed = (x.sum(0) for x in (tags & (logits > 0), tags, logits > 0))
    precisions = [average_precision(logits[:, k], tags[:, k]) for k in np.flatnonzero(shown)]
    either = shown + guessed

    def mean(values: Any) -> float:
        return float(np.mean(values)) if len(values) else np.nan

    return {
        "loss": mean(tag_losses(logits, tags)),
        "map": mean(precisions),
        "map_baseline": mean(shown[shown > 0] / len(tags)),
        "macro_f1": mean(2 * hits[either > 0] / either[either > 0]),
        "micro_f1": float(2 * hits.sum() / either.sum()) if either.any() else np.nan,
    }


def tag_losses(
    logits: Float[np.ndarray, "size classes"], tags: Bool[np.ndarray, "size classes"]
) -> Float[np.ndarray, " size"]:
    """Each image's binary cross-entropy, as a mean over the tags."""
    with np.errstate(invalid="ignore"):  # The logits of a model that has diverged are NaN.
        return np.logaddexp(0, np.where(tags, -logits, logits)).mean(1, dtype=np.float64)


def average_precision(
    logits: Float[np.ndarray, " size"], truth: Bool[np.ndarray, " size"]
) -> float:
    """The mean, over the images that have a tag, of the precision among all that score as high."""
    if not truth.any() or np.isnan(logits).any():
        return np.nan
    everything, positives = np.sort(-logits), np.sort(-logits[truth])
    found, ranks = (np.searchsorted(x, positives, side="right") for x in (positives, everything))
    return float(np.mean(found / ranks))
