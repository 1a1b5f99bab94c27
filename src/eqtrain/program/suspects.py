"""Wrong labels, near-duplicates and outliers, from the features of images.

Everything goes through the features in blocks, so memory does not grow with the square of them.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_BLOCK, _COMPARED_AT_ONCE, _NEIGHBOURS = 1024, 8192, 5
_PENALTIES = 10.0 ** np.arange(-4, 3, 0.5)


def _blocks(count: int, size: int = _BLOCK) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def normalize(features: Float[np.ndarray, "images width"]) -> None:
    """Gives each image's features the length 1, in place. Centring them would hide outliers."""
    for rows in _blocks(len(features)):
        features[rows] /= np.linalg.norm(features[rows], axis=1, keepdims=True).clip(1e-12)


def left_out_predictions(
    features: Float[np.ndarray, "images width"],
    rows: Int[np.ndarray, " known"],
    targets_of: Callable[[slice], Float[np.ndarray, "block outputs"]],
) -> Iterator[tuple[slice, Float[np.ndarray, "block outputs"]]]:
    """For each block of `rows`, what a ridge regression on all the other rows predicts for each.

    That has a closed form, and its error picks the penalty (Rifkin and Lippert, 2007).
    """

    def inputs(block: slice) -> np.ndarray:
        # A large constant makes an intercept that the penalty hardly touches.
        return np.pad(features[rows[block]].astype(float), [(0, 0), (0, 1)], constant_values=30)

    gram, moments = 0.0, 0.0
    for block in _blocks(len(rows)):
        x = inputs(block)
        gram, moments = gram + x.T @ x, moments + x.T @ targets_of(block)
    values, vectors = np.linalg.eigh(gram)
    moments = vectors.T @ moments

    def predict(block: slice, x: np.ndarray, penalty: float) -> np.ndarray:
        shrunk = x / (values + penalty)
        leverage = (shrunk * x).sum(1, keepdims=True)
        return (shrunk @ moments - leverage * targets_of(block)) / (1 - leverage)

    some = slice(0, None, 1 + len(rows) // (4 * _BLOCK))
    x = inputs(some) @ vectors
    best = min(_PENALTIES, key=lambda p: ((predict(some, x, p) - targets_of(some)) ** 2).sum())
    for block in _blocks(len(rows)):
        yield block, predict(block, inputs(block) @ vectors, best)


class Neighbours(NamedTuple):
    """Distances are between normalised features, and so at most 2."""

    nearest: Int[np.ndarray, " images"]
    """The nearest of the images that come before each."""
    distance: Float[np.ndarray, " images"]
    """To that one. It is infinite for the first image."""
    spacing: Float[np.ndarray, " images"]
    """The distance to the fifth nearest image, among a few thousand."""


def neighbours(features: Float[np.ndarray, "images width"]) -> Neighbours:
    count = len(features)
    nearest, likeness = np.zeros(count, int), np.full(count, -np.inf)
    sample = np.asarray(features[:: 1 + count // _COMPARED_AT_ONCE])
    rank, spacing = min(1 + _NEIGHBOURS, len(sample)), np.zeros(count)
    for rows in _blocks(count):
        own = np.asarray(features[rows])
        spacing[rows] = np.partition(own @ sample.T, -rank, axis=1)[:, -rank]
        earlier = features[: rows.start]
        for others in [*_blocks(len(earlier), _COMPARED_AT_ONCE), rows]:
            products = own @ (own if others is rows else earlier[others]).T
            if others is rows:
                products[np.triu_indices(len(own))] = -np.inf
            best = products.max(1)
            nearest[rows] = np.where(
                best > likeness[rows], others.start + products.argmax(1), nearest[rows]
            )
            likeness[rows] = np.maximum(best, likeness[rows])
    return Neighbours(nearest, *(np.sqrt((2 - 2 * x).clip(0)) for x in (likeness, spacing)))


def deviations(
    values: Float[np.ndarray, "images *outputs"],
) -> Float[np.ndarray, "images *outputs"]:
    """The signed distance from the median, in deviations that a few wild values do not move."""
    centred = values - np.median(values, axis=0)
    return centred / (1.4826 * np.median(np.abs(centred), axis=0)).clip(1e-6)
