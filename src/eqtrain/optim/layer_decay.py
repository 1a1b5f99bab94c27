"""Learning rates that fall from a model's output towards its input."""

from collections.abc import Sequence
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.stored_runs import begun_before_0_3


def scale_by_layer(decay: float) -> optax.GradientTransformation:
    """Scales the updates of each block by `decay` to the power of its distance from the output."""

    def scale(updates: PyTree, _: PyTree) -> PyTree:
        distances = _distances(updates)
        return jax.tree.map_with_path(lambda keys, x: x * decay ** distances[keys], updates)

    return optax.stateless(scale)


def scale_backbone(share: float) -> optax.GradientTransformation:
    """Scales the updates of the model's `backbone`, apart from its new adapters."""

    def scale_one(keys: Any, update: Any) -> Any:
        is_new = trees.matches(trees.dotted(keys), "lora_[ab]")
        return update * share if trees.dotted(keys[:1]) == "backbone" and not is_new else update

    def scale(updates: PyTree, _: PyTree) -> PyTree:
        if not (
            hasattr(updates, "backbone") or (isinstance(updates, dict) and "backbone" in updates)
        ):
            raise InputError("backbone_share needs a model with a field `backbone`. Set it to 1.")
        return jax.tree.map_with_path(scale_one, updates)

    return optax.stateless(scale)


def _distances(model: PyTree) -> dict[tuple[Any, ...], int]:
    """For each leaf, how many blocks lie between it and the output, its own included.

    Blocks are the entries of a model's outermost lists, in the order of its fields. What comes
    before them all is one further away. If there is a `backbone`, all else belongs to the output.
    """
    # Frozen arrays are `None` here, and their blocks count all the same.
    paths = [keys for keys, _ in jax.tree.leaves_with_path(model, is_leaf=lambda x: x is None)]
    body = [keys for keys in paths if trees.dotted(keys[:1]) == "backbone"] or paths
    # Where its fields mislead, a module lists the paths of its stem and of each block.
    layers = getattr(getattr(model, "backbone", model), "layers_in_order", None)
    if layers and not begun_before_0_3.value:
        return dict.fromkeys(paths, 0) | {keys: _distance(keys, layers) for keys in body}
    # A module names in `runs_last` any fields that come after its blocks, whatever their place.
    last = getattr(getattr(model, "backbone", model), "runs_last", ())
    body.sort(key=lambda keys: trees.dotted(keys).removeprefix("backbone.").split(".")[0] in last)
    distances, blocks = dict.fromkeys(paths, 0), set()
    for keys in reversed(body):
        if block := _block_of(keys):
            blocks.add(block)
        distances[keys] = len(blocks)
    if not blocks:
        raise InputError(
            "layer_decay needs a model that keeps its blocks in a list or a tuple. Set it to 1."
        )
    for keys in body:
        if _block_of(keys):
            break
        distances[keys] += 1
    return distances


def _distance(keys: Sequence[Any], layers: Sequence[Sequence[str]]) -> int:
    path = trees.dotted(keys).removeprefix("backbone.") + "."
    found = (n for n, parts in enumerate(layers) if any(path.startswith(f"{x}.") for x in parts))
    return len(layers) - next(found, len(layers))


def _block_of(keys: Sequence[Any]) -> str | None:
    """A path up to its first index or run of indices, such as `stages.1.0`, if it has one."""
    is_index = [isinstance(key, jax.tree_util.SequenceKey) for key in keys]
    if True not in is_index:
        return None
    return trees.dotted(keys[: [*is_index, False].index(False, is_index.index(True))])
