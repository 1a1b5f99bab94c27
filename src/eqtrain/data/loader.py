"""Batches as a pure function of the seed and the step."""

import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int

from eqtrain._base.errors import InputError, require_at_least, warn
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.data.buffers import BufferGuard, copy_arrays
from eqtrain.data.collating import is_list_of_numbers, stack
from eqtrain.data.columns import Columns
from eqtrain.data.combining import Indexable, Subset, as_source
from eqtrain.data.prefetch import default_workers, map_ahead
from eqtrain.data.sampling import sampler_for
from eqtrain.data.slips import ListOfColumns
from eqtrain.data.source import read_examples
from eqtrain.sharding import placement
from eqtrain.sharding.layout import Layout

Indices: TypeAlias = Int[np.ndarray, " batch"]
Stream: TypeAlias = Callable[[int], tuple[int, ...]]
"""For a row of a batch, the numbers that with the seed determine its transform's generator."""
T = TypeVar("T")
R = TypeVar("R")

# Independent random streams under one seed.
_SHUFFLE, _TRAIN, _EVALUATE, _DRAW, _TRAIN_DRAWN = range(5)

# Batches up to this size go to the devices several at a time. See `Loader._batches_per_transfer`.
_SMALL_BATCH_BYTES, _SMALL_BATCHES_PER_TRANSFER = 2**16, 16

_SHUFFLING = threading.Lock()


