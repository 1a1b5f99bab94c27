"""Dividing a source in two, and joining or mixing several."""

import dataclasses
import heapq
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int, Shaped

from eqtrain._base.errors import InputError, abridge, require_at_least
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain._base.typecheck import typechecked
from eqtrain.data import naming
from eqtrain.data.combining import Concatenation, Mixture, Subset, as_source
from eqtrain.data.images import classes, copies
from eqtrain.data.images.dataset import ImageSource
from eqtrain.data.sampling import checked_weights
from eqtrain.data.source import Source


@typechecked
def split(
    source: Any,
    fraction: float,
    *,
    seed: int | np.integer = 0,
    groups: Shaped[np.ndarray | jax.Array, " size"] | Sequence[Any] | None = None,
    find_copies: bool = True,
) -> tuple[Any, Any]:
    """Holds out a random part of `source`, and returns `(rest, held_out)`.

    Use it to make a validation set. Both parts are sources with at least one example, in the
    original order. The parts of an `ImageSource` are `ImageSource`s, in which identical images
    stay on one side.

    Args:
        source: Anything that a `Loader` takes.
        fraction: The share of the examples to hold out, between 0 and 1.
        seed: Determines which examples are held out.
        groups: One value per example, such as its patient. Equal values stay on one side, so
            the share is met as nearly as whole groups allow. By default an `ImageSource`'s own.
        find_copies: Whether to compare what images hold. Otherwise only a file that is listed
            twice counts as the same.

    >>> patients = ["a", "a", "b", "b", "c", "c"]
    >>> train, valid = et.data.split(np.arange(6), 1 / 3, groups=patients)
    >>> len(train), [int(x) for x in valid]
    (4, [4, 5])

    See also: `et.data.concatenate`, `et.Loader`.
    """
    whole = as_source(source)
    source = whole.source if isinstance(whole, Mixture) else whole
    require_at_least(0, seed=int(seed))
    if not 0 < fraction < 1:
        raise InputError(f"The fraction to hold out lies between 0 and 1, but is {fraction}.")
    held = _hold_out(
        _groups_of(source, groups, find_copies=find_copies), fraction, np.random.default_rng(seed)
    )

    def part(indices: Int[np.ndarray, " part"]) -> Any:
        own = source.select(indices) if isinstance(source, ImageSource) else Subset(source, indices)
        return Mixture(own, whole.weights[indices]) if isinstance(whole, Mixture) else own

    return part(np.flatnonzero(~held)), part(np.flatnonzero(held))


def assign_folds(images: ImageSource, count: int) -> Int[np.ndarray, " size"]:
    """For each image, which of `count` folds it belongs to. No group is in two of them.

    The folds are as equal in size as whole groups allow, and get like shares of each class. They
    depend on the data alone, so that runs with different seeds still agree on them.
    """
    _, first, group_of, sizes = np.unique(
        _groups_of(images, None), return_index=True, return_inverse=True, return_counts=True
    )
    if len(sizes) < count:
        what = "images" if len(sizes) == len(images) else "groups"
        raise InputError(f"{count} folds need as many {what}, but there are {len(sizes)}.")
    labels = np.zeros(len(sizes)) if images.labels is None else images.labels[first]
    chance = np.random.default_rng(0).permutation(len(sizes))
    # The largest groups go first, each to the smallest fold. Groups of one size are thus dealt out
    # in turn, and class by class.
    folds, loads = np.empty(len(sizes), int), [(0, fold) for fold in range(count)]
    for group in np.lexsort((chance, labels, -sizes)).tolist():
        load, folds[group] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[group]), int(folds[group])))
    return folds[group_of]


def _groups_of(source: Any, groups: Any, *, find_copies: bool = True) -> Int[np.ndarray, " size"]:
    """A number for each example, equal for those that must stay on one side."""
    if groups is None and isinstance(source, ImageSource):
        groups = source.groups
    groups = np.arange(len(source)) if groups is None else np.asarray(groups)
    if groups.shape != (len(source),):
        raise InputError(
            f"groups has the shape {groups.shape}, but needs one value for each of the "
            f"{len(source):,} examples."
        )
    if groups.dtype.kind in "fO":  # Only floats and objects can be missing.
        # Only NaN differs from itself.
        missing = [row for row, x in enumerate(groups.tolist()) if x is None or x != x]
        if missing:
            raise InputError(f"These examples have no group: {abridge(missing)}. Give each one.")
    groups = np.unique(groups, return_inverse=True)[1]
    if not isinstance(source, ImageSource):
        return groups
    (keys,) = copies.image_keys([source], by_content=find_copies and not begun_before_0_3.value)
    if (keys == keys[0]).all():  # Of images that are all the same, none can be new.
        (keys,) = copies.image_keys([source], by_content=False)
    return copies.join_groups(groups, keys)


