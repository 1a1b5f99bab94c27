"""Moving arrays to where a sharding wants them, in one process or several."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.jaxprs import Tracer, is_tracing
from eqtrain._base.types import Batch
from eqtrain.sharding import processes
from eqtrain.sharding.layout import Layout, axis_names, trimmed
from eqtrain.sharding.narrow import narrowed


def outside_any_mesh() -> contextlib.AbstractContextManager[Any]:
    """Suspends a mesh that the caller set with `jax.set_mesh`, since a layout has its own."""
    # JAX's caches tell a suspended mesh from none, so it is suspended even if none is set.
    return contextlib.nullcontext() if is_tracing() else jax.set_mesh(None)


def place(array: Any, sharding: NamedSharding) -> Array:
    """`array` under `sharding`, perhaps sharing its memory. All processes pass the same value."""
    if isinstance(array, Tracer) or getattr(array, "sharding", None) == sharding:
        return array
    spans_processes = isinstance(array, jax.Array) and not array.is_fully_addressable
    if sharding.is_fully_addressable and not spans_processes:
        return jax.device_put(array, sharding)
    if spans_processes and array.sharding.is_equivalent_to(sharding, array.ndim):
        # Only the mesh's names or types differ, which `device_put` refuses across processes.
        bits = trees.to_bits(array)
        shards = [shard.data for shard in bits.addressable_shards]
        renamed = jax.make_array_from_single_device_arrays(bits.shape, sharding, shards)
        return trees.from_bits(renamed, like=array)
    if spans_processes and array.sharding.device_set == sharding.device_set:
        return jax.device_put(array, sharding)
    # Across processes, `device_put` rejects keys and NaNs.
    host = processes.to_host(array)
    placed = jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
    return trees.from_bits(placed, like=array)


def place_tree(tree: PyTree, layout: Layout, *, replicate: bool = False) -> PyTree:
    """A model or a state where `layout` wants it, or any tree whole on each device.

    Virtual devices hold no arrays, shapes are nowhere, and under a trace the caller decides.
    """
    arrays, skeleton = trees.split(tree)
    if layout.is_virtual or is_tracing() or trees.find(arrays, jax.ShapeDtypeStruct):
        return tree
    shardings = [layout.replicated] * len(arrays) if replicate else layout.shardings(tree)
    with outside_any_mesh():
        return skeleton.fill(map(place, arrays, shardings))


def for_whole_batches(layout: Layout) -> tuple[Layout, Callable[[PyTree], PyTree]]:
    """A layout on the same devices whose batch axes have the size 1, and how to bring arrays there.

    A function that is written for the mesh can then take rows that the devices do not divide. The
    real axes get other names, so no array has to move.
    """
    renamed = {name: f"{name}_unsplit" for name in axis_names(layout.batch_axis)}
    shape = {renamed.get(name, name): size for name, size in layout.mesh.shape.items()}
    shape |= dict.fromkeys(renamed, 1)
    layout = layout.on_mesh(Mesh(layout.mesh.devices.reshape(*shape.values()), tuple(shape)))

    def relabel(array: Any) -> Array:
        axes = ([renamed.get(x, x) for x in axis_names(own)] for own in array.sharding.spec)
        with outside_any_mesh():
            return place(array, NamedSharding(layout.mesh, trimmed(axes)))

    return layout, functools.partial(jax.tree.map, relabel)


def local_rows(sharding: NamedSharding, size: int) -> Int[np.ndarray, " rows"]:
    """The rows of a batch of `size` examples that this process's devices hold."""
    rows = np.arange(size)
    if sharding.is_fully_addressable:
        return rows
    indices = sharding.addressable_devices_indices_map((size,)).values()
    return np.unique(np.concatenate([rows[index] for index in indices]))


def from_local_rows(
    rows: Batch, sharding: NamedSharding, size: int, *, count: int = 1
) -> list[Batch]:
    """`count` global batches of `size` examples, from this process's `local_rows` of each in turn.

    The devices may use the memory of `rows`, so nothing may write to it afterwards.
    """
    require_numbers(rows)

    def put(rows: Batch) -> list[Batch]:
        local = [rows]
        if count > 1:
            leaves, structure = jax.tree.flatten(rows)
            parts = (x.reshape(count, len(x) // count, *x.shape[1:]) for x in leaves)
            local = list(map(structure.unflatten, zip(*parts, strict=True)))
        if sharding.is_fully_addressable:
            return _put(local, sharding)
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(sharding, x, (size, *x.shape[1:])),
            local,
        )

    return narrowed(rows, put)


def place_batch(batch: Batch, mesh: Mesh, specs_of: Callable[[Batch], PyTree]) -> Batch:
    """A whole batch on `mesh`, with the values that it has now.

    Other libraries' tensors are read through NumPy. The caller may refill its arrays at once.
    """
    if batch is None:
        return None
    batch = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), batch)
    require_numbers(batch)

    def put(batch: Batch) -> Batch:
        specs = specs_of(batch)
        shardings = {spec: NamedSharding(mesh, spec) for spec in set(jax.tree.leaves(specs))}
        if len(shardings) == 1 and not trees.find(batch, jax.Array):
            (sharding,) = shardings.values()
            if sharding.is_fully_addressable:
                return _put(batch, sharding)
        return jax.tree.map(lambda x, spec: place(x, shardings[spec]), batch, specs)

    # A CPU uses an aligned array's memory as its own, even under `may_alias=False`, and other
    # devices may still be reading it after `device_put` returns.
    return narrowed(batch, put, copy=True)


def _put(batch: Batch, sharding: NamedSharding) -> Batch:
    """Puts a batch of NumPy arrays on devices that all belong to this process."""
    on_host = sharding.num_devices == 1 and sharding.mesh.devices.flat[0].platform == "cpu"  # pyright: ignore
    if on_host and jax.sharding.get_abstract_mesh().empty:
        return _copier(sharding)(batch)
    return jax.device_put(batch, sharding)


@functools.cache
def _copier(sharding: NamedSharding) -> Callable[[Batch], Batch]:
    """A compiled identity, which puts a batch on one CPU in a seventh of `device_put`'s time.

    That matters because `device_put` takes longer than the whole step of a small model.
    """
    return jax.jit(lambda batch: batch, in_shardings=sharding, out_shardings=sharding)


def require_numbers(batch: Batch) -> None:
    def is_text(leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSTUMm"

    if any(map(is_text, jax.tree.leaves(batch))):
        path, leaf = next(item for item in trees.named_leaves(batch, "batch") if is_text(item[1]))
        raise InputError(
            f"{path} has the type {leaf.dtype}, but a device holds only numbers. "
            "Encode it or leave it out, for example in the loader's transform."
        )