class Loader:
    """Endless training batches from a source, reshuffled each epoch.

    The batch of step `n` depends on the seed and `n` alone: not on the workers, the devices or the
    steps before. So a resumed run gets the right batch at once, without reading the earlier ones.
    Training takes whole batches only; `evaluate` and `predict` take every example once, in order.

    Args:
        source: A pytree of arrays with one row per example, or anything with `__len__` and
            `__getitem__`. A list is taken for a sequence of examples, so write `(x, y)`
            and not `[x, y]` for inputs and labels.
        batch_size: Examples per batch, over all devices and processes together.
        shuffle: Whether training visits the examples in a new order each epoch.
        seed: Determines the order of the examples, and the generator that `transform` gets.
        transform: `transform(example, rng)` returns a new example. `rng` is a NumPy generator.
        workers: Threads that read batches ahead; with 0, the caller's thread reads them.
            By default 0 for plain arrays in memory, otherwise one per core, up to 8.
        weights: Makes training draw examples with replacement, in proportion to these. Give one
            number for each example, or `"balanced"` to even out the labels or tags. Evaluation
            still takes each example once.
        collate: `collate(examples)` makes a batch from a list of examples, for instance by padding
            them, joining graphs, or adding a leaf that all share. By default they are stacked.

    >>> loader = et.Loader({"x": np.arange(7)}, batch_size=3, shuffle=False)
    >>> [loader.batch(n)["x"].tolist() for n in range(3)]
    [[0, 1, 2], [3, 4, 5], [0, 1, 2]]

    See also: `et.fit`, `et.data.split`, `et.data.open_images`, `et.data.open_arrays`.
    """

    @typechecked
    def __init__(
        self,
        source: Any,
        batch_size: int | np.integer,
        *,
        shuffle: bool = True,
        seed: int | np.integer = 0,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        workers: int | None = None,
        weights: Any = None,
        collate: Callable[[list[Any]], Batch] | None = None,
    ) -> None:
        self.batch_size, self.seed = int(batch_size), int(seed)
        require_at_least(1, batch_size=self.batch_size)
        require_at_least(0, seed=self.seed, workers=workers)
        self.source = as_source(source)
        self.shuffle = shuffle
        self.transform, self.collate = transform, collate
        self._sampler = sampler_for(self.source, weights)
        if self._sampler is not None and not shuffle and weights is not None:
            raise InputError("weights are for random draws, so they do not go with shuffle=False.")
        self._guard = BufferGuard()
        # Indexing arrays in memory is so fast that worker threads would only add overhead.
        underlying = self.source.source if isinstance(self.source, Subset) else self.source
        in_memory = isinstance(underlying, Columns) and underlying.in_memory
        self._only_indexes_memory = in_memory and transform is None and collate is None
        if workers is None:
            workers = 0 if self._only_indexes_memory else default_workers()
        self.workers = workers
        items = underlying.dataset if isinstance(underlying, Indexable) else None
        self._slip = ListOfColumns.suspect(items)
        self._must_warn = self._slip is not None and self._slip.is_likely(self.batch_size)

    @property
    def num_examples(self) -> int:
        """The length of the source."""
        return len(self.source)

    @property
    def steps_per_epoch(self) -> int:
        """The number of whole batches in the source."""
        if self.batch_size > self.num_examples:
            hint = "" if self._slip is None else f" {self._slip.hint}"
            raise InputError(
                f"The batch size {self.batch_size} exceeds the {self.num_examples} examples of "
                f"the data set, and training takes whole batches. Use at most {self.num_examples}."
                + hint
            )
        return self.num_examples // self.batch_size

    def indices(self, n: int) -> Indices:
        """The indices of the examples in batch `n`, which is the batch of step `n`."""
        epoch, position = divmod(n, self.steps_per_epoch)
        if self._sampler is not None:
            return self._sampler.draw(_generator(self.seed, _DRAW, n), self.batch_size)
        start = position * self.batch_size
        if not self.shuffle:
            return np.arange(start, start + self.batch_size)
        with _SHUFFLING:  # Otherwise each worker would compute its own copy of a new epoch's order.
            order = _permutation(self.seed, epoch, self.num_examples)
        return order[start : start + self.batch_size]

    def batch(self, n: int) -> Batch:
        """Batch `n`, as NumPy arrays."""
        return self._training_rows(n, np.arange(self.batch_size))

    def __iter__(self) -> Generator[Batch, None, None]:
        return map_ahead(self.batch, itertools.count(), self.workers)

    def stream(
        self, layout: Layout, start: int = 0, *, place: Callable[[Batch], Batch] | None = None
    ) -> Generator[Batch, None, None]:
        """The batches from `start` on, on the devices. Each process reads only its own rows.

        What `collate` makes need not be rows. If given, `place` puts that on the devices.
        """
        size = self.batch_size if self.collate is None else 0
        rows = placement.local_rows(layout.batch_sharding, size)
        group_size = self._batches_per_transfer()

        def by_rows(batch: Batch) -> Batch:
            spec = layout.batch_sharding.spec
            return placement.place_batch(
                batch, layout.mesh, lambda x: jax.tree.map(lambda _: spec, x)
            )

        def load_group(first: int) -> list[Batch]:
            if self.collate is not None:
                return [(place or by_rows)(self.batch(first))]
            if group_size == 1:
                local = self._training_rows(first, rows)
            else:
                indices = [self.indices(n)[rows] for n in range(first, first + group_size)]
                local = self.source.take(np.concatenate(indices))
            return placement.from_local_rows(
                local, layout.batch_sharding, self.batch_size, count=group_size
            )

        groups = map_ahead(
            _with_callers_x64(load_group), itertools.count(start, group_size), self.workers
        )
        with contextlib.closing(groups):
            yield from itertools.chain.from_iterable(groups)

    def _batches_per_transfer(self) -> int:
        """How many batches `stream` puts on the devices in one call.

        Each call has a fixed cost, which would add a quarter to the step of a small model. So small
        batches of arrays in memory share a call.
        """
        if not self._only_indexes_memory:
            return 1
        example = jax.tree.leaves(self.source.take(np.zeros(1, int)))
        size = self.batch_size * sum(column.nbytes for column in example)
        return _SMALL_BATCHES_PER_TRANSFER if size <= _SMALL_BATCH_BYTES else 1

    def _training_rows(self, n: int, rows: Indices) -> Batch:
        indices, epoch = self.indices(n), n // self.steps_per_epoch
        if self._sampler is not None:  # An example that is drawn again is transformed differently.
            return self._read(indices, rows, lambda row: (_TRAIN_DRAWN, n, row))
        return self._read(indices, rows, lambda row: (_TRAIN, epoch, int(indices[row])))

    def _read(self, indices: Indices, rows: Indices, stream_of: Stream) -> Batch:
        """`_read_rows`, with a hint if the source seems to be a list of columns."""
        if self._slip is None or self.collate is not None:
            return self._read_rows(indices, rows, stream_of)
        with self._slip.hinting():
            batch = self._read_rows(indices, rows, stream_of)
        if self._must_warn:
            self._must_warn = False
            warn(f"{self._slip.hint} If they are examples, join them with np.stack.")
        return batch

    def _read_rows(self, indices: Indices, rows: Indices, stream_of: Stream) -> Batch:
        """These `rows` of the batch that has the examples at `indices`.

        Each process collates the whole batch, since its shape may depend on any of the examples.
        """
        source, transform = self.source, self.transform
        if transform is None and self.collate is None:
            return source.take(indices[rows])

        def read_row(row: int) -> Any:
            # A function that works in place must not change the source's own arrays.
            index = int(indices[row])
            example = copy_arrays(source.example(index))
            if transform is None:
                return example
            rng = _generator(self.seed, *stream_of(row))
            return self._guard(functools.partial(transform, example, rng))

        if self.collate is None:
            examples = read_examples(source, indices[rows], lambda k: read_row(int(rows[k])))
            return stack(examples, lambda k: source.name(int(indices[rows[k]])))
        batch = self.collate(read_examples(source, indices, read_row))
        return jax.tree.map(np.array, batch, is_leaf=is_list_of_numbers)  # It may reuse buffers.


