"""Mixing sources in given shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eqtrain._base.errors import InputError
from eqtrain.data.combining import Mixture, as_source, relative_weights, unweighted
from eqtrain.data.sampling import checked_weights
from eqtrain.data.source import Source
from eqtrain.data.splitting import concatenate


def mix(sources: Sequence[Any], weights: Sequence[float] | np.ndarray) -> Source:
    """A source from which a `Loader` draws each of `sources` in its share, whatever their sizes.

    The examples are those of `concatenate(sources)`, and evaluation takes each of them once.
    Training draws with replacement, and an epoch has as many examples as all sources together.

    Args:
        sources: Anything that a `Loader` takes.
        weights: One number for each source. They need not add up to 1.

    >>> from eqtrain import Loader
    >>> mixed = mix([np.zeros(1000), np.ones(1000)], [0.9, 0.1])
    >>> round(float(Loader(mixed, 2000).batch(0).mean()), 1)
    0.1
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise InputError("mix takes a list of one or more sources.")
    parts = [as_source(source) for source in sources]
    shares = checked_weights(weights, len(parts), "sources")
    each = [x * relative_weights(part) / len(part) for x, part in zip(shares, parts, strict=True)]
    return Mixture(concatenate(list(map(unweighted, parts))), np.concatenate(each))
