"""Saving and restoring the position of an iterable of batches."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.types import Batch
from eqtrain.run.resume.codec import decode, encode

_Sketch = list[tuple[float, float]]
_SKETCHED_VALUES = 4096


class Position(NamedTuple):
    """Where the next batch comes from."""

    text: str | None = None
    """As JSON text, or `None` if there is nothing to store."""
    obstacle: str | None = None
    """Why the state that the iterable gave cannot be stored, if so."""


class ResumableIterator:
    """One pass over an iterable, whose position can be stored.

    An iterator with `get_state` and `set_state` is asked for it, as Grain's are. So is an iterable
    with `state_dict` and `load_state_dict`, as torchdata's and Hugging Face's are. A sequence has
    an index. Any other is read again up to its position, and must give the same batches on the way.
    It is read under `mesh`, which the user had set and `fit` has suspended.
    """

    def __init__(self, source: Iterable[Batch], mesh: Mesh | None, *, is_stored: bool) -> None:
        self._mesh = mesh
        self._source: Any = source
        self._iterator: Any = iter(source)
        self._count = 0
        has_state = hasattr(self._iterator, "get_state") or hasattr(source, "state_dict")
        self._is_sketched = is_stored and not (has_state or isinstance(source, Sequence))
        self._sketches: list[_Sketch] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        with contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh):
            batch = next(self._iterator)
        self._count += 1
        # The batches 1, 2, 4, 8 and so on stand for all, which costs a long run nothing.
        if self._is_sketched and self._count.bit_count() == 1:
            self._sketches.append(_sketch(batch))
        return batch

    def position(self) -> Position:
        if hasattr(self._iterator, "get_state"):
            position = self._iterator.get_state()
        elif hasattr(self._source, "state_dict"):
            position = self._source.state_dict()
        elif self._is_sketched:
            return Position(json.dumps({"__read__": self._count, "sketches": self._sketches}))
        else:
            return Position(json.dumps(self._count))
        try:
            return Position(json.dumps(encode(position)))
        except TypeError as error:
            return Position(obstacle=f"The state of the batches ({self._name}) {error}")

    def seek(self, positions: Sequence[str | None], *, accept: bool) -> bool:
        """Goes to this process's own among the stored positions, and says whether it could.

        Other batches on the way there are refused, unless the user `accept`s changes.
        """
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
                return stored is not None and self._restore(stored, accept)
        return self._restore(stored, accept)

    @property
    def _name(self) -> str:
        return type(self._source).__name__

    def _restore(self, stored: str | None, accept: bool) -> bool:
        source = self._source
        position = None if stored is None else json.loads(stored, object_hook=decode)
        if isinstance(position, dict) and "__read__" in position:
            return self._read_again(position["__read__"], position["sketches"], accept)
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

    def _read_again(self, count: int, sketches: Sequence[_Sketch], accept: bool) -> bool:
        for number, batch in zip(range(1, count + 1), self, strict=False):
            stored = sketches[number.bit_length() - 1]
            if number.bit_count() == 1 and not _are_alike(_sketch(batch), stored):
                problem = f"batch {number:,} is another one now"
                # The run would go on with this batch, so it counts as unread.
                self._iterator, self._count = itertools.chain([batch], self._iterator), number - 1
                del self._sketches[-1:]
                break
        else:
            if self._count == count:
                return True
            problem = f"there are only {self._count:,} now"
        if not accept:
            raise InputError(
                f"The run has taken {count:,} batches from its {self._name}. To resume, it reads "
                f"past those, but {problem}. Give it a new iterable that repeats the same batches, "
                "a Loader, or an iterator with get_state and set_state. Or go on with these "
                "batches, with accept_changes (--accept-changes)."
            )
        return False


def _sketch(batch: Batch) -> _Sketch:
    """A projection and the norm of each leaf. Unlike a hash, these survive other rounding."""
    sketch = []
    for leaf in jax.tree.leaves(batch):
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            continue
        values = np.ravel(trees.to_bits(leaf) if trees.is_key(leaf) else np.asarray(leaf))
        if jnp.issubdtype(values.dtype, np.number) or values.dtype == bool:
            values = np.real(values[:: len(values) // _SKETCHED_VALUES + 1]).astype(float)
            values = np.where(np.abs(values) < 1e100, values, 0)  # This drops NaN too.
            weights = np.cos(np.arange(len(values)))
            sketch.append((float(values @ weights), float(np.linalg.norm(values))))
    return sketch


def _are_alike(sketch: _Sketch, stored: _Sketch) -> bool:
    return len(sketch) == len(stored) and all(
        np.allclose(new, old, rtol=0, atol=1e-5 * old[1])
        for new, old in zip(sketch, stored, strict=True)
    )
