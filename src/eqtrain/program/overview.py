"""What a training program says about its images before it starts."""

from collections.abc import Mapping, Sequence

import numpy as np

from eqtrain._base.errors import abridge
from eqtrain.data.images.dataset import ImageSource

_MOST_ROWS, _ROWS_AT_EACH_END = 20, 5


def describe_splits(train: ImageSource, valid: ImageSource | None) -> str:
    """The sizes of the splits, and then their classes with counts, or else their targets."""
    parts = {"train": train} | ({"valid": valid} if valid else {})
    held_out = f"{_size(valid)} for validation" if valid else "none for validation"
    lines = [f"{_size(train)} for training, and {held_out}."]
    if train.classes is not None:
        lines += _describe_classes(train.classes, parts)
    if train.targets is not None:
        columns = train.targets.reshape(len(train), -1).T.astype(np.float64)
        each = (
            f"  {name}: mean {x.mean():.4g}, deviation {x.std():.4g}, from {x.min():.4g} to "
            f"{x.max():.4g}"
            for name, x in zip(train.target_names or ["The target"], columns, strict=True)
        )
        lines.append(abridge(each, limit=_MOST_ROWS, separator="\n"))
    return "\n".join(lines)


def _size(images: ImageSource) -> str:
    size = _count(len(images), "image")
    if images.groups is None:
        return size
    return f"{size} in {_count(len(np.unique(images.groups)), 'group')}"


def _count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def _describe_classes(classes: Sequence[str], parts: Mapping[str, ImageSource]) -> list[str]:
    """A table of counts. Of many classes, it has only the commonest and the rarest."""
    counts = {}
    for split, images in parts.items():
        if images.tags is not None:
            counts[split] = images.tags.sum(0)
        elif images.labels is not None:
            counts[split] = np.bincount(images.labels, minlength=len(classes))
    kind = "classes" if parts["train"].tags is None else "tags"

    def row(index: int) -> list[str]:
        return [classes[index], *(f"{some[index]:,}" for some in counts.values())]

    rows = [[_count(len(classes), "tag" if kind == "tags" else "class"), *counts]]
    if len(classes) <= _MOST_ROWS:
        rows += map(row, range(len(classes)))
    else:
        order, ends = np.argsort(-counts["train"], kind="stable").tolist(), _ROWS_AT_EACH_END
        between = [f"({len(classes) - 2 * ends:,} more)", *[""] * len(counts)]
        rows += [*map(row, order[:ends]), between, *map(row, order[-ends:])]
    width = max(len(name) for name, *_ in rows)
    lines = [
        f"  {name:<{width}}{''.join(f'{n:>11}' for n in rest)}".rstrip() for name, *rest in rows
    ]
    for split, some in counts.items():
        if absent := [repr(classes[index]) for index in np.flatnonzero(some == 0).tolist()]:
            lines.append(f"These {kind} have no image in {split}: {abridge(absent)}.")
    return lines
