"""Trajectories in LagrangeBench's layout, and the windows that are cut from them."""

import bisect
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

import eqtrain as et
from eqtrain.data import read_arrays, write_arrays
from eqtrain.recipes.particles.case import NUM_TYPES, PADDING

_MOST_HASHED_NUMBERS = 2**24


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """The positions of a set of particles over time. `name` identifies it in error messages."""

    name: str
    position: Any
    """An array of the shape (frames, particles, dim), which may stay on disk until sliced."""
    types: Int[np.ndarray, " particles"]

    def __len__(self) -> int:
        return self.position.shape[0]

    def frames(self, start: int, stop: int) -> Float[np.ndarray, "frames particles dim"]:
        """Reads these frames, with padding particles at 0. Raises if a position is not finite."""
        frames = np.where(self.types[:, None] == PADDING, 0, self.position[start:stop])
        finite = np.isfinite(frames).all((1, 2))
        if not finite.all():
            raise et.InputError(
                f"Frame {start + finite.argmin()} of {self.name} has a non-finite position. "
                f"Mend it, or give a particle that does not exist the type {PADDING}."
            )
        return frames


def read_trajectories(path: Path) -> list[Trajectory]:
    """Opens each array called `position` in an HDF5 or `.npz` file as a trajectory.

    The types come from `particle_type` in the same group. Without that array, all particles are
    fluid. A `position` may also be a single frame, of the shape (particles, dim).
    """
    arrays, found = read_arrays(path), []
    groups = [name.removesuffix("position") for name in arrays if name.split("/")[-1] == "position"]
    # Sorting by length first puts numbered groups in numerical order: 9 before 10.
    for group in sorted(groups, key=lambda name: (len(name), name)):
        position, name = arrays[f"{group}position"], f"{path}:{group}".rstrip(":/")
        position = position[:][None] if len(position.shape) == 2 else position
        shape = position.shape
        if len(shape) != 3 or shape[2] not in (2, 3) or not all(shape):
            raise et.InputError(
                f"The position of {name} is {shape}, but must be (frames, particles, 2 or 3)."
            )
        given = arrays.get(f"{group}particle_type", arrays.get(f"{group}types"))
        types = np.zeros(shape[1]) if given is None or not given.shape else given[:]
        if (given and not given.shape) or types.shape != shape[1:2] or not _are_types(types):
            raise et.InputError(
                f"The particle_type of {name} must have one whole number from {PADDING} to "
                f"{NUM_TYPES - 1} for each of its {shape[1]:,} particles."
            )
        if (types == PADDING).all():
            raise et.InputError(f"Every particle of {name} is padding. Check its particle_type.")
        found.append(Trajectory(name, position, types.astype(np.int32)))
    if not found:
        raise et.InputError(
            f"{path} holds no trajectories. Each is a group with the arrays position and "
            "particle_type."
        )
    return found


