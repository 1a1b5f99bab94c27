"""Giving sources that number their classes differently one numbering, by the classes' names."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from eqtrain._base.errors import abridge, warn
from eqtrain.data import naming
from eqtrain.data.images.dataset import ImageSource


def renumbered(source: ImageSource, classes: Sequence[str]) -> ImageSource:
    """`source` with labels or tags that index `classes`, which has all that its images show."""
    if source.classes is None or source.classes == tuple(classes):
        return source
    position = {naming.class_key(name): i for i, name in enumerate(classes)}
    position |= {name: i for i, name in enumerate(classes)}
    keys = (name if name in position else naming.class_key(name) for name in source.classes)
    new = np.array([position.get(key, -1) for key in keys], np.int32)
    if source.tags is None:
        return dataclasses.replace(source, labels=new[source.labels], classes=tuple(classes))
    tags = np.zeros((len(source), len(classes)), bool)
    tags[:, new[new >= 0]] = source.tags[:, new >= 0]
    return dataclasses.replace(source, tags=tags, classes=tuple(classes))


def share_classes(sources: Mapping[str, ImageSource]) -> dict[str, ImageSource]:
    """The splits with the training split's classes, followed by any that only the others show."""
    own = sources["train"].classes
    if own is None:
        return dict(sources)
    known = set(map(naming.class_key, own))
    shown = (name for source in sources.values() for name in shown_classes(source))
    unseen = naming.sort_classes(name for name in shown if naming.class_key(name) not in known)
    if unseen:
        warn(
            f"The training images have no class {abridge(map(repr, unseen))}, which other splits "
            f"have. Classes are matched by name, and theirs are {abridge(map(repr, own))}."
        )
    return {split: renumbered(source, (*own, *unseen)) for split, source in sources.items()}


def shown_classes(source: ImageSource) -> list[str]:
    """The classes that at least one image has."""
    if source.classes is None:
        return []
    labels = source.labels if source.tags is None else np.flatnonzero(source.tags.any(0))
    return [source.classes[label] for label in np.unique(np.asarray(labels))]
