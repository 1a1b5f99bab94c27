"""The options of `make_step`: one loss, its optimiser, and what they train."""

import dataclasses
import functools
import sys
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, warn
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.step.ema import Decay
from eqtrain.step.loss import Loss
from eqtrain.step.optimizer import Optimizer
from eqtrain.step.precision import casts
from eqtrain.step.precision.loss_scale import LossScale

_NNX = (
    "This Flax NNX module changes its statistics or random keys in place, which a pure step cannot "
    "see. Split it with `graph, params, rest = nnx.split(model, nnx.Param, ...)`, and start from "
    "`step.init(params, key=key, model_state=rest)`. In the loss, call `model = nnx.merge(graph, "
    "params, rest, copy=True)`, and return `loss, metrics, nnx.split(model, nnx.Param, ...)[2]`."
)


@dataclasses.dataclass(frozen=True)
class Learner:
    loss: Loss
    optimizer: Optimizer
    trainable: PyTree
    trainable_patterns: tuple[str, ...]
    """Narrows `trainable` to the paths that match, unless it is empty."""
    freeze: tuple[str, ...]
    accumulate: int
    exact: bool
    loss_scale: LossScale | None
    ema: Decay | None
    skip_nonfinite: bool
    per_layer_norms: bool
    is_for_inference: bool = False
    """If so, the model need not have anything to train."""
    _warnings: set[str] = dataclasses.field(default_factory=set, compare=False)

    @property
    def is_exact(self) -> bool:
        return self.exact and not begun_before_0_3.value

    @property
    def needs_coupling_test(self) -> bool:
        return self.is_exact and self.accumulate > 1 and not self.loss.is_per_example

    def partition(self, model: PyTree) -> tuple[PyTree, PyTree]:
        """The arrays to train, and the rest of the model."""

        def is_trained(key_path: Any, leaf: Any) -> bool:
            covers = functools.partial(trees.covers, trees.dotted(key_path))
            is_chosen = not self.trainable_patterns or any(map(covers, self.trainable_patterns))
            return eqx.is_inexact_array(leaf) and is_chosen and not any(map(covers, self.freeze))

        chosen, frozen = eqx.partition(model, self.trainable)
        params, untrainable = eqx.partition(chosen, jax.tree.map_with_path(is_trained, chosen))
        if not jax.tree.leaves(params) and not self.is_for_inference:
            raise InputError(
                "`trainable` selects no floating-point array of the model, so nothing would learn."
            )
        return params, eqx.combine(frozen, untrainable)

    def trained_paths(self, model: PyTree) -> list[str]:
        """The paths of the arrays to train. The model may have only shapes."""
        if trees.find(model, jax.ShapeDtypeStruct):  # A filter spec takes those for no arrays.
            return eqx.filter_eval_shape(self.trained_paths, model)
        return [path for path, _ in trees.named_arrays(self.partition(model)[0])]

    def require_suitable(self, model: PyTree) -> None:
        """Refuses a model that it would train wrongly, and an option that selects nothing in it."""
        nnx = sys.modules.get("flax.nnx")  # Unless that is imported, there is no such module.
        variables = [] if nnx is None or self.is_for_inference else trees.find(model, nnx.Variable)
        if nnx is not None and not all(isinstance(x, nnx.Param) for x in variables):
            raise InputError(_NNX)
        trees.require_matches(self.trainable_patterns, model, "The trainable pattern", trees.covers)
        trees.require_matches(self.freeze, model, "The freeze pattern", trees.covers)
        casts.require_applicable(self.loss.precision, model)

    def settings(self) -> dict[str, Any]:
        """The options that affect the result, as checkpoints store them."""
        return {
            "inexact_microbatches": 1 if self.exact else self.accumulate,
            "precision": str(self.loss.precision),
            "loss_scale": self.loss_scale,
            "ema": "a schedule" if callable(self.ema) else self.ema,
            "skip_nonfinite": self.skip_nonfinite,
        }

    def warn_once(self, message: str) -> None:
        """Gives a warning only the first time, however often the step is traced."""
        if message not in self._warnings:
            warn(message)
            # A warning that was raised as an error may have been caught, and so is not yet given.
            self._warnings.add(message)
