"""Batches on their way to the loop: from a `Loader`, from any iterable, or none at all."""

import collections
import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.data.loader import Loader
from eqtrain.data.source import Source
from eqtrain.run.phases import Stage, stage_of
from eqtrain.run.position import ResumableIterator
from eqtrain.step.step import Step, place_batch_for, require_batch_size


class Feed:
    """Reads batches ahead of the steps that take them, and places them on the devices.

    An error while reading is not raised, but kept in `error`. That lets the caller finish the steps
    before the unreadable batch, and save them, before it raises.
    """

    def __init__(self, stages: Sequence[Stage], steps_taken: int) -> None:
        self.error: Exception | None = None
        self._stages = stages
        self._ready: collections.deque[Batch] = collections.deque()
        self._steps_read = steps_taken
        self._iterator: ResumableIterator | None = None
        self._stage: Stage | None = None
        self._open(self._stage_of(steps_taken + 1))

    def prefetch(self, count: int = 1) -> bool:
        """Gets up to `count` batches ready, and says whether at least one is."""
        try:
            while len(self._ready) < count and self.error is None:
                self._ready.append(self._read())
        except StopIteration:
            pass
        except Exception as error:
            self.error = error
        return bool(self._ready)

    def take(self) -> list[Batch]:
        """Hands over the batches that are ready."""
        batches = list(self._ready)
        self._ready.clear()
        return batches

    def epoch(self, step: int) -> int:
        """The epoch of the batch that led to `step`. An iterable has only epoch 0."""
        loader = self._stage_of(step).batches
        return max(step - 1, 0) // loader.steps_per_epoch if isinstance(loader, Loader) else 0

    def indices(self, step: int) -> Int[np.ndarray, " batch"] | None:
        """The examples of the batch that led to `step`, if they are known."""
        loader = self._stage_of(step).batches
        return loader.indices(step - 1) if isinstance(loader, Loader) else None

    def position(self) -> str | None:
        """Where the next read starts, for a checkpoint. A `Loader` needs only the step."""
        return None if self._iterator is None else self._iterator.position()

    @property
    def position_obstacle(self) -> str | None:
        """Why the iterable's state cannot be stored, if it has one that cannot."""
        return None if self._iterator is None else self._iterator.obstacle

    def seek(self, positions: Sequence[str | None], step: int) -> bool:
        """Goes on from the positions that were stored after `step`, and says whether it could."""
        self._steps_read = step
        stage = self._stage_of(step + 1)
        if stage is not self._stage or self._iterator is None:
            self._open(stage)
        # When new batches begin, the stored positions are those of the old ones.
        begins = step > 0 and step == stage.batches_start
        return self._iterator is None or begins or self._iterator.seek(positions)

    def reread(self, *, is_possible: bool) -> Batch:
        """The batch after the position that `seek` went to, or else `None` in its place."""
        if is_possible and self.prefetch():
            return self.take()[0]
        self._steps_read += 1
        return None

    def close(self) -> None:
        self._stream.close()

    def _stage_of(self, step: int) -> Stage:
        return self._stages[stage_of(self._stages, step)]

    def _read(self) -> Batch:
        stage = self._stage_of(self._steps_read + 1)
        if stage is not self._stage:
            self._open(stage)
        batch = next(self._stream)
        self._steps_read += 1
        return batch

    def _open(self, stage: Stage) -> None:
        previous, self._stage = self._stage, stage
        if previous is not None:
            self.close()
        if isinstance(stage.batches, Loader):
            self._iterator = None
            self._stream = stage.batches.stream(stage.step.layout, self._steps_read)
        elif stage.batches is None:
            self._iterator = None
            self._stream = _placed(itertools.repeat(None), stage.step)
        else:
            goes_on = previous is not None and previous.batches_start == stage.batches_start
            if self._iterator is None or not goes_on:
                self._iterator = ResumableIterator(stage.batches)
            self._stream = _placed(self._iterator, stage.step)


def require_trainable(batches: Any, step: Step) -> None:
    """Refuses, before anything is compiled or written, batches that `step` cannot train on."""
    if isinstance(batches, Loader):
        require_batch_size(step, batches.batch_size)
        batches.indices(0)  # This refuses a batch that is larger than the data set.
    elif batches is None:
        place_batch_for(step, None)
    else:
        require_batches(batches, "'batches'")


def require_batches(batches: Any, name: str) -> None:
    """Refuses what is no iterable of batches, such as a data set of single examples."""
    if _is_data_set(batches) or not _is_iterable(batches):
        raise InputError(
            f"{name} must be a Loader or an iterable of batches, but is {type(batches).__name__}. "
            "Wrap a data set as Loader(source, batch_size)."
        )


def _placed(batches: Iterable[Batch], step: Step) -> Generator[Batch, None, None]:
    for batch in batches:
        yield place_batch_for(step, batch)


def _is_data_set(source: Any) -> bool:
    """Whether iterating over `source` would give examples or columns instead of batches."""
    columns = source if isinstance(source, tuple) and source else [source]
    return isinstance(source, dict | Source) or all(hasattr(column, "shape") for column in columns)


def _is_iterable(source: Any) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")
