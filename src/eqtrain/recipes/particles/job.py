"""Rolling out a trained model, for the commands `rollout` and `simulate`."""

import dataclasses
import itertools
import shlex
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
    complete_config,
    make_case,
    metadata_of,
    open_split,
    x64_if_requested,
)
from eqtrain.recipes.particles.metrics import measure, summarize
from eqtrain.recipes.particles.model import load
from eqtrain.recipes.particles.outputs import (
    clear_rollouts,
    require_no_rollouts,
    reserving,
    set_rollouts_aside,
    write_rollouts,
    write_summary,
)
from eqtrain.recipes.particles.rollout import RolloutRunner
from eqtrain.recipes.particles.trajectories import Pieces


def roll_out_run(
    run_dir: Path,
    data: Path | None,
    options: RolloutConfig,
    *,
    split: str,
    frames: int,
    beyond: int,
    count: int | None,
    weights: kit.Weights,
    run_force_file: bool,
    output: Path,
    overwrite: bool,
    is_usual_output: bool,
) -> dict[str, np.ndarray]:
    """Writes rollouts of a run's model to `output`, and returns each one's mean errors.

    `data` is a data folder, one file of trajectories, or `None` for the run's own data. `frames`
    and `count` choose the `Pieces` of its `split`, and each goes on for `beyond` unscored frames.
    `options` gives the batch size, the metrics with their stride, and the formats to write.
    If any frames are scored, a summary is written too.

    Earlier results in `output` are removed with `overwrite`. Otherwise they are moved aside if that
    `is_usual_output`, and refused if the user chose it.
    """
    for name in ("rollouts.h5", "summary.json"):  # Neither may replace an input.
        kit.output_path(output / name, inputs=[data])
    if not (overwrite or is_usual_output):
        require_no_rollouts(output)
    model, state, config = load(run_dir, weights)
    config = dataclasses.replace(config, run_force_file=run_force_file)
    if data is not None and not data.is_file():
        config = _adapt_to_data(data, config)
    with x64_if_requested(config):
        case = make_case(config)
        trajectories = open_split(data or config.data, split, case)
        pieces = Pieces(trajectories, case.features.history, frames, count)
        _warn_if_outside(case, next(iter(pieces)))
        runner = RolloutRunner(case, pieces.sample(), options.batch_size)
        rollouts = runner(*et.for_inference(model, state), pieces, beyond=beyond)
        results = (
            (rollout, measure(case, rollout, options.metrics, options.stride))
            for rollout in tqdm(rollouts, total=len(pieces), leave=False, disable=None)
        )
        # Earlier results stay until there is a new one. A missing extra or a lack of memory shows
        # by then, and so costs nothing.
        results = itertools.chain([next(results)], results)
        with reserving(output):
            if overwrite:
                clear_rollouts(output)
            elif is_usual_output:
                set_rollouts_aside(output)
            else:
                require_no_rollouts(output)  # Another command may have written some by now.
            means = summarize(write_rollouts(output, options.save, case, results))
            if frames:
                write_summary(output, means)
    return means


def rollout_hint(config: Config) -> str:
    """A command that rolls out a run, with all that its data needs."""
    words, frames = ["eqtrain", "particles", "rollout", str(config.run_dir)], config.rollout.frames
    if config.data is not None and not (config.data / "valid.h5").exists():
        # No validation has shown that the trajectories are long enough for those frames.
        split, frames = "test" if (config.data / "test.h5").exists() else "train", -1
        words += ["--split", split, "--count", "1"]
    words += [] if frames == RolloutConfig.frames else ["--frames", str(frames)]
    words += ["--run-force-file"] if config.scene.force_file else []
    return f"Simulate with: {shlex.join([*words, '--save', 'h5', 'gif'])}"


def _adapt_to_data(data: Path, config: Config) -> Config:
    """A run's `config`, with the box and the force of another data folder.

    The radius and the statistics stay as in training. Data is refused if it would change which
    features the model gets: by its number of axes, by being periodic, or by having a force.
    """
    trained, bounds = config.scene, metadata_of(data).get("bounds")
    if isinstance(bounds, list) and len(bounds) != len(trained.low or ()):
        raise et.InputError(
            f"{data} has {len(bounds)} axes, unlike the run's data. Choose another."
        )
    kept = {name: getattr(trained, name) for name in LEARNED_WITH}
    adapted = complete_config(dataclasses.replace(config, data=data, scene=SceneConfig(**kept)))
    # If training used a constant force in place of a `force.py`, keep that constant, unless the new
    # data has a constant of its own or its `force.py` may run.
    if trained.force is not None and adapted.scene.force is None and not config.run_force_file:
        adapted = complete_config(
            dataclasses.replace(adapted, scene=SceneConfig(force=trained.force, **kept))
        )
    for trait, has in {
        "is periodic": lambda scene: scene.periodic,
        "has a force": lambda scene: bool(scene.force or scene.force_file),
    }.items():
        if has(adapted.scene) != has(trained):
            raise et.InputError(f"Of {data} and the run's data, only one {trait}. Choose another.")
    return adapted


def _warn_if_outside(case: Case, example: dict[str, np.ndarray]) -> None:
    """Warns if over a tenth of the particles start outside the box, which suggests wrong units."""
    start = example["position"][0, example["types"] != PADDING]
    beyond = np.maximum(case.box.low - start, start - case.box.high)
    share = np.mean((beyond > case.radius).any(-1))
    if share > 0.1:
        warnings.warn(
            f"{share:.0%} of the particles start outside the box, which runs from {case.box.low} "
            f"to {case.box.high}. Check their units, or give a data folder with its own bounds.",
            et.EqtrainWarning,
            stacklevel=1,
        )
