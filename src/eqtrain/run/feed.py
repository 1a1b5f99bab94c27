"""Batches on their way to the loop, from a `Loader` or from any iterable."""

import collections
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.data.loader import Loader
from eqtrain.data.source import Source
from eqtrain.run.position import ResumableIterator
from eqtrain.step.program import Program
from eqtrain.step.step import Step, require_batch_size


class Feed:
    """Reads batches ahead of the steps that take them, and places them on the devices.

    An error while reading is not raised, but kept in `error`. That lets the caller finish the steps
    before the unreadable batch, and save them, before it raises.
    """

    def __init__(self, batches: Iterable[Batch], program: Program, start: int) -> None:
        self.error: Exception | None = None
        self._ready: collections.deque[Batch] = collections.deque()
        self._program = program
        self._loader = self._iterator = None
        if isinstance(batches, Loader):
            self._loader, self._steps_per_epoch = batches, batches.steps_per_epoch
            self._stream = batches.stream(program.layout, start)
        else:
            self._iterator = ResumableIterator(batches)
            self._stream = _placed(self._iterator, program)

    def prefetch(self, count: int = 1) -> bool:
        """Gets up to `count` batches ready, and says whether at least one is."""
        try:
            while len(self._ready) < count and self.error is None:
                self._ready.append(next(self._stream))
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
        return 0 if self._loader is None else max(step - 1, 0) // self._steps_per_epoch

    def indices(self, step: int) -> Int[np.ndarray, " batch"] | None:
        """The examples of the batch that led to `step`, if they are known."""
        return None if self._loader is None else self._loader.indices(step - 1)

    def position(self) -> str | None:
        """Where the next read starts, for a checkpoint. A `Loader` needs only the step."""
        return None if self._iterator is None else self._iterator.position()

    @property
    def position_obstacle(self) -> str | None:
        """Why the iterable's state cannot be stored, if it has one that cannot."""
        return None if self._iterator is None else self._iterator.obstacle

    def seek(self, positions: Sequence[str | None]) -> bool:
        """Goes on from the positions that a checkpoint has, and says whether that was possible."""
        return self._iterator is None or self._iterator.seek(positions)

    def reread(self, step: int) -> Batch:
        """The batch that led to `step`. An iterable must be at the position before it."""
        if self._loader is not None:
            return self._program.place_batch(self._loader.batch(step - 1))
        return next(self._stream, None)

    def close(self) -> None:
        self._stream.close()


def require_trainable(batches: Any, step: Step) -> None:
    """Refuses, before anything is compiled or written, batches that `step` cannot train on."""
    if isinstance(batches, Loader):
        require_batch_size(step, batches.batch_size)
        batches.indices(0)  # This refuses a batch that is larger than the data set.
    elif _is_data_set(batches) or not _is_iterable(batches):
        raise InputError(
            f"Expected a Loader or an iterable of batches, not a {type(batches).__name__}. "
            "Wrap a data set as Loader(source, batch_size)."
        )


def _placed(batches: Iterable[Batch], program: Program) -> Generator[Batch, None, None]:
    for batch in batches:
        yield program.place_batch(batch)


def _is_data_set(source: Any) -> bool:
    """Whether iterating over `source` would give examples or columns instead of batches."""
    columns = source if isinstance(source, tuple) and source else [source]
    return isinstance(source, dict | Source) or all(hasattr(column, "shape") for column in columns)


def _is_iterable(source: Any) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")
