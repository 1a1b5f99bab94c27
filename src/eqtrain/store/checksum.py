"""Checksums of what a checkpoint holds. Storage does not notice every overwritten byte."""

import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from eqtrain.sharding import processes


def of_arrays(arrays: Mapping[str, Array]) -> int:
    """The sum of the arrays' bits, modulo 2³². It is the same under any layout."""
    return int(processes.to_host(_sum_of_bits(dict(arrays))))


def of_json(data: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(data, sort_keys=True).encode())


@jax.jit
def _sum_of_bits(arrays: dict[str, Array]) -> UInt32[Array, ""]:
    def words(x: Array) -> Array:
        x = jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(jnp.uint32)
        return jax.lax.bitcast_convert_type(x, np.dtype(f"u{min(x.dtype.itemsize, 4)}"))

    return functools.reduce(jnp.add, (words(x).sum(dtype=jnp.uint32) for x in arrays.values()))
