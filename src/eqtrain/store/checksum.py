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
        # Only one replica counts, or the sum would depend on the layout.
        shards = [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
        (local if array.is_fully_addressable else spread).extend(shards)
    # An array that this process holds whole is its own copy, and is not added up over processes.
    totals = processes.gather(sum(of_local_arrays(spread)))
    return (sum(of_local_arrays(local)) + sum(totals)) % 2**32


def of_local_arrays(arrays: Sequence[Array]) -> list[int]:
    """The sum of the bits of each array, which must lie on one device of this process."""
    sums = [_sum_on_device(x) if x.nbytes > _LARGEST_ON_HOST else None for x in arrays]
    small = jax.device_get([x for x, total in zip(arrays, sums, strict=True) if total is None])
    on_host = map(_sum_of_bits, small)
    return [int(next(on_host) if total is None else total) for total in sums]


def digests(arrays: Sequence[Array]) -> list[str]:
    """For each array, 64 bits that tell it from any other, even one with its values reordered.

    They do not depend on the layout. Every process must call this.
    """

    def digest(array: Array) -> UInt32[AnyArray, "2"]:
        if array.nbytes > _LARGEST_ON_HOST or not array.is_fully_addressable:
            return _hash_on_device(array)
        return _hash(np.asarray(array), np)

    hashes = processes.to_host(list(map(digest, arrays)))
    return [f"{high:08x}{low:08x}" for high, low in hashes]


def of_json(data: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(data, sort_keys=True).encode())


def _sum_of_bits(array: AnyArray) -> UInt32[AnyArray, ""]:
    if jnp.iscomplexobj(array):
        return _sum_of_bits(array.ravel().view(jnp.finfo(array.dtype).dtype))
    # Unlike floats, integers that wrap around have the same sum in any order.
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = array.ravel().view(np.dtype(f"u{min(array.dtype.itemsize, 4)}"))
    return array.astype(np.uint32).sum(dtype=np.uint32)


def _hash(array: Any, xp: Any = jnp) -> UInt32[AnyArray, "2"]:
    """Two sums over all elements, each scrambled with its position. No shard has to move."""

    def scramble(x: Any) -> Any:
        for factor in (0x85EBCA6B, 0xC2B2AE35):  # Those of MurmurHash3's last step.
            x = (x ^ (x >> 16)) * np.uint32(factor)
        return x ^ (x >> 16)

    array = xp.atleast_1d(array)
    if array.dtype.itemsize > 4 or jnp.issubdtype(array.dtype, jnp.floating):
        array = array.copy().view(np.dtype(f"u{min(array.dtype.itemsize, 4)}"))
    position = xp.zeros((1,) * array.ndim, np.uint32)
    for size, index in zip(array.shape, xp.indices(array.shape, np.uint32, True), strict=True):
        position = position * np.uint32(size) + index
    words = array.astype(np.uint32)
    lanes = (scramble(words + scramble(position ^ np.uint32(seed))) for seed in (1, 0x9E3779B9))
    return xp.stack([lane.sum(dtype=np.uint32) for lane in lanes])


_sum_on_device = jax.jit(_sum_of_bits)
_hash_on_device = jax.jit(_hash)
