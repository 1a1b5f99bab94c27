"""Mistakes that a step can point out, most of which would train on without an error."""

import dataclasses
import traceback
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import abridge, warn


@dataclasses.dataclass(frozen=True)
class Notices:
    """Gives each warning once, however often a step is traced."""

    _given: set[str] = dataclasses.field(default_factory=set, compare=False)

    def warn(self, message: str) -> None:
        if message not in self._given:
            warn(message)
            # A warning that was raised as an error may have been caught, and so is not yet given.
            self._given.add(message)


def operations(jaxpr: Any) -> Iterator[Any]:
    """All operations of a traced function, also those inside its calls and loops."""
    for operation in jaxpr.eqns:
        yield operation
        for inner in jax.tree.leaves(list(operation.params.values())):
            if hasattr(inner, "eqns"):
                yield from operations(inner)


def check_dropout(params: PyTree, frozen: PyTree, jaxpr: Any, notices: Notices) -> None:
    """Warns if the loss that was traced as `jaxpr` trains a model whose dropout is all off."""
    model = eqx.combine(params, frozen)
    layers = {path: layer for path, layer in _dropouts(model) if _can_drop(layer)}
    if not layers or not all(layer.inference is True for layer in layers.values()):
        return
    # A frozen part of the model is often put in inference mode on purpose.
    arrays, trained = ([path for path, _ in trees.named_arrays(x)] for x in (model, params))
    idle = [path for path in layers if _has_any_below(_owner(path, arrays), trained)]
    # The loss may turn the layers on itself.
    if idle and not any("Dropout" in str(op.source_info.name_stack) for op in operations(jaxpr)):
        notices.warn(
            f"The model is being trained with all its dropout in inference mode ({abridge(idle)}), "
            "so nothing is dropped. Start from eqx.nn.inference_mode(model, False), or set p=0 if "
            "you want no dropout."
        )


def _dropouts(model: PyTree) -> Iterator[tuple[str, eqx.nn.Dropout]]:
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda x: isinstance(x, eqx.nn.Dropout))
    return ((trees.dotted(keys), x) for keys, x in nodes if isinstance(x, eqx.nn.Dropout))


def _can_drop(layer: eqx.nn.Dropout) -> bool:
    return not isinstance(layer.p, int | float) or layer.p > 0


def _owner(path: str, arrays: list[str]) -> str:
    """The innermost part of the model around `path` that holds any of these arrays."""
    while path and not _has_any_below(path, arrays):
        path = path.rpartition(".")[0]
    return path


def _has_any_below(parent: str, paths: list[str]) -> bool:
    return not parent or any(path.startswith(f"{parent}.") for path in paths)


def check_example_keys(key: PRNGKeyArray, jaxpr: Any, notices: Notices) -> None:
    """Warns if the examples of a microbatch draw from keys that `vmap` does not keep apart."""
    kind = str(jax.random.key_impl(key))
    if kind in ("rbg", "unsafe_rbg") and any(
        op.primitive.name == "random_bits" and op.invars[0].aval.dtype == key.dtype
        for op in operations(jaxpr)
    ):
        notices.warn(
            f"With a key of the kind {kind!r}, JAX draws for all examples of a microbatch from the "
            "first one's key, so the draws of a per_example loss depend on `accumulate`. For draws "
            'that do not, give `init` jax.random.key(seed, impl="threefry2x32").'
        )


def note_missing_vmap(error: Exception, batch: PyTree) -> None:
    """Adds a hint to an error from a layer that was called on a whole batch."""
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    calls = [
        frame.f_locals
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), eqx.Module)
    ]
    values = [value for names in calls for name, value in names.items() if name != "self"]
    arrays = [x for x in values if isinstance(x, jax.Array) and not trees.is_key(x)]
    is_mapped = any(hasattr(array, "batch_dim") for array in arrays)
    whole = [array for array in arrays if array.shape[:1] in sizes]
    if whole and not is_mapped:
        error.add_note(
            f"A layer got {trees.describe(whole[0])}, which looks like a whole batch, but "
            "Equinox's layers take one example. Call jax.vmap(model)(x), or write the loss for "
            "one example and wrap it in eqtrain.per_example."
        )
