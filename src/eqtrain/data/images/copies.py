"""Finding the examples that show the same image, and keeping them on one side of a split."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Int, Int64

from eqtrain._base.errors import InputError, abridge, warn
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data.combining import Concatenation, Subset
from eqtrain.data.images.dataset import ImageSource, _Resized
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.source import Source

Keys = Int64[np.ndarray, " size"]

_TAIL_BYTES, _ROWS_AT_ONCE = 4096, 1024
_MOST_BYTES_WITHOUT_SIZES = 2**31


def image_keys(sources: Sequence[Source], *, by_content: bool = True) -> list[Keys]:
    """A number for each example, equal for those of one stored image or of identical ones.

    Only files of the same size are compared, first by their ends, and then whole. Without
    `by_content`, nothing is read, and only a file that is listed twice counts.
    """
    pieces = [list(_pieces(source, np.arange(len(source)))) for source in sources]
    stores = list({id(store): store for some in pieces for store, _, _ in some}.values())
    own = _by_content(stores) if by_content else list(map(_by_place, stores))
    keys = dict(zip(map(id, stores), own, strict=True))
    found = [np.empty(len(source), np.int64) for source in sources]
    for result, some in zip(found, pieces, strict=True):
        for store, rows, places in some:
            result[places] = keys[id(store)][rows]
    return found


def join_groups(groups: Int[np.ndarray, " size"], keys: Keys) -> Int[np.ndarray, " size"]:
    """The numbers `groups`, where those that share an image have become the lowest of them."""
    order = np.argsort(keys, kind="stable")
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
        if is_copy.all():  # The same data was given twice, as to see whether a model can learn it.
            warn(f"{problem} Scores on those say nothing about new images.")
        elif is_shared.all():
            raise InputError(f'{problem} Split it by group, or set group_column to "".')
        else:
            warn(f"{problem} They are left out of {split}.")
            kept[split] = source.select(np.flatnonzero(~is_shared))
    return kept


def _pieces(source: Source, rows: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
    """Where `rows` are stored: a source, the rows in that, and their places among `rows`."""
    if isinstance(source, ImageSource | _Resized):
        yield from _pieces(source._pixels, rows)
    elif isinstance(source, Subset):
        yield from _pieces(source.source, source.indices[rows])
    elif isinstance(source, Concatenation):
        for part, start in zip(source.parts, source._starts, strict=False):
            places = np.flatnonzero((rows >= start) & (rows < start + len(part)))
            for store, own, inner in _pieces(part, rows[places] - start):
                yield store, own, places[inner]
    else:
        yield source, rows, np.arange(len(rows))


def _by_place(store: Source) -> Keys:
    places = store.places() if isinstance(store, StoredImages) else None
    if places is None:
        return np.arange(len(store)) + hash(str(id(store))) // 2
    return np.fromiter(map(hash, places), np.int64, len(store))


def _by_content(stores: Sequence[Source]) -> list[Keys]:
    keys = list(map(_first_keys, stores))
    for tail in _TAIL_BYTES, None:
        values, counts = np.unique(np.concatenate(keys), return_counts=True)
        for store, own in zip(stores, keys, strict=True):
            if isinstance(store, StoredImages) and (sizes := store.sizes) is not None:
                is_open = np.isin(own, values[counts > 1]) & (sizes > (0 if tail else _TAIL_BYTES))
                rows = zip(np.flatnonzero(is_open).tolist(), sizes[is_open].tolist(), strict=True)
                own[is_open] = [_digest(store, row, size, tail) for row, size in rows]
    return keys


def _first_keys(store: Source) -> Keys:
    """The sizes, or where those are not known, digests if reading all is affordable."""
    if not isinstance(store, StoredImages):
        return _by_place(store)
    if (sizes := store.sizes) is not None:
        return np.where(sizes > 0, sizes, -1 - np.arange(len(store)) - id(store))
    _, first = next(store.sample(store.sample_size), (0, b""))
    if len(store) * len(_as_bytes(first)) > _MOST_BYTES_WITHOUT_SIZES:
        return _by_place(store)
    if not store._reads_batches:
        return np.array([_digest(store, row, 0, None) for row in range(len(store))], np.int64)
    batches = np.array_split(np.arange(len(store)), math.ceil(len(store) / _ROWS_AT_ONCE))
    return np.array([hash(x.tobytes()) for rows in batches for x in store.stored_batch(rows)])


def _digest(store: StoredImages, row: int, size: int, tail: int | None) -> int:
    """Python's hash, which holds only in this process."""
    try:
        if not isinstance(stored := store.stored(row), str):
            return hash((size, _as_bytes(stored)[-(tail or 0) :]))
        file = os.open(stored, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            if tail and size > tail:
                os.lseek(file, size - tail, os.SEEK_SET)
            return hash((size, os.read(file, min(size, tail or size))))
        finally:
            os.close(file)
    except (OSError, InputError):  # A damaged image is reported when it is read.
        return hash((id(store), row))


def _as_bytes(stored: object) -> bytes:
    return stored if isinstance(stored, bytes) else np.asarray(stored).tobytes()
