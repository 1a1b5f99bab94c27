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
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain._base.types import Batch
from eqtrain.data import contents
from eqtrain.run.resume.codec import decode, encode

_Sketch = list[tuple[float, float]]
_SKETCHED_VALUES = 4096


class Position(NamedTuple):
    """Where the next batch comes from."""

    text: str | None = None
    """As JSON text, or `None` if there is nothing to store."""
    obstacle: str | None = None
    """Why the state that the iterable gave cannot be stored, if so."""
    taken: tuple[Sequence[Batch], int] | None = None
    """A list and how many of its batches were taken. Hashing those can wait for a checkpoint."""

    def stored(self) -> str | None:
        if self.taken is None:
            return self.text
        return json.dumps({"__index__": self.taken[1], "contents": _digest(*self.taken)})


class ResumableIterator:
    """One pass over an iterable, whose position can be stored.

    An iterator with `get_state` and `set_state` is asked for it, as Grain's are. So is an iterable
    with `state_dict` and `load_state_dict`, as torchdata's and Hugging Face's are. A sequence has
    an index. Any other, and one whose state cannot be stored, is read again up to its position. It
    must give the same batches on the way. It is read under `mesh`, which the user had set and `fit`
    has suspended.
    """

    def __init__(self, source: Iterable[Batch], mesh: Mesh | None, *, is_stored: bool) -> None:
        self._mesh = mesh
        self._source: Any = source
        self._iterator: Any = iter(source)
        self._count = 0
        self._is_sequence = isinstance(source, Sequence)
        self._has_state = is_stored and self._own_position().text is not None
        self._is_sketched = is_stored and not (self._has_state or self._is_sequence)
        self._sketches: list[_Sketch] = []
        self._sketches_as_json = "[]"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        with contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh):
            batch = next(self._iterator)
        self._count += 1
        # The batches 1, 2, 4, 8 and so on stand for all, which costs a long run nothing.
        if self._is_sketched and self._count.bit_count() == 1:
            self._sketches[self._count.bit_length() - 1 :] = [_sketch(batch)]
            self._sketches_as_json = json.dumps(self._sketches)
        return batch

    def position(self) -> Position:
        if self._has_state:
            return self._own_position()
        if self._is_sequence:
            return Position(taken=(self._source, self._count))
        return Position(f'{{"__read__": {self._count}, "sketches": {self._sketches_as_json}}}')

    def seek(self, positions: Sequence[str | None], *, accept: bool) -> bool:
        """Goes to this process's own among the stored positions, and says whether it could.

        If it cannot, or finds other batches on the way, it refuses unless the user `accept`s that.
        """
        if len(positions) == jax.process_count():
            problem = self._restore(positions[jax.process_index()])
        elif len(set(positions)) == 1:  # They all read the same global batches.
            problem = self._restore(positions[0])
        else:
            problem = f"each of its {len(positions)} processes had a position of its own"
        if problem and not accept:
            message = f"The run cannot find its place in its {self._name}, since {problem}."
            if not begun_before_0_3.value or any(positions):
                raise InputError(
                    f"{message} Give it a new iterable that repeats the same batches, a Loader, or "
                    "an iterator with get_state and set_state. Or go on with these batches, with "
                    "accept_changes (--accept-changes)."
                )
            warn(f"{message} It starts from the first batch, as it did when it was begun.")
        return problem is None

    @property
    def _name(self) -> str:
        return type(self._source).__name__

    def _own_position(self) -> Position:
        if hasattr(self._iterator, "get_state"):
            position = self._iterator.get_state()
        elif hasattr(self._source, "state_dict"):
            position = self._source.state_dict()
        else:
            return Position()
        try:
            return Position(json.dumps(encode(position)))
        except TypeError as error:
            return Position(obstacle=f"The state of the batches ({self._name}) {error}")

    def _restore(self, stored: str | None) -> str | None:
        """Goes to a position, or as near as it can. Returns what kept it from getting there."""
        source = self._source
        match None if stored is None else json.loads(stored, object_hook=decode):
            case None:
                return "none could be stored"
            case {"__read__": count, "sketches": sketches}:
                return self._read_again(count, sketches)
            case position if hasattr(self._iterator, "set_state"):
                self._iterator.set_state(position)
            case position if hasattr(source, "load_state_dict"):
                source.load_state_dict(position)
                self._iterator = iter(source)
            case int(count) | {"__index__": count} as position if self._is_sequence:
                self._count = count
                self._iterator = (source[n] for n in range(count, len(source)))
                if isinstance(position, dict) and position["contents"] != _digest(source, count):
                    return f"the {count:,} batches that it has taken are others now"
            case _:
                return "the stored one is of another kind of iterable"
        return None

    def _read_again(self, count: int, sketches: Sequence[_Sketch]) -> str | None:
        self._is_sketched = True
        for number, batch in zip(range(1, count + 1), self, strict=False):
            stored = sketches[number.bit_length() - 1]
            if number.bit_count() == 1 and not _are_alike(self._sketches[-1], stored):
                # The run would go on with this batch, so it counts as unread.
                self._iterator, self._count = itertools.chain([batch], self._iterator), number - 1
                return f"it has taken {count:,} batches, and batch {number:,} is another one now"
        if self._count < count:
            return f"it has taken {count:,} batches, and there are only {self._count:,} now"
        return None


def _digest(batches: Sequence[Batch], count: int) -> str | None:
    """Another kind of sequence may make its batches on demand, and at random."""
    return contents.of_items(batches[:count]) if isinstance(batches, list | tuple) else None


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
