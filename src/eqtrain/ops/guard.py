"""Applying an update only if it is finite, without the memory for both the old values and the new.

The update is computed twice. The first time, each new value is only tested, so the compiler never
stores it. The second time, it overwrites the old value in place.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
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
    sizes = [(jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(dtype) for x in arrays]
    tiny = 2.0 ** -(jnp.finfo(dtype).maxexp * 5 // 8)

    def squares(sizes: Iterable[Array]) -> Float[Array, ""]:
        alike = _add_alike(list(map(jax.lax.square, sizes)), layout)
        return functools.reduce(operator.add, map(jnp.sum, alike), jnp.zeros((), dtype))

    if layout.platform != "cpu":
        # An accelerator takes both sums in one pass, whereas a loop would wait for the host. Small
        # values cannot matter to the second, and dropping them keeps the compiler from squaring
        # first and scaling afterwards.
        plain = jnp.sqrt(squares(sizes))
        scaled = jnp.sqrt(squares(jnp.where(jnp.abs(x) < 1, 0, x * tiny) for x in sizes))
        return jnp.where(jnp.isinf(plain), scaled / tiny, plain)

    # A loop tries again at a smaller scale with the same kernels, where a branch would compile
    # more. It also hides the squares from XLA, which would otherwise store them all for Adam.
    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scale, _ = carry
        total = squares(x * scale for x in sizes if x.size <= _SMALL_ARRAY)
        for x in (x for x in sizes if x.size > _SMALL_ARRAY):
            # This factor is `scale`. If arrays shared one, XLA would store it at their full size.
            total += squares([x * jnp.where(jnp.isnan(total), total, scale)])
        return jnp.where(scale == 1, tiny, 0).astype(dtype), jnp.sqrt(total) / scale

    first = jnp.ones((), dtype), jnp.full((), jnp.inf, dtype)
    return jax.lax.while_loop(lambda x: (x[0] > 0) & jnp.isinf(x[1]), attempt, first)[1]


def _add_alike(arrays: list[Array], layout: Layout) -> list[Array]:
    """Arrays with the same total. On CPU, those of one shape are added, a few at a time.

    There each reduction is a call of its own, and one for each array would take half as long as a
    small model's step.
    """
    # Rules may shard arrays of one shape differently, so that adding them would move them.
    if layout.platform != "cpu" or layout.rules or layout.kept:
        return arrays
    groups = collections.defaultdict(list)
    for array in arrays:
        groups[array.shape, array.dtype].append(array)
    return [
        functools.reduce(jax.lax.add, group[start : start + _MOST_ALIKE])
        for group in groups.values()
        for start in range(0, len(group), _MOST_ALIKE)
    ]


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
