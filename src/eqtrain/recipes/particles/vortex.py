"""The built-in data: passive tracers in a decaying Taylor–Green vortex.

The flow is given by its formula, and the tracers do not act on each other. So this shows the
recipe at work, and is far easier to learn than a fluid.
"""

import functools
import math

import numpy as np
from jaxtyping import Float

from eqtrain.recipes.particles.trajectories import Trajectory

BOUNDS, FRAME_TIME = [(0.0, 1.0)] * 2, 0.02
_TRAJECTORIES = {"train": 24, "valid": 4, "test": 4}
_SIDE, _FRAMES, _SUBSTEPS, _DECAY = 20, 52, 4, 0.5
RADIUS = 1.6 / _SIDE


@functools.cache
def vortices(split: str) -> list[Trajectory]:
    """The trajectories of `split`, which are the same on every call and in every process."""
    rng = np.random.default_rng(list(_TRAJECTORIES).index(split))
    return [
        Trajectory(
            f"vortex {number} of {split}", _simulate_tracers(rng), np.zeros(_SIDE**2, np.int32)
        )
        for number in range(_TRAJECTORIES[split])
    ]


def _simulate_tracers(rng: np.random.Generator) -> Float[np.ndarray, "frames particles 2"]:
    """The paths of a jittered lattice of tracers, in a vortex of random centre and speed."""
    centre, speed, dt = rng.random(2), rng.uniform(0.5, 1), FRAME_TIME / _SUBSTEPS

    def flow(points: np.ndarray, time: float) -> np.ndarray:
        x, y = (math.tau * (points - centre)).T
        direction = np.column_stack([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y)])
        return speed * math.exp(-_DECAY * time) * direction

    lattice = np.indices((_SIDE, _SIDE)).reshape(2, -1).T
    path = [(lattice + rng.uniform(0.3, 0.7, lattice.shape)) / _SIDE]
    # Integrate by the midpoint method, with several steps for each frame.
    for time in dt * np.arange((_FRAMES - 1) * _SUBSTEPS):
        halfway = path[-1] + dt / 2 * flow(path[-1], time)
        path.append(path[-1] + dt * flow(halfway, time + dt / 2))
    return (np.array(path[::_SUBSTEPS]) % 1).astype(np.float32)
