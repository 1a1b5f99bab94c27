"""Rolling out a stored run, on its own data or on other."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
from tqdm import tqdm

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles.case import PADDING, Case
from eqtrain.recipes.particles.config import Config, RolloutConfig, SceneConfig
from eqtrain.recipes.particles.data import (
    LEARNED_WITH,
    float_width,
    make_case,
    metadata_of,
    open_split,
    settle,
)
from eqtrain.recipes.particles.model import load
from eqtrain.recipes.particles.outputs import clear_rollouts, write_rollouts
from eqtrain.recipes.particles.rollout import Roller
from eqtrain.recipes.particles.scoring import measure, summarize
from eqtrain.recipes.particles.trajectories import Pieces


@dataclasses.dataclass(frozen=True)
class Job:
    run_dir: Path
    data: Path | None
    weights: kit.Weights
    run_force_file: bool
    output: Path
    overwrite: bool

    def run(
        self, options: RolloutConfig, split: str, *, frames: int, beyond: int, count: int | None
    ) -> dict[str, np.ndarray]:
        """Writes the rollouts, and returns each one's mean errors."""
        for name in ("rollouts.h5", "summary.json"):
            kit.output_path(self.output / name, inputs=[self.data])
        model, _, config = load(self.run_dir, self.weights)
        config = dataclasses.replace(config, run_force_file=self.run_force_file)
        if self.data is not None and not self.data.is_file():
            config = _moved_to(self.data, config)
        with float_width(config):
            case = make_case(config)
            trajectories = open_split(self.data or config.data, split, case)
            pieces = Pieces(trajectories, case.features.history, frames, count)
            _warn_if_outside(case, next(iter(pieces)))
            clear_rollouts(self.output, overwrite=self.overwrite)
            roller = Roller(case, pieces.sample(), options.batch_size)
            rollouts = roller(*et.for_inference(model), pieces, beyond=beyond)
            results = (
                (rollout, measure(case, rollout, options.metrics, options.stride))
                for rollout in tqdm(rollouts, total=len(pieces), leave=False, disable=None)
            )
            return summarize(write_rollouts(self.output, options.save, case, results))


def _moved_to(data: Path, config: Config) -> Config:
    """`config` with the box and the force of other data."""
    own, bounds = config.scene, metadata_of(data).get("bounds")
    if isinstance(bounds, list) and len(bounds) != len(own.low or ()):
        raise et.InputError(
            f"{data} has {len(bounds)} axes, unlike the run's data. Choose another."
        )
    kept = {name: getattr(own, name) for name in LEARNED_WITH}
    moved = settle(dataclasses.replace(config, data=data, scene=SceneConfig(**kept)))
    # A constant that took the place of a file in training does so here too.
    if own.force is not None and moved.scene.force is None and not config.run_force_file:
        moved = settle(dataclasses.replace(moved, scene=SceneConfig(force=own.force, **kept)))
    for trait, has in {
        "is periodic": lambda scene: scene.periodic,
        "has a force": lambda scene: bool(scene.force or scene.force_file),
    }.items():
        if has(moved.scene) != has(own):
            raise et.InputError(f"Of {data} and the run's data, only one {trait}. Choose another.")
    return moved


def _warn_if_outside(case: Case, example: dict[str, np.ndarray]) -> None:
    start = example["position"][0, example["types"] != PADDING]
    beyond = np.maximum(case.box.low - start, start - case.box.high)
    if (share := np.mean((beyond > case.radius).any(-1))) > 0.1:
        warnings.warn(
            f"{share:.0%} of the particles start outside the box, which runs from {case.box.low} "
            f"to {case.box.high}. Check their units, or give a data folder with its own bounds.",
            et.EqtrainWarning,
            stacklevel=1,
        )
