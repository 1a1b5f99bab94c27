"""Probabilities that mean what they say: a temperature (Guo et al., 2017), and tags' thresholds.

Each validation fits them, and `calibration.json` keeps them by step.
"""

import json
import math
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.classify.config import Config
from eqtrain.vision import Classifier

Logits = Float[np.ndarray, "size classes"]
Truth = Int[np.ndarray, " size"] | Bool[np.ndarray, "size classes"]
"""Each image's label, or its tags."""

_MOST_LOGITS, _WIDEST, _FEWEST_EXAMPLES, _BINS = 2**21, 20.0, 5, 15


class Calibration(NamedTuple):
    temperature: float = 1.0
    """What the logits are divided by."""
    thresholds: tuple[float, ...] | None = None
    """For each tag, the probability above which it is predicted. By default one half."""

    @staticmethod
    def fitted(logits: Logits, truth: Truth) -> "Calibration":
        if not np.isfinite(logits).all() or not np.ptp(logits):
            return Calibration()
        some = slice(None, None, 1 + logits.size // _MOST_LOGITS)
        plain = Calibration(_temperature(logits[some], truth[some]))
        if truth.ndim == 1:
            return plain
        chances = plain.probabilities(logits, of_tags=True)
        return plain._replace(thresholds=tuple(map(_threshold, chances.T, truth.T)))

    def probabilities(self, logits: Logits, *, of_tags: bool) -> Logits:
        scaled = logits / np.float32(self.temperature)
        with np.errstate(invalid="ignore"):  # The logits of a model that has diverged are NaN.
            return np.exp(-np.logaddexp(0, -scaled) if of_tags else log_softmax(scaled))

    def tags(self, logits: Logits) -> Bool[np.ndarray, "size classes"]:
        return self.probabilities(logits, of_tags=True) > np.array(self.thresholds or 0.5)

    def built_into(self, model: Classifier) -> Classifier:
        head = jax.tree.map(lambda x: x / self.temperature, model.head)
        return eqx.tree_at(lambda model: model.head, model, head)


class Calibrations:
    """Those of a run, by step. A step that has none is not calibrated."""

    def __init__(self, config: Config) -> None:
        self._config, self._file = config, config.run_dir and config.run_dir / "calibration.json"
        self._by_step: dict[int | None, Calibration] = {}
        if self._file and self._file.exists():
            try:
                for step, x in json.loads(self._file.read_bytes()).items():
                    thresholds = x["thresholds"] and tuple(x["thresholds"])
                    self._by_step[int(step)] = Calibration(float(x["temperature"]), thresholds)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise et.InputError(
                    f"{self._file} is damaged: {error!r}. Delete it to go on without calibration."
                ) from error

    def at(self, step: int | None) -> Calibration:
        return self._by_step.get(step, Calibration())

    def of(self, weights: kit.Weights) -> Calibration:
        was_validated = weights != "raw" or self._config.ema is None or not self._config.use_ema
        return self.at(self._config.step_of(weights) if self._by_step and was_validated else None)

    def add(self, step: int, calibration: Calibration) -> None:
        self._by_step[step] = calibration
        if self._file and jax.process_index() == 0:
            with kit.replacing(self._file) as scratch:
                scratch.write_text(json.dumps({k: x._asdict() for k, x in self._by_step.items()}))


def log_softmax(logits: Logits) -> Logits:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def reliability(probabilities: Logits, truth: Truth) -> Float[np.ndarray, "3 bins"]:
    """For equal bins of confidence: the answers, their summed confidence, and the right ones.

    An answer is an image's likeliest class, or the claim that it has a tag.
    """
    confidence, is_right = probabilities.ravel(), truth.ravel()
    if truth.ndim == 1:
        confidence, is_right = probabilities.max(1), probabilities.argmax(1) == truth
    bins = (np.nan_to_num(confidence) * _BINS).astype(int).clip(0, _BINS - 1)
    return np.stack([np.bincount(bins, x, _BINS) for x in (None, confidence, is_right)])


def calibration_error(probabilities: Logits, truth: Truth) -> float:
    counts, confidence, right = reliability(probabilities, truth)
    return float(np.abs(confidence - right).sum() / counts.sum())


def _temperature(logits: Logits, truth: Truth) -> float:
    """The one with the least cross-entropy, which is convex in its inverse.

    As in Platt (1999), the truth is doubted by one example. Otherwise a few images that are all
    right would make the model certain.
    """
    is_tags, doubt = truth.ndim == 2, 1 / (len(truth) + 2)
    marks = truth if is_tags else truth[:, None] == np.arange(logits.shape[1])
    targets = np.where(marks, 1 - doubt, doubt / (1 if is_tags else logits.shape[1] - 1))
    low, high = 1 / _WIDEST, _WIDEST
    while high / low > 1.0001:
        middle = math.sqrt(low * high)
        excess = Calibration(middle).probabilities(logits, of_tags=is_tags) - targets
        low, high = (middle, high) if (excess * logits).sum() > 0 else (low, middle)
    return float(f"{low:.4g}")


def _threshold(chances: Float[np.ndarray, " size"], truth: Bool[np.ndarray, " size"]) -> float:
    """The one with the best F1, midway between two images. Too few examples leave it one half."""
    order = np.argsort(-chances)
    chances, hits = chances[order].astype(float), truth[order].cumsum()
    cuts = np.flatnonzero(chances[:-1] > chances[1:])
    if min(hits[-1], len(truth) - hits[-1]) < _FEWEST_EXAMPLES or not len(cuts):
        return 0.5
    best = cuts[np.argmax(hits[cuts] / (cuts + 1 + hits[-1]))]
    return float(chances[best : best + 2].mean())