def _are_types(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and bool(np.isin(values, range(PADDING, NUM_TYPES)).all())


def write_trajectories(path: Path, trajectories: Sequence[Trajectory]) -> None:
    """Writes an HDF5 file with one numbered group for each trajectory."""
    arrays = (
        (f"{number:05}/{name}", array)
        for number, trajectory in enumerate(trajectories)
        for name, array in (
            ("position", trajectory.position[:]),
            ("particle_type", trajectory.types),
        )
    )
    write_arrays(path, arrays)


def padded(frames: np.ndarray, types: np.ndarray, particles: int) -> dict[str, np.ndarray]:
    """An example that is filled up with padding particles, to a total of `particles`."""
    missing = particles - len(types)
    return {
        "position": np.pad(frames, [(0, 0), (0, missing), (0, 0)]),
        "types": np.pad(types, (0, missing), constant_values=PADDING),
    }


def fingerprint(examples: Iterable[dict[str, np.ndarray]]) -> str:
    """A short hash of these examples, by which resuming notices that the data has changed."""
    arrays = (x.tobytes() for example in examples for x in example.values())
    return hashlib.sha256(b"".join(arrays)).hexdigest()[:16]


def digest_of(trajectories: Sequence[Trajectory]) -> str:
    """A short hash of all trajectories: of every frame, or of evenly spaced ones in large data."""
    stride = 1 + sum(math.prod(x.position.shape) for x in trajectories) // _MOST_HASHED_NUMBERS
    return fingerprint({"position": x.position[::stride], "types": x.types} for x in trajectories)


class Windows:
    """A source for a `Loader`, whose examples are `length` consecutive frames of a trajectory.

    Windows start `stride` frames apart. All are padded to the largest number of particles.
    """

    def __init__(self, trajectories: Sequence[Trajectory], length: int, stride: int = 1) -> None:
        self._trajectories, self.length, self._stride = trajectories, length, stride
        counts = (len(range(0, len(x) - length + 1, stride)) for x in trajectories)
        self._first_indices = [0, *itertools.accumulate(counts)]
        self._particles = max(len(x.types) for x in trajectories)
        if not self._first_indices[-1]:
            longest = max(trajectories, key=len)
            raise et.InputError(
                f"A window has {length} frames, but the longest trajectory, {longest.name}, has "
                f"{len(longest)}. Lower --features.history, --pushforward.unrolls or the "
                "frames of a rollout (--rollout.frames in training, and --frames afterwards)."
            )

    def __len__(self) -> int:
        return self._first_indices[-1]

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        number = bisect.bisect_right(self._first_indices, index) - 1
        trajectory = self._trajectories[number]
        start = (index - self._first_indices[number]) * self._stride
        frames = trajectory.frames(start, start + self.length)
        return padded(frames, trajectory.types, self._particles)

    def sample(self, count: int) -> list[dict[str, np.ndarray]]:
        """Up to `count` evenly spaced windows."""
        return [self[int(n)] for n in np.linspace(0, len(self) - 1, min(count, len(self)))]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.sample(8))

    @property
    def contents_digest(self) -> str:
        return digest_of(self._trajectories)


class Pieces:
    """The first `count` parts of the trajectories to roll out. `frames` says which parts.

    Args:
        trajectories: What to cut the pieces from.
        history: The number of frames that the model is given.
        frames: If positive, the pieces are disjoint windows of a history and that many frames more.
            With -1, each is a whole trajectory. With 0, each is only the last history of a
            trajectory. One that is too short for that is extended backwards, at the velocity of its
            first two frames, or at rest if it has only one.
        count: The most pieces. By default all.
    """

    def __init__(
        self, trajectories: Sequence[Trajectory], history: int, frames: int, count: int | None
    ) -> None:
        self._trajectories, self._history, self._frames = trajectories, history, frames
        length = history + abs(frames)
        self._windows = Windows(trajectories, length, stride=length) if frames else None
        if frames == -1:
            self._trajectories = [x for x in trajectories if len(x) >= length]
        available = len(self._windows if self._windows and frames > 0 else self._trajectories)
        self._count = min(available, count or available)
        self._particles = max(len(x.types) for x in trajectories)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return map(self._example, range(self._count))

    def sample(self) -> Iterator[dict[str, np.ndarray]]:
        """Up to eight evenly spaced pieces."""
        return map(self._example, range(0, self._count, 1 + self._count // 8))

    def _example(self, index: int) -> dict[str, np.ndarray]:
        if self._windows and self._frames > 0:
            return self._windows[index]
        trajectory = self._trajectories[index]
        frames = trajectory.frames(
            0 if self._frames else max(len(trajectory) - self._history, 0), len(trajectory)
        )
        missing = self._history - len(frames)
        if missing > 0:
            velocity = frames[min(1, len(frames) - 1)] - frames[0]
            before = frames[0] - np.arange(missing, 0, -1)[:, None, None] * velocity
            frames = np.concatenate([before, frames])
        return padded(frames, trajectory.types, self._particles)
