"""A stack of like layers as one loop."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain.ops.target import by_platform, gather
from eqtrain.sharding.layout import trimmed
from eqtrain.sharding.modes import spec_of

X = TypeVar("X")


def scan_layers(layers: PyTree, x: X, *args: Any, remat: bool = True) -> X:
    """Computes `x = layer(x, *args)` for each layer in turn, and compiles the layer only once.

    Use it in place of a Python loop over a deep model's blocks, to save compile time and memory.
    Under FSDP, each device gathers one layer's weights at a time, just before it uses them.

    Args:
        layers: A list or tuple of modules that differ only in the values of their arrays. Or one
            module whose arrays all have a leading axis of layers, as `eqx.filter_vmap` makes it.
        x: An array, or any pytree of arrays, whose shapes each layer keeps. For dropout, let it
            be `(x, key)`, and have each layer split the key and pass one half on.
        *args: Further arguments, which are the same for every layer.
        remat: Whether the backward pass computes each layer again (Chen et al., 2016), so that only
            the layers' inputs are kept. It costs a second forward pass. Without it, all that the
            backward pass needs is kept, and under FSDP that includes the gathered weights.

    >>> layers = [eqx.nn.PReLU(0.5), eqx.nn.PReLU(0.25)]
    >>> et.ops.scan_layers(layers, jnp.array([-8.0, 1.0])).tolist()
    [-1.0, 1.0]
    >>> stacked = eqx.filter_vmap(eqx.nn.PReLU)(jnp.array([0.5, 0.25]))
    >>> et.ops.scan_layers(stacked, jnp.array([-8.0, 1.0])).tolist()
    [-1.0, 1.0]

    See also: `et.ops.attention`, `et.fsdp`.
    """
    is_list = isinstance(layers, list | tuple)
    if is_list and not layers:
        return x
    template = layers[0] if is_list else layers
    if not callable(template):
        raise InputError(
            f"scan_layers cannot call a {type(template).__name__}. Pass a list of layers, or one "
            "layer that `eqx.filter_vmap` has stacked."
        )
    stacks, count = (_stack(layers), len(layers)) if is_list else _stacked_arrays(layers)
    named, skeleton = trees.named_arrays(template), trees.split(template)[1]

    def apply(x: X, arrays: list[Array]) -> X:
        whole = (
            gather(array, shape=stored.shape, path=path, stacked=not is_list)
            for array, (path, stored) in zip(arrays, named, strict=True)
        )
        layer = skeleton.fill(whole)
        # Mixed precision widens what a model returns. Between layers, that would undo it.
        return getattr(layer, "_as_inner_layer", layer)(x, *args)

    # The layer is first inspected and then called. `jit` lets both share one trace.
    layer = jax.jit(apply)

    def trace(x: X) -> Any:
        return layer.trace(x, list(map(_one_of, stacks)))

    traced = trace(x)
    if count and _changes_types(x, traced.out_info):
        # A loop cannot change a type, as a first layer may by its precision or its sharding.
        # So that one goes ahead.
        first = jax.checkpoint(layer) if remat else layer
        x = first(x, [stack[0] for stack in stacks])
        stacks, count, traced = [stack[1:] for stack in stacks], count - 1, trace(x)
    if not count:
        return x

    def loop(x: X, stacks: list[Array], *, unroll: bool = False) -> X:
        # Outside a real loop, the compiler would merge the second computation with the first.
        body = jax.checkpoint(layer, prevent_cse=unroll) if remat else layer
        return jax.lax.scan(lambda *a: (body(*a), None), x, stacks, count, unroll=unroll)[0]

    if not jaxprs.convolves(traced.jaxpr):
        return loop(x, stacks)
    # On CPU, XLA runs a convolution inside a loop up to 50 times slower.
    return by_platform(x, stacks, cpu=lambda *a: loop(*a, unroll=True), default=loop)


def _one_of(stack: Array) -> jax.ShapeDtypeStruct:
    """The type of one layer's array. Under a mesh, that includes its sharding."""
    sharding = jax.typeof(stack).sharding
    own = None if sharding.mesh.empty else sharding.update(spec=sharding.spec[1:])
    return jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype, sharding=own)


def _stack(layers: Sequence[PyTree]) -> list[Array]:
    """Each array of a layer, stacked over all layers."""
    arrays, skeletons = zip(*map(trees.split, layers), strict=True)
    kinds = [list(map(trees.describe, own)) for own in arrays]
    for index in range(1, len(layers)):
        if (skeletons[index], kinds[index]) != (skeletons[0], kinds[0]):
            raise InputError(
                f"scan_layers needs like layers, but layer {index} differs from layer 0: "
                f"{_difference(layers[index], layers[0])}. Call that layer on its own, or hold "
                "the value that differs in an array."
            )
    return [jnp.stack(column) for column in zip(*arrays, strict=True)]


def _difference(layer: PyTree, first: PyTree) -> str:
    def leaves(tree: PyTree) -> list[str]:
        return [
            f"{path or 'it'} is {trees.describe(leaf) if trees.is_array(leaf) else repr(leaf)}"
            for path, leaf in trees.named_leaves(tree)
        ]

    for own, expected in itertools.zip_longest(leaves(layer), leaves(first), fillvalue="nothing"):
        if own != expected:
            return f"{own}, against {expected}"
    return "a class, a static field or a function inside them is not the same"


def _stacked_arrays(layers: PyTree) -> tuple[list[Array], int]:
    """The arrays of a stacked module, and the number of layers."""
    named = trees.named_arrays(layers)
    lengths = {array.shape[:1] for _, array in named}
    if len(lengths) != 1 or () in lengths:
        one_of_each = {array.shape[:1]: f"{p} is {trees.describe(array)}" for p, array in named}
        raise InputError(
            "Every array of a stacked module needs a leading axis of layers, but "
            f"{' and '.join(one_of_each.values()) or 'this one has no arrays'}. "
            "Build it with `eqx.filter_vmap`, or pass a list of layers."
        )
    return [array for _, array in named], lengths.pop()[0]


def _changes_types(x: PyTree, result: PyTree) -> bool:
    """Whether a layer's `result` has other types than its input. Other shapes are refused."""
    before, after = (jax.tree.map(jnp.shape, tree) for tree in (x, result))
    if before != after:
        raise InputError(
            f"scan_layers needs layers that keep the shape of x, but they turn {before} into "
            f"{after}. Call a layer that changes it on its own."
        )
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(result), strict=True)
    return any(
        jax.typeof(old).dtype != new.dtype or trimmed(spec_of(old)) != trimmed(spec_of(new))
        for old, new in pairs
    )
