"""What `eqtrain report` shows of a regressor: errors by range of the target, and the worst ones."""

import dataclasses
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from eqtrain import kit
from eqtrain.recipes._answers import MISTAKES, MISTAKES_SHOWN, make_answer, pictures_of
from eqtrain.recipes.regress.config import Config
from eqtrain.recipes.regress.data import scaling, validation_images
from eqtrain.recipes.regress.metrics import Values, guesses_and_targets, losses, scores, suffixes
from eqtrain.recipes.regress.model import make_head
from eqtrain.recipes.regress.pictures import round_numbers

Rows: TypeAlias = list[dict[str, Any]]


def review(run_dir: Path, weights: kit.Weights = "best") -> "Review":
    """Applies a run to its validation images."""
    config = Config.of_run(run_dir)
    step, state = config.for_inference(make_head(config), weights)
    answers = make_answer(config)(step, state, validation_images(config))
    guesses, targets = guesses_and_targets(config, answers)
    each_loss = losses(config, guesses, targets)
    worst = np.argsort(-each_loss, kind="stable")[:MISTAKES_SHOWN].tolist()
    errors = (guesses - targets)[worst] / scaling(config)[1]
    mistakes = pictures_of(config, state.model, state.model_state, answers.images, worst, errors)
    for row, mistake in zip(worst, mistakes, strict=True):
        for k, suffix in enumerate(suffixes(config)):
            mistake[f"truth{suffix}"] = float(targets[row, k])
            mistake[f"prediction{suffix}"] = float(guesses[row, k])
        mistake["loss"] = float(each_loss[row])
    return Review(config, guesses, targets, mistakes)


@dataclasses.dataclass(frozen=True)
class Review:
    config: Config
    guesses: Values
    targets: Values
    mistakes: Rows

    def sections(self) -> dict[str, Rows]:
        names = self.config.target_names or [self.config.target_column or "the target"]
        return {MISTAKES: self.mistakes} | {
            f"Scores by range of {name}": by_range(self.guesses[:, k], self.targets[:, k])
            for k, name in enumerate(names)
        }

    def scores(self, *others: "Review") -> dict[str, Any]:
        """Those of the images of all these runs, in the targets' units."""
        parts = [(x.guesses, x.targets) for x in (self, *others)]
        guesses, targets = map(np.concatenate, zip(*parts, strict=True))
        measured = scores(self.config, guesses, targets).items()
        return {"images": len(targets)} | {k: x for k, x in measured if k != "loss"}


def by_range(guesses: Float[np.ndarray, " size"], targets: Float[np.ndarray, " size"]) -> Rows:
    """The errors between round values of the target. A positive `bias` is a guess too high."""
    errors = guesses.astype(np.float64) - targets
    low, high = float(targets.min()), float(targets.max())
    inner = round_numbers(low, high).astype(targets.dtype) if low < high else np.zeros(0)
    inner = inner[(inner > low) & (inner < high)]
    edges, places = [low, *inner, high], np.searchsorted(inner, targets, side="right")
    rows = []
    for place in np.unique(places):
        some = errors[places == place]
        rows.append(
            {
                "range": f"{edges[place]:g} to {edges[place + 1]:g}",
                "images": len(some),
                "rmse": float(np.sqrt(np.mean(some**2))),
                "mae": float(np.abs(some).mean()),
                "bias": float(some.mean()),
            }
        )
    return rows
