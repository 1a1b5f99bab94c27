"""The paths under which a weights file keeps a model's leaves and its layer state."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.matcher import by_path

_LAYER_STATE = "model_state"


def model_and_state(tree: PyTree, *, stateful: bool = False) -> tuple[PyTree, PyTree]:
    """`tree` if it is a pair of a model and its layer state, and otherwise `(tree, None)`."""
    is_pair = type(tree) is tuple and len(tree) == 2
    if is_pair and (stateful or tree[1] is None or trees.is_layer_state(tree[1])):
        return tree
    return tree, None


def leaves_of(model: PyTree, model_state: PyTree) -> dict[str, Any]:
    named = trees.named_leaves(model) + trees.named_leaves(model_state, _LAYER_STATE)
    return by_path((path or "value", leaf) for path, leaf in named)


def arrays_among(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves.items() if trees.is_array(leaf)}


def number_paths(model: PyTree, model_state: PyTree) -> list[str]:
    """The paths of the Python numbers that are stored: those that lie outside any module."""
    marked = trees.map_numbers(lambda _: ..., (model, model_state))
    return [path for path, leaf in leaves_of(*marked).items() if leaf is ...]


def is_layer_state(path: str) -> bool:
    return path.partition(".")[0] == _LAYER_STATE
