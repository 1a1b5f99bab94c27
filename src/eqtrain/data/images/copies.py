"""Finding the examples that show the same image, and keeping them on one side of a split."""

import math
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int, Int64

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data.combining import Concatenation, View
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.source import Source, evenly_spaced

Keys = Int64[np.ndarray, " size"]

_GLANCE_BYTES, _SIZES_TO_SAMPLE, _ROWS_AT_ONCE = 1024, 1000, 1024
_MOST_BYTES_WITHOUT_SIZES = 2**31
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)

# Opening compares the splits, and `split` then needs the same keys again. Those of two stores
# can be compared if they have the same token.
_compared: weakref.WeakKeyDictionary[Source, tuple[object, Keys]] = weakref.WeakKeyDictionary()


def image_keys(sources: Sequence[Source], *, by_content: bool = True) -> list[Keys]:
    """A number for each example, equal for those of one stored image or of identical ones.

    Without `by_content`, nothing is read, and only a file that is listed twice counts.
    """
    pieces = [list(_pieces(source, np.arange(len(source)))) for source in sources]
    stores = list(dict.fromkeys(store for some in pieces for store, _, _ in some))
    keys = _by_content(stores) if by_content else {x: _by_place(x) for x in stores}
    found = [np.empty(len(source), np.int64) for source in sources]
    for result, some in zip(found, pieces, strict=True):
        for store, rows, places in some:
            result[places] = keys[store][rows]
    return found


def join_groups(groups: Int[np.ndarray, " size"], keys: Keys) -> Int[np.ndarray, " size"]:
    """The numbers `groups`, where those that share an image have become the lowest of them."""
    order = np.argsort(keys)
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    parent = list(range(groups.max() + 1))

    def root(group: int) -> int:
        while parent[group] != group:
            parent[group] = parent[parent[group]]
            group = parent[group]
        return group

    for pair in zip(*(groups[x[is_repeat]].tolist() for x in (order[1:], order[:-1])), strict=True):
        low, high = sorted(map(root, pair))
        parent[high] = low
    return np.array([root(x) for x in range(len(parent))])[groups] if is_repeat.any() else groups


def keep_apart(sources: Mapping[str, ImageSource]) -> dict[str, ImageSource]:
    """Each split without the images and the groups that a later one has too. Training is first."""
    if len(sources) == 1 or begun_before_0_3.value:
        return dict(sources)
    names, keys, kept = list(sources), image_keys(list(sources.values())), {}
    # The same data is given for every split to try a program, or to see if a model can learn it.
    are_same = all(np.array_equal(np.unique(x), np.unique(keys[0])) for x in keys[1:])
    for number, (split, source) in enumerate(sources.items()):
        later = names[number + 1 :]
        is_copy = np.isin(keys[number], np.concatenate([keys[number][:0], *keys[number + 1 :]]))
        is_shared = is_copy.copy()
        for groups in (sources[x].groups for x in later):
            if source.groups is not None and groups is not None:
                is_shared |= np.isin(source.groups, groups)
        kept[split] = source
        if not is_shared.any():
            continue
        what = " or of its groups" if (is_shared & ~is_copy).any() else ""
        examples = abridge(map(source.name, np.flatnonzero(is_shared)[:3].tolist()))
        count = f"{is_shared.sum():,} of the {len(source):,} {split} images"
        problem = f"{count} are also in {' or '.join(later)}{what}, such as {examples}."
        if are_same:
            warn(f"{problem} Scores on those say nothing about new images.")
        elif split == "train" and is_shared.all():
            fix = 'Split it by group, or set group_column to ""' if what else "Open it alone"
            raise InputError(f"{problem} That leaves nothing to train on. {fix}.")
        else:
            warn(f"{problem} They are left out of {split}.")
            kept[split] = source.select(np.flatnonzero(~is_shared))
    return {split: source for split, source in kept.items() if len(source)}


