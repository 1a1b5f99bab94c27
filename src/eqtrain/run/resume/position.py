"""Saving and restoring the position of an iterable of batches."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import Mesh

from eqtrain._base.errors import warn
from eqtrain._base.types import Batch
from eqtrain.run.resume.codec import decode, encode


class Position(NamedTuple):
    """Where the next batch comes from."""

    text: str | None = None
    """As JSON text, or `None` if there is nothing to store."""
    obstacle: str | None = None
    """Why the state that the iterable gave cannot be stored, if so."""


class ResumableIterator:
    """One pass over an iterable, whose position can be stored if the iterable allows it.

    Three kinds do: an iterator with `get_state` and `set_state`, as Grain has; an iterable with
    `state_dict` and `load_state_dict`, as torchdata and Hugging Face have; and a sequence.
    It is read under `mesh`, which the user had set and `fit` has suspended.
    """

    def __init__(self, source: Iterable[Batch], mesh: Mesh | None) -> None:
        self._mesh = mesh
        self._source: Any = source
        self._iterator: Any = iter(source)
        self._count = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        with contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh):
            batch = next(self._iterator)
        self._count += 1
        return batch

    def position(self) -> Position:
        if hasattr(self._iterator, "get_state"):
            position = self._iterator.get_state()
        elif hasattr(self._source, "state_dict"):
            position = self._source.state_dict()
        else:
            return Position(json.dumps(self._count) if isinstance(self._source, Sequence) else None)
        try:
            return Position(json.dumps(encode(position)))
        except TypeError as error:
            return Position(obstacle=f"The state of the batches ({self._name}) {error}")

    def seek(self, positions: Sequence[str | None]) -> bool:
        """Goes to this process's own among the stored positions, or warns and returns False."""
        if len(positions) == jax.process_count():
            stored = positions[jax.process_index()]
        else:
            # If all processes were at one position, they probably all read the same global batches.
            stored = positions[0] if len(set(positions)) == 1 else None
            if any(positions):
                outcome = "start over" if stored is None else "go on from the one position stored"
                warn(
                    f"The position of the batches ({self._name}) was stored for {len(positions)} "
                    f"processes, and there are now {jax.process_count()}. All {outcome}, so the "
                    "run may repeat or miss data. A Loader resumes exactly on any number."
                )
                return stored is not None and self._restore(stored)
        return self._restore(stored)

    @property
    def _name(self) -> str:
        return type(self._source).__name__

    def _restore(self, stored: str | None) -> bool:
        source = self._source
        position = None if stored is None else json.loads(stored, object_hook=decode)
        if position is not None and hasattr(self._iterator, "set_state"):
            self._iterator.set_state(position)
        elif position is not None and hasattr(source, "load_state_dict"):
            source.load_state_dict(position)
            self._iterator = iter(source)
        elif isinstance(position, int) and isinstance(source, Sequence):
            self._count = position
            self._iterator = (source[n] for n in range(position, len(source)))
        else:
            warn(
                f"The position of the batches ({self._name}) cannot be restored, so the resumed "
                "run will repeat or miss data. Use a Loader, or an iterator with get_state and "
                "set_state."
            )
            return False
        return True
