"""Applying an update only if it is finite, without the memory for both the old values and the new.

The update is computed twice. The first time, each new value is only tested, so the compiler never
stores it. The second time, it overwrites the old value in place.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from eqtrain._base import trees
from eqtrain.sharding.layout import Layout

_SMALL_ARRAY = 2**14
"""A copy of this many elements is too small to matter to the memory."""
_MOST_ALIKE = 12
"""The arrays that one kernel adds. XLA compiles equal kernels once, but a large one very slowly."""


def stays_finite(new: PyTree, old: PyTree, layout: Layout) -> Bool[Array, ""]:
    """Whether `new` has no non-finite value, apart from those that `old` had in the same place.

    A running minimum, for example, starts at infinity.
    """
    pairs = zip(trees.named_leaves(new), jax.tree.leaves(old), strict=True)
    # Sorted by their ends, the paths of a weight and of its moments come together. One kernel then
    # tests them all, and reads their gradient once.
    pairs = sorted(pairs, key=lambda pair: pair[0][0][::-1])
    faults = [_faults(after, before) for (_, after), before in pairs if eqx.is_inexact_array(after)]
    return jnp.all(jnp.array([jnp.all(x == 0) for x in _add_alike(faults, layout)], bool))


@jax.jit  # Each shape is then traced once.
def _faults(after: Array, before: Array) -> Array:
    """0 where all is well, and NaN where it is not."""
    return jnp.where((after == before) | jnp.isnan(before), 0, after) * 0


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
    """Arrays with the same total. On CPU, those of one shape are added, up to size `largest`.

    There each reduction is a call of its own, and one for each array would take half as long as a
    small model's step.
    """
    # Rules may shard arrays of one shape differently, so that adding them would move them.
    if layout.platform != "cpu" or layout.rules:
        return arrays
    groups = collections.defaultdict(list)
    for place, array in enumerate(arrays):
        groups[(array.shape, array.dtype) if array.size <= largest else place].append(array)
    return [
        functools.reduce(jax.lax.add, group[start : start + _MOST_ALIKE])
        for group in groups.values()
        for start in range(0, len(group), _MOST_ALIKE)
    ]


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
