"""Aliases for the values that cross module boundaries."""

import os
from typing import Any, Literal, TypeAlias

import numpy as np
from jaxtyping import Array

PathLike: TypeAlias = str | os.PathLike[str]
AnyArray: TypeAlias = Array | np.ndarray

Weights: TypeAlias = Literal["best", "model", "raw"]
"""Which of a run's weights: the best, the latest, or the latest without their EMA."""

Batch: TypeAlias = Any
"""A pytree of arrays that share their leading axis."""