def evaluation_batches(
    loader: Loader, layout: Layout, *, one_of_each_size: bool = False
) -> Generator[tuple[int, int, Batch], None, None]:
    """Every example once, in order: a batch's first index, its size, and it on the devices.

    Nothing is padded, and the batches do not depend on the layout. One that the shards do not
    divide is replicated on all devices. What `collate` makes stays on the host.
    """
    edges = [*range(0, loader.num_examples, loader.batch_size), loader.num_examples]

    def load(span: tuple[int, int]) -> tuple[int, int, Batch]:
        start, stop = span
        read = functools.partial(
            loader._read, np.arange(start, stop), stream_of=lambda row: (_EVALUATE, 0, start + row)
        )
        if loader.collate is not None:
            return start, stop - start, read(np.arange(stop - start))
        divides = (stop - start) % layout.batch_shards == 0
        sharding: NamedSharding = layout.batch_sharding if divides else layout.replicated
        local = read(placement.local_rows(sharding, stop - start))
        return start, stop - start, placement.from_local_rows(local, sharding, stop - start)[0]

    spans = itertools.pairwise(edges)
    if one_of_each_size:
        spans = {stop - start: (start, stop) for start, stop in spans}.values()
    return map_ahead(_with_callers_x64(load), spans, loader.workers)


def without_stand_ins(loader: Loader) -> Loader:
    """`loader` for scoring, in which no example may count twice by replacing another."""
    loader = copy.copy(loader)
    loader.source = loader.source._readable
    return loader


def loader_settings(loader: Loader) -> dict[str, Any]:
    """The settings that determine a loader's batches, which checkpoints store to compare on
    resuming.

    The transform and `collate` are left out, since functions cannot be compared.
    """
    return {
        "examples": loader.num_examples,
        "fingerprint": loader.source.fingerprint,
        "contents": loader.source.contents,
        "batch_size": loader.batch_size,
        "shuffle": loader.shuffle,
        "seed": loader.seed,
        "weights": loader._sampler and loader._sampler.fingerprint,
    }


def _with_callers_x64(load: Callable[[T], R]) -> Callable[[T], R]:
    """`load` for other threads, which do not see a `jax.enable_x64` block around this one."""
    enabled = jax.dtypes.canonicalize_dtype(np.int64) == np.int64

    def load_alike(item: T) -> R:
        with jax.enable_x64(enabled):
            return load(item)

    return load_alike


def _generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


@functools.lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, size: int) -> Int[np.ndarray, " size"]:
    """The order of the examples in `epoch`. It is read-only, since the cache shares it."""
    order = _generator(seed, _SHUFFLE, epoch).permutation(size)
    order.flags.writeable = False
    return order
