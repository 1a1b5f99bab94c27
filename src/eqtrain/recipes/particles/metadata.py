"""LagrangeBench's `metadata.json`: reading it, and computing it for new trajectories."""

import dataclasses
import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import eqtrain as et
from eqtrain.recipes.particles.case import PADDING, is_kinematic
from eqtrain.recipes.particles.config import SceneConfig
from eqtrain.recipes.particles.space import Box
from eqtrain.recipes.particles.trajectories import Trajectory

_STATISTICS = {
    "velocity_mean": "vel_mean",
    "velocity_std": "vel_std",
    "acceleration_mean": "acc_mean",
    "acceleration_std": "acc_std",
}
_KEYS = _STATISTICS | {
    "low": "bounds",
    "high": "bounds",
    "periodic": "periodic_boundary_conditions",
    "radius": "default_connectivity_radius",
}
"""For each option that a scene must have, its key in `metadata.json`."""
_FRAMES_AT_ONCE = 200


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        command = f"eqtrain particles metadata {shlex.quote(str(path.parent))}"
        raise et.InputError(f"There is no {path}. Compute it with: {command}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise et.InputError(f"Could not read {path}: {error}. Mend it.") from error
    if not isinstance(content, dict):
        raise et.InputError(f"{path} must hold a JSON object. Mend it.")
    return content


def complete_scene(scene: SceneConfig, metadata: Mapping[str, Any], origin: Any) -> SceneConfig:
    """Fills in the options that `scene` leaves as `None` from `metadata`, and checks them all.

    `origin` names the metadata in error messages.
    """

    def read_numbers(key: str, rank: int) -> Any:
        """The entry `key` as a float (rank 0), a tuple (1) or a tuple of rows (2), or `None`."""
        if metadata.get(key) is None:
            return None
        try:
            values = np.array(metadata[key])
        except ValueError:
            values = np.array("ragged")  # Rows of unequal length. The check below refuses a string.
        if values.dtype.kind not in "biuf" or values.ndim != rank:
            form = ["a number", "a list of numbers", "a list of pairs"][rank]
            raise et.InputError(f"{key} in {origin} must be {form}, but is {metadata[key]!r}.")
        return tuple(values.astype(float).tolist()) if rank else float(values)

    found = {
        **{name: read_numbers(key, 1) for name, key in _STATISTICS.items()},
        "force": read_numbers("force", 1),
        "radius": read_numbers(_KEYS["radius"], 0),
        "spacing": read_numbers("dx", 0),
    }
    if bounds := read_numbers("bounds", 2):
        if len(bounds[0]) != 2:
            raise et.InputError(f"bounds in {origin} must have a low and a high end for each axis.")
        found["low"], found["high"] = zip(*bounds, strict=True)
    if flags := read_numbers(_KEYS["periodic"], 1):
        found["periodic"] = any(flags)
    if (solver_step := read_numbers("dt", 0)) is not None:
        found["frame_time"] = solver_step * (read_numbers("write_every", 0) or 1)
    scene = dataclasses.replace(
        scene, **{k: v for k, v in found.items() if getattr(scene, k) is None}
    )
    _check_scene(scene, origin)
    return scene


def _check_scene(scene: Any, origin: Any) -> None:
    """Raises if a required option is missing, or any is out of range or of the wrong length."""
    for name, value in vars(scene).items():
        flag = f"--scene.{name.replace('_', '-')}"
        if value is None and name in _KEYS:
            raise et.InputError(f"{origin} lacks {_KEYS[name]}. Add it, or give {flag}.")
        if value is None or isinstance(value, bool | str):
            continue
        lower_bound = scene.low if name == "high" else -math.inf
        lower_bound = 0 if name.endswith(("std", "radius", "spacing", "time")) else lower_bound
        fits = not isinstance(value, tuple) or len(value) == len(scene.low)
        if not (fits and np.all(np.isfinite(value) & np.greater(value, lower_bound))):
            raise et.InputError(
                f"The {name} from {origin} or {flag} is {value}. It must be finite and above "
                f"{lower_bound}, and a vector has one value for each of the {len(scene.low)} axes."
            )


def compute_metadata(
    trajectories: Sequence[Trajectory],
    *,
    bounds: Sequence[tuple[float, float]] | None,
    periodic: bool,
    radius: float | None = None,
    frame_time: float = 1.0,
) -> dict[str, Any]:
    """The content of a `metadata.json` for these trajectories.

    The statistics are those of the particles that a model predicts: all but the walls. Without
    `bounds` the box is the particles' extent, and without `radius` that is 1.45 times their
    spacing.
    """
    if bounds is None:
        if periodic:
            raise et.InputError("The size of a periodic box cannot be guessed. Give --bounds.")
        ends = [
            (x.min((0, 1)), x.max((0, 1)))
            for x in _frame_chunks(trajectories, predicted_only=False)
        ]
        bounds = list(
            zip(np.min(ends, (0, 1)).tolist(), np.max(ends, (0, 1)).tolist(), strict=True)
        )
    box = Box(*zip(*bounds, strict=True), periodic=periodic)  # pyright: ignore[reportCallIssue]
    # For each chunk of frames: the count, the sum and the sum of squares, along each axis.
    moments = {"vel": [], "acc": []}
    for frames in _frame_chunks(trajectories, predicted_only=True):
        velocities = box.displacement(frames[1:], frames[:-1])
        if not periodic and len(frames) > 1 and (np.abs(velocities) > 0.75 * box.sides).any():
            raise et.InputError(
                "A particle crosses the whole box in one frame. If the box is periodic, give "
                "--periodic and --bounds."
            )
        for name, values in {"vel": velocities, "acc": np.diff(velocities, axis=0)}.items():
            # Leave out the overlap with the next chunk, which would otherwise count twice.
            rows = values[:_FRAMES_AT_ONCE].reshape(-1, len(bounds))
            moments[name].append([np.full(len(bounds), len(rows)), rows.sum(0), (rows**2).sum(0)])
    statistics = {}
    for name, parts in moments.items():
        sums = np.sum(parts, 0)
        if not parts or not sums[0].all():
            raise et.InputError(
                "The statistics need three frames of particles that are no walls (types 1 and 2)."
            )
        mean, square = sums[1:] / sums[0]
        std = np.sqrt(np.maximum(square - mean**2, 0))
        statistics[f"{name}_mean"] = mean.tolist()
        # An axis without motion gets the deviation 1, so that normalising can divide by it.
        statistics[f"{name}_std"] = np.where(std < 1e-7, 1, std).tolist()
    spacing = _estimate_spacing(trajectories[0], box)
    return {
        "dim": len(bounds),
        "bounds": [list(pair) for pair in bounds],
        "periodic_boundary_conditions": [periodic] * len(bounds),
        "default_connectivity_radius": float(f"{1.45 * spacing:.2g}") if radius is None else radius,
        "num_particles_max": max(len(trajectory.types) for trajectory in trajectories),
        "dx": spacing,
        "dt": frame_time,
        "write_every": 1,
        **statistics,
    }


def _frame_chunks(
    trajectories: Sequence[Trajectory], *, predicted_only: bool
) -> Iterator[np.ndarray]:
    """Yields the trajectories a few frames at a time, since one may not fit into memory.

    Consecutive chunks overlap by the two frames that an acceleration needs.
    """
    for trajectory in trajectories:
        chosen = ~is_kinematic(trajectory.types) if predicted_only else trajectory.types != PADDING
        for start in range(0, len(trajectory) if chosen.any() else 0, _FRAMES_AT_ONCE):
            yield trajectory.frames(start, start + _FRAMES_AT_ONCE + 2)[:, chosen].astype(float)


def _estimate_spacing(trajectory: Trajectory, box: Box) -> float:
    """The median distance to a particle's `dim`-th nearest neighbour, in the first frame.

    On a lattice, that is the lattice's spacing. The distance to the very nearest neighbour would
    fall far below it with any disorder. At most 200 particles are sampled.
    """
    points = trajectory.frames(0, 1)[0, trajectory.types != PADDING].astype(float)
    rank = min(points.shape[1], len(points) - 1)
    distances = [
        np.partition(np.linalg.norm(box.displacement(points, point), axis=1), rank)[rank]
        for point in points[:: 1 + len(points) // 200]
    ]
    return float(f"{np.median(distances):.4g}")
