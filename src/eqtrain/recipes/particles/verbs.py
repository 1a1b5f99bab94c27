"""The commands that use a trained simulator, given its run folder, or that prepare data."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles import vortex
from eqtrain.recipes.particles.config import Config, Format, Measure, RolloutConfig, SceneConfig
from eqtrain.recipes.particles.data import (
    measure_capacity,
    metadata_of,
    open_split,
)
from eqtrain.recipes.particles.importer import import_checkpoint
from eqtrain.recipes.particles.job import roll_out_run, rollout_hint
from eqtrain.recipes.particles.metadata import complete_scene, compute_metadata
from eqtrain.recipes.particles.metrics import tabulate
from eqtrain.recipes.particles.model import case_for_shapes, load
from eqtrain.recipes.particles.outputs import write_json
from eqtrain.recipes.particles.trajectories import Pieces, read_trajectories, write_trajectories


def rollout(
    run_dir: Path,
    data: Path | None = None,
    /,
    *,
    split: Literal["train", "valid", "test"] = "valid",
    frames: int = 20,
    beyond: int = 0,
    count: int | None = None,
    batch_size: int | None = None,
    metrics: tuple[Measure, ...] = ("mse", "mae", "e_kin"),
    stride: int = 1,
    save: tuple[Format, ...] = ("h5",),
    run_force_file: bool = False,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Simulates pieces of known trajectories, and prints the errors' means and deviations.

    Args:
        run_dir: The run folder.
        data: A data folder, whose box and force are then used, or one file of trajectories.
            By default the run's own data.
        split: The part of a data folder to use.
        frames: The frames to predict and score, or -1 for whole trajectories.
        beyond: Further frames to simulate after those, without scoring. Walls then stand still.
        count: The most pieces to simulate. By default all.
        batch_size: How many pieces to simulate at once. By default one for each device.
        metrics: What to measure. The mse is always measured.
        stride: The frames between those at which e_kin and sinkhorn are measured.
        save: The formats to write: HDF5, VTK for ParaView, LagrangeBench's pickles, animations.
        run_force_file: Allow the data's force.py to run. It can do whatever you can.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The folder to write to. By default one in the run folder's rollouts.
        overwrite: Delete earlier rollouts in that folder. Otherwise those in the default folder are
            moved aside, and an --output that holds any is refused.
    """
    options = RolloutConfig(
        frames=frames, batch_size=batch_size, metrics=metrics, stride=stride, save=save
    )
    kit.require_at_least(0, **{"--beyond": beyond})
    kit.require_at_least(1, **{"--count": count})
    name = (
        split if data is None else data.name if data.is_file() else f"{data.resolve().name}-{split}"
    )
    folder = output or run_dir / "rollouts" / name
    means = roll_out_run(
        run_dir,
        data,
        options,
        split=split,
        frames=frames,
        beyond=beyond,
        count=count,
        weights=weights,
        run_force_file=run_force_file,
        output=folder,
        overwrite=overwrite,
        is_usual_output=output is None,
    )
    print(tabulate(means), f"Wrote {folder}", sep="\n")


