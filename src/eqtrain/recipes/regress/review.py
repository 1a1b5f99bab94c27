"""What `eqtrain report` shows of a regressor: errors by range of the target, and the worst ones."""

from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from eqtrain import kit
from eqtrain.recipes.regress.data import validation_images
from eqtrain.recipes.regress.metrics import answer, losses, suffixes
from eqtrain.recipes.regress.model import load
from eqtrain.recipes.regress.pictures import round_numbers

Rows: TypeAlias = list[dict[str, Any]]

_MISTAKES_SHOWN = 24


def review(run_dir: Path, weights: kit.Weights = "best") -> dict[str, Rows]:
    """Sections on the run's validation images, by title. Rows with an `"image"` are a gallery."""
    model, state, config = load(run_dir, weights)
    images, guesses, targets = answer(model, state, config, validation_images(config))
    names = config.target_names or [config.target_column or "the target"]
    sections = {
        f"Scores by range of {name}": by_range(guesses[:, k], targets[:, k])
        for k, name in enumerate(names)
    }
    cut = config.model.preprocessing(config.image_shape).cut
    each_loss = losses(config, guesses, targets)

    def mistake(row: int) -> dict[str, Any]:
        caption: dict[str, Any] = {"file": images.name(row)}
        for k, suffix in enumerate(suffixes(config)):
            caption[f"truth{suffix}"] = float(targets[row, k])
            caption[f"prediction{suffix}"] = float(guesses[row, k])
        return {"image": cut(images.image(row)), **caption, "loss": float(each_loss[row])}

    worst = np.argsort(-each_loss, kind="stable")[:_MISTAKES_SHOWN].tolist()
    return sections | {"Worst mistakes": [mistake(row) for row in worst]}


def by_range(guesses: Float[np.ndarray, " size"], targets: Float[np.ndarray, " size"]) -> Rows:
    """The errors between round values of the target. A positive `bias` is a guess too high."""
    errors, low, high = (
        guesses.astype(np.float64) - targets,
        float(targets.min()),
        float(targets.max()),
    )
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
