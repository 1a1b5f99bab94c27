"""Reading some rows of an array, be it in memory or in a file."""

from typing import Any

import numpy as np
from jaxtyping import Int


def take_rows(array: Any, indices: Int[np.ndarray, " batch"]) -> np.ndarray:
    """`array[indices]`, also for arrays that cannot be indexed by an array in any order."""
    if isinstance(array, np.ndarray) or hasattr(array, "_takes_index_arrays"):
        return array[indices]
    # HDF5 data sets and their like insist on increasing indices, so they are read row by row.
    return np.array([np.asarray(array[index]) for index in indices.tolist()])
