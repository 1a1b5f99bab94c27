"""Trajectories in LagrangeBench's layout, and the windows that are cut from them."""

import bisect
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

import eqtrain as et
from eqtrain.data import read_arrays, write_arrays
from eqtrain.recipes.particles.case import NUM_TYPES, PADDING


@dataclasses.dataclass(frozen=True)
class Trajectory:
    name: str
    position: Any
    """Of the shape (frames, particles, dim). It is read when it is sliced."""
    types: Int[np.ndarray, " particles"]

    def __len__(self) -> int:
        return self.position.shape[0]

    def frames(self, start: int, stop: int) -> Float[np.ndarray, "frames particles dim"]:
        frames = np.where(self.types[:, None] == PADDING, 0, self.position[start:stop])
        if not (finite := np.isfinite(frames).all((1, 2))).all():
            raise et.InputError(
                f"Frame {start + finite.argmin()} of {self.name} has a non-finite position. "
                f"Mend it, or give a particle that does not exist the type {PADDING}."
            )
        return frames


def read_trajectories(path: Path) -> list[Trajectory]:
    """Each `position` in an HDF5 or `.npz` file, with the `particle_type` beside it.

    Without that, all particles are fluid. A `position` may also be a single frame.
    """
    arrays, found = read_arrays(path), []
    groups = [name.removesuffix("position") for name in arrays if name.split("/")[-1] == "position"]
    for group in sorted(groups, key=lambda name: (len(name), name)):
        position, name = arrays[f"{group}position"], f"{path}:{group}".rstrip(":/")
        position = position[:][None] if len(position.shape) == 2 else position
        if len(shape := position.shape) != 3 or shape[2] not in (2, 3) or not all(shape):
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
    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for number, trajectory in enumerate(trajectories):
            yield f"{number:05}/position", trajectory.position[:]
            yield f"{number:05}/particle_type", trajectory.types

    write_arrays(path, arrays())


def padded(frames: np.ndarray, types: np.ndarray, particles: int) -> dict[str, np.ndarray]:
    """An example with as many rows as the largest of its kind."""
    missing = particles - len(types)
    return {
        "position": np.pad(frames, [(0, 0), (0, missing), (0, 0)]),
        "types": np.pad(types, (0, missing), constant_values=PADDING),
    }


def fingerprint(examples: Iterable[dict[str, np.ndarray]]) -> str:
    arrays = (x.tobytes() for example in examples for x in example.values())
    return hashlib.sha256(b"".join(arrays)).hexdigest()[:16]


class Windows:
    """A source of `length` frames at a time, which start `stride` frames apart."""

    def __init__(self, trajectories: Sequence[Trajectory], length: int, stride: int = 1) -> None:
        self._trajectories, self.length, self._stride = trajectories, length, stride
        counts = (len(range(0, len(x) - length + 1, stride)) for x in trajectories)
        self._firsts = [0, *itertools.accumulate(counts)]
        self._particles = max(len(x.types) for x in trajectories)
        if not self._firsts[-1]:
            longest = max(trajectories, key=len)
            raise et.InputError(
                f"A window has {length} frames, but the longest trajectory, {longest.name}, has "
                f"{len(longest)}. Shorten the history, the unrolls or the rollouts."
            )

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        number = bisect.bisect_right(self._firsts, index) - 1
        trajectory, start = (
            self._trajectories[number],
            (index - self._firsts[number]) * self._stride,
        )
        frames = trajectory.frames(start, start + self.length)
        return padded(frames, trajectory.types, self._particles)

    def sample(self, count: int) -> list[dict[str, np.ndarray]]:
        """Evenly spaced windows."""
        return [self[int(n)] for n in np.linspace(0, len(self) - 1, min(count, len(self)))]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.sample(8))


class Pieces:
    """The first `count` examples to roll out: disjoint windows of a history and `frames` more.

    With `frames` at -1 each is a whole trajectory. With 0 it is just the last history of one, and
    a shorter one is continued backwards, at the velocity of its first frames or at rest.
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
        return map(self._example, range(0, self._count, 1 + self._count // 8))

    def _example(self, index: int) -> dict[str, np.ndarray]:
        if self._windows and self._frames > 0:
            return self._windows[index]
        trajectory = self._trajectories[index]
        frames = trajectory.frames(
            0 if self._frames else max(len(trajectory) - self._history, 0), len(trajectory)
        )
        if missing := max(self._history - len(frames), 0):
            velocity = frames[min(1, len(frames) - 1)] - frames[0]
            before = frames[0] - np.arange(missing, 0, -1)[:, None, None] * velocity
            frames = np.concatenate([before, frames])
        return padded(frames, trajectory.types, self._particles)
