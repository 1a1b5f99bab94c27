"""A source's labels, tags and targets by name, which then hold without the source."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from eqtrain.data.images.dataset import ImageSource


def truths_by_name(images: ImageSource) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each image's name, with those of its `"label"`, `"tags"` and `"target"` that are known."""
    classes, target_names = images.classes or (), images.target_names
    for index in range(len(images)):
        truth: dict[str, Any] = {}
        if images.labels is not None:
            truth["label"] = classes[images.labels[index]]
        if images.tags is not None:
            truth["tags"] = tuple(classes[tag] for tag in np.flatnonzero(images.tags[index]))
        if images.targets is not None:
            target = images.targets[index]
            truth["target"] = (
                dict(zip(target_names, target, strict=True)) if target_names else target
            )
        yield images.name(index), truth
