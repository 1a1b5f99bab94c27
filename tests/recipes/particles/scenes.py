"""Small scenes, whose truth has a closed form."""

import json

import h5py
import numpy as np

from eqtrain.recipes.particles.case import Case, Scale
from eqtrain.recipes.particles.config import FeatureConfig
from eqtrain.recipes.particles.space import Box

GRAVITY = np.array([0, -4e-4])
TYPES = np.array([1, 2, 3] + [0] * 13)


def falling(seed, frames=30, count=16):
    """Particles that fall together, beside a wall and a moving wall."""
    rng, time = np.random.default_rng(seed), np.arange(frames)[:, None, None]
    start = rng.uniform(1.2, 1.8, (count, 2))
    path = start + time * (1.5 - start) / 40 + GRAVITY * time**2 / 2
    path[:, 0], path[:, 1] = start[0], start[1] + time[:, 0] * [0.002, 0]
    return path.astype("f4"), TYPES[:count]


def write_split(path, trajectories):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for number, (position, types) in enumerate(trajectories):
            file[f"{number:05}/position"], file[f"{number:05}/particle_type"] = position, types


def write_folder(folder, **changes):
    write_split(folder / "train.h5", [falling(0), falling(1, count=12)])
    write_split(folder / "valid.h5", [falling(2), falling(3, count=12)])
    metadata = {
        "bounds": [[1, 2], [1, 2]],
        "periodic_boundary_conditions": [False] * 3,
        "default_connectivity_radius": 0.15,
        "vel_mean": [0, 0],
        "vel_std": [0.01, 0.01],
        "acc_mean": [0, 0],
        "acc_std": [4e-4, 4e-4],
    }
    (folder / "metadata.json").write_text(json.dumps(metadata | changes))
    return folder


def case(dim=2, periodic=False, force=None, **features):
    scales = (Scale((0.0,) * dim, (std,) * dim) for std in (0.01, 4e-4))
    box = Box((1.0,) * dim, (2.0,) * dim, periodic)
    return Case(box, 0.3, *scales, FeatureConfig(**features), force)