def _hold_out(
    groups: Int[np.ndarray, " size"], fraction: float, rng: np.random.Generator
) -> Bool[np.ndarray, " size"]:
    """A mask of the examples to hold out: whole groups, drawn at random."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        what = "example" if len(groups) == 1 else "group"
        raise InputError(
            f"The data set has only one {what}, and a split needs at least two. "
            "Hold nothing out, as with --valid-fraction 0."
        )
    order = rng.permutation(len(sizes))
    # Take as many of the shuffled groups as come nearest to the fraction, but never all of them.
    totals = sizes[order].cumsum()[:-1]
    count = 1 + np.abs(totals - fraction * len(groups)).argmin()
    return np.isin(group_of, order[:count])


def concatenate(sources: Sequence[Any]) -> Any:
    """Joins `sources` into one, which has their examples one source after another.

    Use it to train on several data sets, each in proportion to its size. Joining `ImageSource`s
    gives an `ImageSource`, in which classes of the same name are one class.

    >>> [int(x) for x in et.data.concatenate([np.arange(2), [7, 8]])]
    [0, 1, 7, 8]

    See also: `et.data.mix`, `et.data.split`.
    """
    parts = _as_sources("concatenate", sources)
    if any(isinstance(part, Mixture) for part in parts):
        return _mixture(parts, [None] * len(parts))
    images = [part for part in parts if isinstance(part, ImageSource)]
    return _concatenate_images(images) if len(images) == len(parts) else Concatenation(parts)


def mix(sources: Sequence[Any], weights: Sequence[float] | np.ndarray) -> Source:
    """Joins `sources` so that a `Loader` draws from each in a chosen share, whatever their sizes.

    Use it to keep a large data set from drowning out a small one. The examples are those of
    `concatenate(sources)`, and evaluation takes each of them once. Training draws with replacement,
    and an epoch has as many examples as all sources together.

    Args:
        sources: Anything that a `Loader` takes.
        weights: One number for each source. They need not add up to 1.

    >>> mixed = et.data.mix([np.zeros(1990), np.ones(10)], weights=[0.7, 0.3])
    >>> round(float(et.Loader(mixed, batch_size=2000).batch(0).mean()), 1)
    0.3

    See also: `et.data.concatenate`, `et.Loader`.
    """
    parts = _as_sources("mix", sources)
    return _mixture(parts, checked_weights(weights, len(parts), "sources"))


def _mixture(parts: Sequence[Source], shares: Iterable[float | None]) -> Mixture:
    """A part without a share counts by its size. One that is a mixture keeps its proportions."""
    sources, weights = [], []
    for part, share in zip(parts, shares, strict=True):
        own = part.weights if isinstance(part, Mixture) else np.ones(len(part))
        sources.append(part.source if isinstance(part, Mixture) else part)
        own = own / (own.mean() or 1)
        weights.append(own if share is None else share * own / len(part))
    return Mixture(concatenate(sources), np.concatenate(weights))


def _as_sources(verb: str, sources: Any) -> list[Source]:
    if not isinstance(sources, list | tuple) or not sources:
        raise InputError(f"{verb} takes a list of one or more sources.")
    return list(map(as_source, sources))


def _concatenate_images(parts: Sequence[ImageSource]) -> ImageSource:
    """Joins image sources, which must have the same channels and kinds of annotation."""

    def describe(part: ImageSource) -> str:
        kinds = [name for name in part._annotations if name != "groups"]
        return ", ".join([f"channels={part.channels}", *kinds, *(part.target_names or ())])

    for position, part in enumerate(parts):
        if describe(part) != describe(parts[0]):
            raise InputError(
                f"Source 0 has {describe(parts[0])}, but source {position} has {describe(part)}. "
                "Open them alike."
            )
    # Parts with different classes are renumbered by the union of their class names.
    if len({part.classes for part in parts}) > 1:
        union = naming.sort_classes(name for part in parts for name in part.classes or ())
        parts = [classes.renumbered(part, union) for part in parts]
    if any(part.groups is not None for part in parts):
        parts = [
            dataclasses.replace(x, groups=np.char.mod(f"unknown in {n} %d", np.arange(len(x))))
            if x.groups is None
            else x
            for n, x in enumerate(parts)
        ]
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in parts[0]._annotations
    }
    return dataclasses.replace(
        parts[0],
        _pixels=Concatenation([part._pixels for part in parts]),
        replace_unreadable=any(part.replace_unreadable for part in parts),
        _assumed_grey=any(part._assumed_grey for part in parts),
        replaced={},
        **joined,
    )
