"""The structure, shapes and types of a batch as JSON data."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from eqtrain._base import trees


def describe_structure(node: Any) -> Any:
    """A batch's structure as JSON data. A node of any other class loads as a named tuple."""
    if node is None:
        return None
    if trees.is_array(node):
        return {"array": [node.dtype.name, list(node.shape)]}
    if isinstance(node, Mapping):  # As pairs, since JSON would turn every key into a string.
        return {"dict": [[key, describe_structure(value)] for key, value in node.items()]}
    if type(node) in (tuple, list):
        return {type(node).__name__: [describe_structure(item) for item in node]}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {"record": [[trees.dotted(path), describe_structure(child)] for path, child in children]}


def shapes_from(description: Any) -> Any:
    """The batch that `describe_structure` described, with shapes in place of its arrays."""
    match description:
        case {"array": [dtype, shape]}:
            return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
        case {"dict": items}:
            return {key: shapes_from(value) for key, value in items}
        case {"tuple": items}:
            return tuple(map(shapes_from, items))
        case {"list": items}:
            return list(map(shapes_from, items))
        case {"record": items}:
            record: Any = collections.namedtuple("Batch", [name for name, _ in items], rename=True)  # pyright: ignore
            return record(*(shapes_from(value) for _, value in items))
    return None
