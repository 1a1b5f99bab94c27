"""What `eqtrain report` shows of a classifier: scores by class, and the worst mistakes."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes._answers import MISTAKES_SHOWN, pictures_of
from eqtrain.recipes.classify.answers import Answers, make_answer, tag_names
from eqtrain.recipes.classify.calibration import Calibration, Calibrations
from eqtrain.recipes.classify.config import Config
from eqtrain.recipes.classify.data import validation_images
from eqtrain.recipes.classify.metrics import auroc, average_precision, losses, scores
from eqtrain.recipes.classify.model import load

Rows: TypeAlias = list[dict[str, Any]]


def review(run_dir: Path, weights: kit.Weights = "best") -> "Review":
    """Applies a run to its validation images."""
    model, state, config = load(run_dir, weights)
    answers = make_answer(config)(*et.for_inference(model, state), validation_images(config))
    calibration = Calibrations(config).of(weights)
    logits, truth = answers.logits / calibration.temperature, answers.truth
    if config.multilabel:
        marks, said = truth, calibration.tags(answers.logits)
    else:
        marks, said = (x[:, None] == np.arange(logits.shape[1]) for x in (truth, logits.argmax(1)))
    order = np.argsort(-losses(logits, truth), kind="stable")
    worst = order[(marks != said).any(1)[order]][:MISTAKES_SHOWN].tolist()
    for_the_mistake = said[worst].astype(float) - marks[worst]
    pictures = pictures_of(config, model, state, answers.images, worst, for_the_mistake)
    return Review(
        config, answers, calibration, marks, said, dict(zip(worst, pictures, strict=True))
    )


@dataclasses.dataclass(frozen=True)
class Review:
    config: Config
    answers: Answers
    calibration: Calibration
    marks: Bool[np.ndarray, "size classes"]
    """The true class or tags of each image."""
    said: Bool[np.ndarray, "size classes"]
    pictures: dict[int, dict[str, Any]]
    """Of the worst mistakes, by their rows."""

    def sections(self) -> dict[str, Rows]:
        """The worst classes come first. A score is `None` where images are lacking."""
        kind, score = ("tag", "average precision") if self.config.multilabel else ("class", "F1")
        table = [{kind: x} | self._of_class(k) for k, x in enumerate(self.config.classes or ())]
        table.sort(key=lambda row: np.inf if row[score] is None else row[score])
        mistakes = [picture | self._of_mistake(row) for row, picture in self.pictures.items()]
        return {"Worst mistakes, and where the model looks": mistakes, f"Scores by {kind}": table}

    def scores(self, *others: "Review") -> dict[str, Any]:
        """Those of the images of all these runs, without calibration, which was fitted on them."""
        parts = [(x.answers.logits, x.answers.truth) for x in (self, *others)]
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
            found = {name: fn(self.answers.logits[:, k], truth) for name, fn in rankings.items()}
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

    def _of_mistake(self, row: int) -> dict[str, Any]:
        classes, logits = self.config.classes or (), self.answers.logits[[row]]
        facts: dict[str, Any] = {
            "truth": _listed(tag_names(classes, self.marks[row])),
            "prediction": _listed(tag_names(classes, self.said[row])),
        }
        if not self.config.multilabel:
            chances = self.calibration.probabilities(logits, of_tags=False)
            facts["probability"] = float(chances.max())
        loss = losses(logits / self.calibration.temperature, self.answers.truth[[row]])
        return facts | {"loss": float(loss[0])}


def _listed(tags: Sequence[str]) -> str:
    return ", ".join(tags) or "(no tag)"
