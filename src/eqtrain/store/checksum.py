"""Checksums of what a checkpoint holds. Storage does not notice every overwritten byte."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from eqtrain._base.types import AnyArray
from eqtrain.sharding import processes

# Summing on a device compiles once for each shape. For a small shard, fetching it is quicker.
_LARGEST_ON_HOST = 2**20


def of_arrays(arrays: Iterable[Array]) -> int:
    """The sum of the arrays' bits modulo 2³², under any layout. Every process must call this."""
    local, spread = [], []
    for array in arrays:
        shards = [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
        (local if array.is_fully_addressable else spread).extend(shards)
    totals = processes.gather(sum(of_local_arrays(spread)))
    return (sum(of_local_arrays(local)) + sum(totals)) % 2**32


def of_local_arrays(arrays: Sequence[Array]) -> list[int]:
    """The sum of the bits of each array, which must lie on one device of this process."""
    sums = [_sum_on_device(x) if x.nbytes > _LARGEST_ON_HOST else None for x in arrays]
    small = jax.device_get([x for x, total in zip(arrays, sums, strict=True) if total is None])
    on_host = map(_sum_of_bits, small)
    return [int(next(on_host) if total is None else total) for total in sums]


def of_json(data: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(data, sort_keys=True).encode())


def _sum_of_bits(array: AnyArray) -> UInt32[AnyArray, ""]:
    if jnp.iscomplexobj(array):
        return _sum_of_bits(array.ravel().view(jnp.finfo(array.dtype).dtype))
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = array.ravel().view(np.dtype(f"u{min(array.dtype.itemsize, 4)}"))
    return array.astype(np.uint32).sum(dtype=np.uint32)


_sum_on_device = jax.jit(_sum_of_bits)