def simulate(
    run_dir: Path,
    scene: Path,
    /,
    *,
    frames: int = 100,
    save: tuple[Format, ...] = ("h5", "gif"),
    run_force_file: bool = False,
    weights: kit.Weights = "best",
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Simulates a new scene. Its walls stand still.

    Args:
        run_dir: The run folder.
        scene: An HDF5 or .npz file with position, whose last frames are continued, and perhaps
            particle_type. Or a data folder, whose box, force and test split are then used.
        frames: The frames to predict.
        save: The formats to write: HDF5, VTK for ParaView, LagrangeBench's pickles, animations.
        run_force_file: Allow the data's force.py to run. It can do whatever you can.
        weights: The best weights by validation, the last, or the last without their EMA.
        output: The folder to write to. By default one in the run folder's simulations.
        overwrite: Delete earlier rollouts in that folder. Otherwise those in the default folder are
            moved aside, and an --output that holds any is refused.
    """
    kit.require_at_least(1, **{"--frames": frames})
    folder = output or run_dir / "simulations" / scene.resolve().stem
    roll_out_run(
        run_dir,
        scene,
        RolloutConfig(save=save),
        split="test",
        frames=0,
        beyond=frames,
        count=None,
        weights=weights,
        run_force_file=run_force_file,
        output=folder,
        overwrite=overwrite,
        is_usual_output=output is None,
    )
    print(f"Wrote {folder}")


def metadata(
    data: Path,
    /,
    *,
    bounds: tuple[float, ...] | None = None,
    periodic: bool = False,
    radius: float | None = None,
    frame_time: float = 1.0,
    force: tuple[float, ...] | None = None,
    overwrite: bool = False,
) -> None:
    """Computes metadata.json for your own trajectories, from train.h5 alone.

    Args:
        data: The folder that holds train.h5.
        bounds: The low and the high end of each axis in turn. By default the particles' extent.
        periodic: Whether a particle that leaves on one side enters on the other.
        radius: Particles nearer than this are neighbours. By default 1.45 times their spacing.
        frame_time: The time between frames.
        force: A constant external force.
        overwrite: Replace a metadata.json that is there.
    """
    path = data / "metadata.json"
    if path.exists() and not overwrite:
        raise et.InputError(f"{path} exists already. Add --overwrite to replace it.")
    trajectories = read_trajectories(data / "train.h5")
    dim = trajectories[0].position.shape[2]
    if any(x.position.shape[2] != dim for x in trajectories):
        raise et.InputError(f"The trajectories in {data / 'train.h5'} differ in their axes.")
    pairs = list(zip(bounds[::2], bounds[1::2], strict=False)) if bounds else []
    if bounds is not None and not (len(bounds) == 2 * dim and all(a < b for a, b in pairs)):
        raise et.InputError(f"--bounds takes a low and a high end for each of the {dim} axes.")
    content = compute_metadata(
        trajectories, bounds=pairs or None, periodic=periodic, radius=radius, frame_time=frame_time
    )
    content |= {"force": list(force)} if force else {}
    # Refuse now what training would refuse later.
    complete_scene(SceneConfig(), content, "these options")
    write_json(path, content)
    print(f"Wrote {path}, with the radius {content['default_connectivity_radius']}.")


def example(folder: Path, /) -> None:
    """Writes the built-in trajectories, as an example of the format.

    Args:
        folder: The folder to make.
    """
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise et.InputError(f"{folder} exists already. Choose a new folder.")
    for split in ("train", "valid", "test"):
        write_trajectories(folder / f"{split}.h5", vortex.vortices(split))
    write_json(folder / "metadata.json", metadata_of(None))
    print(f"Wrote {folder}")


def import_(checkpoint: Path, run_dir: Path, /, *, data: Path | None = None) -> None:
    """Turns a checkpoint of LagrangeBench into a run folder, without running any of its code.

    Args:
        checkpoint: The folder that holds config.yaml, params_array.npy and perhaps best.
        run_dir: The folder to make.
        data: The data that the model was trained on, whose statistics the checkpoint lacks. By
            default the dataset.src of its config.yaml.
    """
    config = import_checkpoint(checkpoint, run_dir, data)
    print(f"Wrote {run_dir}: the {config.model.name} model, with the statistics of {config.data}.")
    print(rollout_hint(config))


VERBS = rollout, simulate, metadata, example, import_


def serving(run_dir: Path, weights: kit.Weights) -> tuple[Callable[..., Any], Any]:
    """The function that `eqtrain export` writes, and an example of its input.

    The function advances a batch of histories by one frame, in float32 and for the data's number of
    particles. It takes `position` and `types`. Kinematic particles stay where they are. In its
    result, `complete` is false for a scene whose neighbours did not fit, which happens at about
    twice as many as in the training data.

    Exporting runs no `force.py`. If the force comes from one, the function also takes the `force`
    on each particle at its newest position.
    """
    model, state, config = load(run_dir, weights)
    model = model.with_state(state)
    case = case_for_shapes(dataclasses.replace(config, float64=False))
    starts = Pieces(open_split(config.data, "train", case), case.features.history, 0, count=8)
    capacity = measure_capacity(case, starts, spare=1.0)

    def advance(row: dict[str, Array]) -> dict[str, Array]:
        history = row["position"]
        history, needed = case.advance(
            model, history, row["types"], history[-1], capacity, row.get("force")
        )
        fits = (needed.edges <= capacity.edges) & (needed.candidates <= capacity.candidates)
        return {"position": history, "complete": fits}

    start = next(iter(starts))
    inputs = {"position": start["position"][None].astype(np.float32), "types": start["types"][None]}
    if config.scene.force_file:
        inputs["force"] = np.zeros_like(inputs["position"][:, -1])
    return jax.vmap(advance), inputs


def describe(config: Config, weights: kit.Weights) -> dict[str, Any]:
    """What a user of an export must know about `serving`."""
    takes = "position (batch, history, particles, dim) in the data's units, and types"
    force = "; also force (batch, particles, dim), which is force_fn at the newest positions"
    return {
        "takes": takes + force if config.scene.force_file else takes,
        "gives": "position, a frame later, and complete, false where the neighbours did not fit",
    }
