"""What `eqtrain report` shows of a classifier: scores by class, and the worst mistakes."""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool

from eqtrain import kit
from eqtrain.recipes._answers import MISTAKES, MISTAKES_SHOWN, make_answer, pictures_of
from eqtrain.recipes.classify.calibration import Calibration, Calibrations, Logits, Truth
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import truth_of, validation_images
from eqtrain.recipes.classify.metrics import auroc, average_precision, losses, scores
from eqtrain.recipes.classify.model import make_head

Rows: TypeAlias = list[dict[str, Any]]


def review(run_dir: Path, weights: kit.Weights = "best") -> "Review":
    """Applies a run to its validation images."""
    config = Config.of_run(run_dir)
    step, state = config.for_inference(make_head(config), weights)
    images, _, logits = make_answer(config)(step, state, validation_images(config))
    truth, calibration = truth_of(images), Calibrations(config).of(weights)
    if config.multilabel:
        marks, said = truth, calibration.tags(logits)
    else:
        marks, said = (x[:, None] == np.arange(logits.shape[1]) for x in (truth, logits.argmax(1)))
    each_loss = losses(logits / calibration.temperature, truth)
    order = np.argsort(-each_loss, kind="stable")
    worst = order[(marks != said).any(1)[order]][:MISTAKES_SHOWN].tolist()
    for_the_mistake = said[worst].astype(float) - marks[worst]
    mistakes = pictures_of(config, state.model, state.model_state, images, worst, for_the_mistake)
    for row, mistake in zip(worst, mistakes, strict=True):
        for name, which in {"truth": marks[row], "prediction": said[row]}.items():
            mistake[name] = ", ".join(itertools.compress(config.classes or (), which)) or "(no tag)"
        if not config.multilabel:
            chances = calibration.probabilities(logits[[row]], of_tags=False)
            mistake["probability"] = float(chances.max())
        mistake["loss"] = float(each_loss[row])
    return Review(config, logits, truth, calibration, marks, said, mistakes)


@dataclasses.dataclass(frozen=True)
class Review:
    config: Config
    logits: Logits
    truth: Truth
    calibration: Calibration
    marks: Bool[np.ndarray, "size classes"]
    """The true class or tags of each image."""
    said: Bool[np.ndarray, "size classes"]
    mistakes: Rows

    def sections(self) -> dict[str, Rows]:
        """The worst classes come first. A score is `None` where images are lacking."""
        kind, score = ("tag", "average precision") if self.config.multilabel else ("class", "F1")
        table = [{kind: x} | self._of_class(k) for k, x in enumerate(self.config.classes or ())]
        table.sort(key=lambda row: np.inf if row[score] is None else row[score])
        return {MISTAKES: self.mistakes, f"Scores by {kind}": table}

    def scores(self, *others: "Review") -> dict[str, Any]:
        """Those of the images of all these runs, without calibration, which was fitted on them."""
        parts = [(x.logits, x.truth) for x in (self, *others)]
        logits, truth = map(np.concatenate, zip(*parts, strict=True))
        measured = scores(logits, truth, Calibration()).items()
        kept = {k: x for k, x in measured if k != "confusion" and not k.endswith("calibrated")}
        return {"images": len(truth)} | kept

    def _of_class(self, k: int) -> dict[str, Any]:
        truth, said = self.marks[:, k], self.said[:, k]
        hits, shown, guessed = (int(x.sum()) for x in (truth & said, truth, said))
        row: dict[str, Any] = {
            "images": shown,
            "recall": hits / shown if shown else None,
            "precision": hits / guessed if guessed else None,
            "F1": 2 * hits / (shown + guessed) if shown + guessed else None,
        }
        if self.config.multilabel:
            rankings: dict[str, Callable[..., float]] = {
                "average precision": average_precision,
                "AUROC": auroc,
            }
            found = {name: fn(self.logits[:, k], truth) for name, fn in rankings.items()}
            row |= {name: None if np.isnan(x) else x for name, x in found.items()}
            row["threshold"] = (
                self.calibration.thresholds[k] if self.calibration.thresholds else 0.5
            )
        # A class is mistaken for those that are wrongly predicted where it is missed.
        missed = truth & ~said
        invented = (self.said[missed] & ~self.marks[missed]).sum(0).tolist()
        instead = +collections.Counter(dict(zip(self.config.classes or (), invented, strict=True)))
        name, times = instead.most_common(1)[0] if instead else (None, None)
        return row | {"most often mistaken for": name, "times": times}
