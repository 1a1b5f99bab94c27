"""Applying an update only if it is finite, without the memory for both the old values and the new.

The update is computed twice. The first time, each new value is only tested, so the compiler never
stores it. The second time, it overwrites the old value in place.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from eqtrain.sharding.layout import Layout

_SMALL_ARRAY = 2**14
"""A copy of this many elements is too small to matter to the memory."""


def stays_finite(new: PyTree, old: PyTree, layout: Layout) -> Bool[Array, ""]:
    """Whether `new` has no non-finite value, apart from those that `old` had in the same place.

    A running minimum, for example, starts at infinity.
    """
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    # This is 0 where all is well, and NaN where it is not.
    faults = [
        jnp.where((after == before) | jnp.isnan(before), 0, after) * 0
        for after, before in pairs
        if eqx.is_inexact_array(after)
    ]
    return jnp.all(jnp.array([jnp.all(x == 0) for x in _add_alike(faults, layout)], bool))


def global_norm(arrays: list[Array], layout: Layout) -> Float[Array, ""]:
    """The Euclidean norm of all `arrays` together, which is right even if its square overflows."""
    dtype = max((jnp.finfo(x.dtype).dtype for x in arrays), key=lambda dtype: dtype.itemsize)
    factor = 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)

    def root_of_squares(sizes: Iterable[Array]) -> Float[Array, ""]:
        squares = _add_alike([size**2 for size in sizes], layout, largest=_SMALL_ARRAY)
        return jnp.sqrt(functools.reduce(operator.add, (x.sum().astype(dtype) for x in squares)))

    def rescaled(arrays: Iterable[Array]) -> Float[Array, ""]:
        # Small values cannot matter here. Dropping them also keeps the compiler from squaring
        # first and dividing afterwards.
        sizes = (jnp.abs(x).astype(dtype) for x in arrays)
        return factor * root_of_squares(jnp.where(x < 1, 0, x / factor) for x in sizes)

    plain = root_of_squares(map(jnp.abs, arrays))
    if layout.platform == "cpu":
        # XLA reserves memory for all the rescaled values, so each row is first reduced to its norm.
        # Devices cannot share such a reduction, but arrays that are split also take less memory.
        is_split = layout.fsdp_min_size is not None or layout.rules
        shrink = (lambda x: x) if is_split else _row_norms
        return jax.lax.cond(jnp.isinf(plain), lambda: rescaled(map(shrink, arrays)), lambda: plain)
    # An accelerator takes both sums in one pass, whereas a conditional would wait for the host.
    return jnp.where(jnp.isinf(plain), rescaled(arrays), plain)


def _add_alike(arrays: list[Array], layout: Layout, largest: float = math.inf) -> list[Array]:
    """Arrays with the same total, but on CPU only one for each shape of up to `largest` elements.

    There each reduction is compiled and called on its own, and one for each array would take half
    as long as a small model's step.
    """
    # Rules may shard arrays of one shape differently, so that adding them would move them.
    if layout.platform != "cpu" or layout.rules:
        return arrays
    groups: dict[object, Array] = {}
    for place, array in enumerate(arrays):
        key = (array.shape, array.dtype) if array.size <= largest else place
        groups[key] = groups[key] + array if key in groups else array
    return list(groups.values())


def _row_norms(array: Array) -> Array:
    if array.ndim < 2 or array.size <= _SMALL_ARRAY or jnp.iscomplexobj(array):
        return array
    return jax.lax.reduce(array, np.zeros((), array.dtype), jnp.hypot, [array.ndim - 1])


def for_testing(grads: PyTree, norm: Float[Array, ""], layout: Layout) -> PyTree:
    """`grads` for the first computation. They are unchanged, unless their `norm` fails already."""
    if layout.platform != "cpu":
        return grads
    # The norm and Adam both square the gradients. If XLA sees that, it stores all those squares.
    return jax.tree.map(lambda grad: jnp.where(jnp.isfinite(norm), grad, 0), grads)


def update_if(
    condition: Bool[Array, ""],
    update: Callable[[PyTree, PyTree], PyTree],
    old: PyTree,
    inputs: PyTree,
    layout: Layout,
) -> PyTree:
    """`update(old, inputs)` if `condition` holds, and otherwise `old`, bit for bit."""
    if layout.platform == "cpu":
        # Here a `select` would need a second copy of everything.
        return jax.lax.cond(condition, update, lambda old, _: old, old, inputs)
    # On a GPU it is the conditional that needs that copy, and it also waits for the host. The
    # barrier keeps the compiler from storing the values that were tested in order to reuse them.
    condition, old, inputs = jax.lax.optimization_barrier((condition, old, inputs))
    return jax.tree.map(functools.partial(jnp.where, condition), update(old, inputs), old)
