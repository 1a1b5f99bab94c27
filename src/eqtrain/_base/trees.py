"""Pytrees as eqtrain sees them: leaves with dotted paths, and arrays apart from the rest."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree

from eqtrain._base.errors import InputError, suggest
from eqtrain._base.types import Batch

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array, or the shape and type that stand in for one."""
    return isinstance(leaf, _ARRAY_TYPES)


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_mappable(key: Any) -> bool:
    """Whether such keys draw under `vmap` as they do alone. Those of `rbg` all use the first."""
    return "rbg" not in str(key.dtype if is_key(key) else jax.random.key_impl(key))


def to_bits(array: Any) -> Any:
    """The raw data of a random key, which NumPy and files can hold. Other arrays are unchanged."""
    return jax.random.key_data(array) if is_key(array) else array


def from_bits(bits: Any, like: Any) -> Any:
    """Undoes `to_bits` for the array `like`."""
    return jax.random.wrap_key_data(bits, dtype=like.dtype) if is_key(like) else bits


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, np.floating)


def is_layer_state(node: Any) -> bool:
    return isinstance(node, eqx.nn.State)


def is_named_as_norm(node: Any) -> bool:
    """Whether the class of `node` is called like `LayerNorm` or `BatchNorm2d`."""
    return re.search(r"Norm(\dd)?$", type(node).__name__) is not None


def describe(array: Any) -> str:
    """An array's type and shape, such as `float32[3,4]`."""
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def dotted(key_path: Sequence[Any]) -> str:
    """A JAX key path as `layers.0.weight`."""
    return jax.tree_util.keystr(tuple(key_path), simple=True, separator=".")


def matches(path: str, pattern: str) -> bool:
    """Whether the shell-style `pattern` matches `path`, or its end from a dot on.

    So `weight` and `0.weight` both match `layers.0.weight`.
    """
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"*.{pattern}")


def covers(path: str, pattern: str) -> bool:
    """Whether `pattern` matches `path`, or the path of a module that contains it."""
    return matches(path, pattern) or matches(path, f"{pattern}.*")


def is_below(path: str, parent: str) -> bool:
    return not parent or path.startswith(f"{parent}.")


def require_matches(
    patterns: Iterable[str], model: PyTree, what: str, selects: Callable[[str, str], bool] = matches
) -> None:
    """Refuses a pattern that selects nothing, which is most likely misspelt."""
    paths = [path for path, _ in named_arrays(model)]
    for pattern in patterns:
        if not any(selects(path, pattern) for path in paths):
            raise InputError(
                f"{what} {pattern!r} matches no array of the model. {suggest(pattern, paths)}"
            )


def named_leaves(tree: PyTree, prefix: str = "") -> list[tuple[str, Any]]:
    """Every leaf with its path, in the order of `jax.tree.leaves`."""
    named = []
    for key_path, node in jax.tree.leaves_with_path(tree, is_leaf=is_layer_state):
        path = join(prefix, dotted(key_path))
        if is_layer_state(node):
            for position, (value, marker) in enumerate(zip(*node.tree_flatten(), strict=True)):
                named += named_leaves(value, join(path, _layer_path(marker) or str(position)))
        else:
            named.append((path, node))
    return named


def _layer_path(marker: object) -> str:
    """The path of a layer's state, from its marker in an `eqx.nn.State`.

    `make_with_state` writes markers such as `Net.layers[0].index`, which gives `layers.0.index`.
    Stored arrays are named by this path, so a test pins Equinox's spelling of markers.
    """
    if not isinstance(marker, str):
        return ""
    path = marker.translate(str.maketrans("[", ".", "]'"))
    return path.partition(".")[2]


def by_place(tree: PyTree) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, with its path and the classes along that path.

    The path alone would not do: the `count` of Adam is not that of L-BFGS.
    """
    lineages = _lineages(jax.tree.structure(tree))
    for (path, leaf), lineage in zip(named_leaves(tree), lineages, strict=True):
        yield (path, *lineage), leaf


def _lineages(structure: Any) -> Iterator[tuple[type, ...]]:
    node = structure.node_data()
    if node is None:
        yield ()
    else:
        for child in structure.children():
            yield from ((node[0], *lineage) for lineage in _lineages(child))


def children(node: PyTree, prefix: str = "") -> list[tuple[str, Any]]:
    """The leaves and the modules directly inside `node`, with their paths."""
    found = jax.tree.leaves_with_path(node, is_leaf=is_submodule_of(node))
    return [(join(prefix, dotted(keys)), child) for keys, child in found]


def map_children(fn: Callable[[str, Any], Any], node: PyTree, prefix: str = "") -> PyTree:
    """`node` with `fn(path, child)` in the place of each of its `children`."""
    structure = jax.tree.structure(node, is_leaf=is_submodule_of(node))
    return structure.unflatten(fn(*item) for item in children(node, prefix))


def is_submodule_of(parent: Any) -> Callable[[Any], bool]:
    """An `is_leaf` that stops at the modules inside `parent`."""
    return lambda node: node is not parent and isinstance(node, eqx.Module)


def submodules(node: PyTree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The modules at any depth inside `node`, with their paths."""
    for path, child in children(node, prefix):
        if isinstance(child, eqx.Module):
            yield path, child
            yield from submodules(child, path)


