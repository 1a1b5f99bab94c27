"""Mistakes that a step can point out, most of which would train on without an error."""

import equinox as eqx
from jaxtyping import PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import abridge
from eqtrain.step.learner import Learner
from eqtrain.step.precision.policy import half_types


def hint_at_mistakes(learner: Learner, model: PyTree, traced: jaxprs.Jaxpr) -> None:
    """Looks at a learner's loss, which was `traced` on this model."""
    operations = list(jaxprs.operations(traced))
    _check_half_is_used(learner, operations)
    _check_dropout(learner, model, operations)


def _check_half_is_used(learner: Learner, operations: list[jaxprs.Operation]) -> None:
    precision = learner.loss.precision
    half = half_types(precision)
    products = (
        x for x in operations if x.primitive.name in ("dot_general", "conv_general_dilated")
    )
    if half and not any(all(x.aval.dtype in half for x in op.invars) for op in products):
        learner.warn_once(
            f"The precision is {precision}, but no matrix product or convolution runs in "
            "half precision. The batch is never cast: declare a keyword-only `context` in the "
            "loss, and pass the model's inputs through `context.cast`."
        )


def _check_dropout(learner: Learner, model: PyTree, operations: list[jaxprs.Operation]) -> None:
    """Warns if the model is trained with all of its dropout off."""
    layers = {path: x for path, x in trees.submodules(model) if _can_drop(x)}
    if not layers or not all(layer.inference is True for layer in layers.values()):
        return
    # A frozen part of the model is often put in inference mode on purpose.
    arrays, trained = [path for path, _ in trees.named_arrays(model)], learner.trained_paths(model)
    idle = [path for path in layers if _has_any_below(_owner(path, arrays), trained)]
    # The loss may turn the layers on itself.
    if idle and not any("Dropout" in jaxprs.scopes_of(op) for op in operations):
        learner.warn_once(
            f"The model is being trained with all its dropout in inference mode ({abridge(idle)}), "
            "so nothing is dropped. Start from eqx.nn.inference_mode(model, False), or set p=0 if "
            "you want no dropout."
        )


def _can_drop(layer: eqx.Module) -> bool:
    is_dropout = isinstance(layer, eqx.nn.Dropout)
    return is_dropout and (not isinstance(layer.p, int | float) or layer.p > 0)


def _owner(path: str, arrays: list[str]) -> str:
    """The innermost part of the model around `path` that holds any of these arrays."""
    while path and not _has_any_below(path, arrays):
        path = path.rpartition(".")[0]
    return path


def _has_any_below(parent: str, paths: list[str]) -> bool:
    return not parent or any(trees.is_below(path, parent) for path in paths)
