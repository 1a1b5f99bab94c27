"""Aliases for the values that cross module boundaries."""

import os
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Array

PathLike: TypeAlias = str | os.PathLike[str]
AnyArray: TypeAlias = Array | np.ndarray

Batch: TypeAlias = Any
"""A pytree of arrays that share their leading axis."""