def named_arrays(tree: PyTree, prefix: str = "") -> list[tuple[str, Any]]:
    return [(path, leaf) for path, leaf in named_leaves(tree, prefix) if is_array(leaf)]


def map_arrays(fn: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: fn(leaf) if is_array(leaf) else leaf, tree)


def map_named(fn: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """`tree` with `fn(path, array)` in the place of each array."""
    return split(tree)[1].fill(fn(path, array) for path, array in named_arrays(tree))


def outline(tree: PyTree) -> PyTree:
    """`tree` with only the shape and type of each array."""
    return map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def typed_like(new: Any, old: Any) -> Any:
    return new if is_key(old) else jnp.astype(new, old.dtype)


def select(condition: Bool[jax.Array, ""], new: PyTree, old: PyTree) -> PyTree:
    """`new` if `condition` holds and else `old`, bit for bit. The types are always `old`'s."""

    def choose(new: Any, old: Any) -> Any:
        if new is old or not is_array(old):
            return old
        return jnp.where(condition, typed_like(new, old), old)

    return jax.tree.map(choose, new, old)


def delete_arrays(tree: PyTree) -> None:
    """Frees the device memory of a tree that was donated."""
    for array in find(tree, jax.Array):
        if not array.is_deleted():
            array.delete()


def map_numbers(fn: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Applies `fn` to Python numbers, except those inside modules, such as a dropout rate."""
    return jax.tree.map(
        lambda leaf: fn(leaf) if type(leaf) in (bool, int, float) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )


def find(tree: PyTree, kind: Any) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


class Skeleton(NamedTuple):
    """A pytree without its arrays. It is hashable, so it can be a static argument of `jit`."""

    treedef: Any
    others: tuple[Any, ...]
    """The leaves that are not arrays, with `None` in the place of each array."""

    def fill(self, arrays: Iterable[Any]) -> PyTree:
        arrays = iter(arrays)
        return self.treedef.unflatten([next(arrays) if x is None else x for x in self.others])


def split(tree: PyTree) -> tuple[list[Any], Skeleton]:
    """The arrays of `tree` as a flat list, and the skeleton that puts them back."""
    leaves, treedef = jax.tree.flatten(tree)
    arrays, others = [], []
    for leaf in leaves:
        if isinstance(leaf, _ARRAY_TYPES):
            arrays.append(leaf)
            others.append(None)
        else:
            others.append(leaf)
    return arrays, Skeleton(treedef, tuple(others))


class Packed(eqx.Module):
    """Any pytree as one whose only leaves are arrays, so that it can pass through `jax.jit`."""

    arrays: list[Any]
    skeleton: Skeleton = eqx.field(static=True)

    @staticmethod
    def of(tree: PyTree) -> "Packed":
        return Packed(*split(tree))

    def unpack(self) -> PyTree:
        return self.skeleton.fill(self.arrays)


def owner_of(path: str, array: Any, parameters: Mapping[str, Any]) -> str | None:
    """The parameter that an array of a state belongs to, as Adam's moments and the EMA do.

    That is the one of the same shape whose path is the longest end of `path`.
    """
    parts = path.split(".")
    tails = (".".join(parts[start:]) for start in range(len(parts) + 1))
    return next((x for x in tails if x in parameters and parameters[x].shape == array.shape), None)


def leading_size(tree: Batch, what: str = "batch") -> int:
    """The number of examples in `tree`, whose leaves must agree on it."""
    sizes = {_length(leaf) for leaf in jax.tree.leaves(tree)}
    if len(sizes) == 1 and None not in sizes:
        return sizes.pop()  # pyright: ignore[reportReturnType]
    named = [(join(what, path), leaf) for path, leaf in named_leaves(tree)]
    if not named:
        raise InputError(f"The {what} holds no arrays.")
    for path, leaf in named:
        if _length(leaf) is None:
            found = describe(leaf) if is_array(leaf) else f"a {type(leaf).__name__}"
            raise InputError(
                f"{path} is {found}, but every leaf of the {what} must be an array "
                "with one row per example. Convert it, or leave it out."
            )
    lengths = ", ".join(f"{path} has {_length(leaf)}" for path, leaf in named)
    raise InputError(
        f"The leaves of the {what} differ in length: {lengths}. Give each one row per example."
    )


def _length(leaf: Any) -> int | None:
    shape = getattr(leaf, "shape", ())
    return shape[0] if shape else None