def _pieces(source: Source, rows: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Where `rows` are stored: some `StoredImages`, the rows there, and their places in `rows`."""
    if isinstance(source, ImageSource):
        yield from _pieces(source._pixels, rows)
    elif isinstance(source, View):
        yield from _pieces(source.source, source.indices[rows])
    elif isinstance(source, Concatenation):
        for part, start in zip(source.parts, source._starts, strict=False):
            places = np.flatnonzero((rows >= start) & (rows < start + len(part)))
            for store, own, inner in _pieces(part, rows[places] - start):
                yield store, own, places[inner]
    else:
        yield source, rows, np.arange(len(rows))


def _by_place(store: StoredImages) -> Keys:
    if (places := store.places()) is None:
        return np.arange(len(store)) + hash(str(id(store))) // 2
    return np.fromiter(map(hash, places), np.int64, len(store))


def _by_content(stores: Sequence[StoredImages]) -> dict[StoredImages, Keys]:
    if not all(x in _compared and _compared[x][0] is _compared[stores[0]][0] for x in stores):
        token = object()
        _compared.update({x: (token, keys) for x, keys in _compare(stores).items()})
    return {x: _compared[x][1] for x in stores}


def _compare(stores: Sequence[StoredImages]) -> dict[StoredImages, Keys]:
    """Files are told apart by their sizes, then by their middles, and only then read whole."""
    sizes = {x: x.sizes(evenly_spaced(len(x), _SIZES_TO_SAMPLE)) for x in stores}
    files = {x: sample for x, sample in sizes.items() if sample is not None}
    firsts = {x: next(x.sample(x.sample_size), (0, b""))[1] for x in stores if x not in files}
    keys = {x: _read_through(x, first) for x, first in firsts.items()}
    # A file of unknown size, as in Parquet, could be a copy of any other.
    if not files or any(isinstance(first, bytes) for first in firsts.values()):
        return keys | {x: _digests(x, range(len(x))) for x in files}
    sample = np.concatenate(list(files.values()))
    # Where nearly every size will recur, it is quicker not to ask for them.
    do_recur = 2 * (len(sample) - len(set(sample))) * sum(map(len, files)) > len(sample) ** 2
    for x in files:
        every = range(len(x))
        keys[x] = _digests(x, every, _GLANCE_BYTES) if do_recur else np.asarray(x.sizes(every))
    for limit in [None] if do_recur else [_GLANCE_BYTES, None]:
        values, counts = np.unique(np.concatenate([keys[x] for x in files]), return_counts=True)
        for x in files:
            rows = np.flatnonzero(np.isin(keys[x], values[counts > 1]))
            keys[x][rows] = _digests(x, rows.tolist(), limit)
    return keys


def _read_through(store: StoredImages, first: Any) -> Keys:
    """Digests if reading all is affordable, to judge by the `first` image."""
    if len(store) * len(_as_bytes(first)) > _MOST_BYTES_WITHOUT_SIZES:
        return _by_place(store)
    if not store._reads_batches:
        return _digests(store, range(len(store)))
    batches = np.array_split(np.arange(len(store)), math.ceil(len(store) / _ROWS_AT_ONCE))
    images = (image for rows in batches for image in store.stored_batch(rows))
    return np.array([hash((image.nbytes, image.tobytes())) for image in images])


def _digests(store: StoredImages, rows: Sequence[int], limit: int | None = None) -> Keys:
    """Python's hashes, which hold only in this process, of up to `limit` bytes in the middle."""

    def digest(row: int) -> int:
        try:
            if not isinstance(stored := store.stored(row), str):
                size = len(data := _as_bytes(stored))
                return hash((size, data[max(size - (limit or size), 0) // 2 :][:limit]))
            file = os.open(stored, _READ_BYTES)
            try:
                size = os.lseek(file, 0, os.SEEK_END)
                count = limit if limit and limit < size else size
                os.lseek(file, (size - count) // 2, os.SEEK_SET)
                return hash((size, os.read(file, count)))
            finally:
                os.close(file)
        except (OSError, InputError):  # A damaged image is reported when it is read.
            return hash((id(store), row))

    return np.fromiter(map(digest, rows), np.int64, len(rows))


def _as_bytes(stored: object) -> bytes:
    return stored if isinstance(stored, bytes) else np.asarray(stored).tobytes()
