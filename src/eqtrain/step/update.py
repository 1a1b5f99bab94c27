"""What one loss and its optimiser do to a model."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.ops.guarding import for_testing, stays_finite, update_if
from eqtrain.sharding.layout import Layout
from eqtrain.step import casting
from eqtrain.step.gradients import gradients
from eqtrain.step.loss import Call, Loss, Outcome
from eqtrain.step.loss_scale import LossScale, LossScaleState
from eqtrain.step.metrics import Demand, Latest, Mean, Reading, Sum, widen


class Variables(NamedTuple):
    """The parts of a `TrainState` that one update reads and writes."""

    model: PyTree
    model_state: PyTree
    opt_state: PyTree
    loss_scale: LossScaleState | None


class Report(NamedTuple):
    """What happened in one update."""

    metrics: dict[str, Reading]
    applied: Bool[Array, ""]
    nonfinite: Bool[Array, ""]
    scale_too_large: Bool[Array, ""]
    """Whether non-finite gradients can be blamed on a dynamic loss scale that can still shrink."""
    unmet: dict[str, Int[Array, ""]]
    """What each `Demand` needs if that exceeds its capacity, and otherwise 0."""
    outcome: Outcome
    grads: PyTree
    updates: PyTree
    before: tuple[PyTree, PyTree]
    """The optimiser's arrays and the parameters."""
    proposed: tuple[PyTree, PyTree]
    """What the update makes of those, whether it is applied or not."""


@dataclasses.dataclass(frozen=True)
class Update:
    """A loss, its optimiser and their options. A `Step` runs one of these, or several in turn."""

    loss: Loss
    optimizer: optax.GradientTransformationExtraArgs
    trainable: PyTree
    trainable_patterns: tuple[str, ...]
    """Narrows `trainable` to the paths that match, unless it is empty."""
    freeze: tuple[str, ...]
    accumulate: int
    loss_scale: LossScale | None
    ema: float | Callable[[Int[Array, ""]], Any] | None
    skip_nonfinite: bool
    per_layer_norms: bool

    def settings(self) -> dict[str, Any]:
        """The options that affect the result, as checkpoints store them. Accumulation does not."""
        return {
            "precision": str(self.loss.precision),
            "loss_scale": self.loss_scale,
            "ema": "a schedule" if callable(self.ema) else self.ema,
            "skip_nonfinite": self.skip_nonfinite,
        }

    def require_options_match(self, model: PyTree) -> None:
        """Refuses a pattern or a precision override that selects nothing in `model`."""
        trees.require_matches(self.trainable_patterns, model, "The trainable pattern", trees.covers)
        trees.require_matches(self.freeze, model, "The freeze pattern", trees.covers)
        casting.require_applicable(self.loss.precision, model)

    def partition(self, model: PyTree) -> tuple[PyTree, PyTree]:
        """The arrays to train, and the rest of the model."""

        def is_trained(key_path: Any, leaf: Any) -> bool:
            covers = functools.partial(trees.covers, trees.dotted(key_path))
            is_chosen = not self.trainable_patterns or any(map(covers, self.trainable_patterns))
            return eqx.is_inexact_array(leaf) and is_chosen and not any(map(covers, self.freeze))

        chosen, frozen = eqx.partition(model, self.trainable)
        params, untrainable = eqx.partition(chosen, jax.tree.map_with_path(is_trained, chosen))
        if not jax.tree.leaves(params):
            raise InputError(
                "`trainable` selects no floating-point array of the model, so nothing would learn."
            )
        return params, eqx.combine(frozen, untrainable)

    def apply(
        self,
        old: Variables,
        batch: Batch,
        call: Call,
        layout: Layout,
        halted: Bool[Array, ""] | bool,
    ) -> tuple[Variables, Report]:
        """The variables after this update. If it is skipped, only the loss scale can differ."""
        params, frozen = self.partition(old.model)
        grads, outcome = gradients(
            self.loss,
            params,
            frozen,
            old.model_state,
            batch,
            call,
            scale=1.0 if old.loss_scale is None else old.loss_scale.value,
            accumulate=self.accumulate,
            layout=layout,
        )
        loss, grad_norm = outcome.loss.value, _norm(grads)
        opt_arrays, opt_rest = eqx.partition(old.opt_state, eqx.is_array)

        @jax.jit  # This is called twice below, and `jit` lets both calls share one trace.
        def optimize(before: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
            """The optimiser's arrays and the parameters after the update, and the update itself."""
            opt_arrays, params = before
            opt_state = eqx.combine(opt_arrays, opt_rest)
            updates, opt_state = self.optimizer.update(grads, opt_state, params, value=loss)
            opt_arrays = eqx.filter(trees.map_numbers(jnp.asarray, opt_state), eqx.is_array)
            after = opt_arrays, eqx.apply_updates(params, updates)
            return jax.tree.map(_typed_like, after, before), updates

        # This first result is only checked. `update_if` computes it again, in place, so that the
        # old and the new values are never in memory together.
        before = opt_arrays, params
        proposed, updates = optimize(before, for_testing(grads, grad_norm, layout))

        # Such a step is skipped without being counted as non-finite, whatever its values are.
        is_idle = jnp.logical_or(outcome.loss.count == 0, halted)
        unmet = {k: x.unmet for k, x in outcome.metrics.items() if isinstance(x, Demand)}
        forward_finite = jnp.isfinite(loss) & stays_finite(
            outcome.model_state, old.model_state, layout
        )
        backward_finite = jnp.isfinite(grad_norm) & stays_finite(proposed, before, layout)
        nonfinite = ~is_idle & ~(forward_finite & backward_finite)
        applied = ~is_idle & ~(nonfinite & self.skip_nonfinite)

        opt_arrays, new_params = update_if(
            applied, lambda *inputs: optimize(*inputs)[0], before, grads, layout
        )
        model_state = select(applied, outcome.model_state, old.model_state)
        model, new_opt_state = eqx.combine((new_params, opt_arrays), (frozen, opt_rest))
        new = Variables(model, model_state, new_opt_state, old.loss_scale)

        norms = {"grad_norm": grad_norm}
        if self.per_layer_norms:
            norms |= _layer_norms("grad_norm", grads) | _layer_norms("weight_norm", params)
        own: dict[str, Reading] = {"loss": outcome.loss, "skipped": Sum(~applied)}
        own |= {name: Mean(norm, 1.0) for name, norm in norms.items()}
        own |= _learning_rate(proposed[0])
        scale_too_large = jnp.array(False)
        if self.loss_scale is not None and old.loss_scale is not None:
            own["loss_scale"] = Latest(old.loss_scale.value)
            scale_too_large = forward_finite & old.loss_scale.can_shrink(self.loss_scale)
            adjusted = old.loss_scale.adjusted(self.loss_scale, ~nonfinite)
            new = new._replace(loss_scale=select(is_idle, old.loss_scale, adjusted))
        taken = sorted({*own, "retry"} & outcome.metrics.keys())
        if taken:
            raise InputError(f"The step itself reports {taken[0]!r}. Rename or drop that metric.")
        report = Report(
            {**outcome.metrics, **own},
            applied,
            nonfinite,
            scale_too_large,
            unmet,
            outcome,
            grads,
            updates,
            before,
            proposed,
        )
        return new, report

    def ema_weight(self, count: Int[Array, ""]) -> Any:
        """The weight of the new value in the EMA, after `count` earlier updates."""
        assert self.ema is not None
        return 1 - (self.ema(count) if callable(self.ema) else self.ema)

    def average(self, ema_model: PyTree, model: PyTree, count: Int[Array, ""]) -> PyTree:
        """The EMA of the trainable arrays."""
        weight, (params, _) = self.ema_weight(count), self.partition(model)
        return jax.tree.map(
            lambda new, old: None if new is None else old + weight * (new - old),
            params,
            ema_model,
            is_leaf=lambda x: x is None,
        )


def select(condition: Bool[Array, ""], new: PyTree, old: PyTree) -> PyTree:
    """`new` if `condition` holds and else `old`, bit for bit. The types are always `old`'s."""

    def choose(new: Any, old: Any) -> Any:
        if new is old or not trees.is_array(old):
            return old
        return jnp.where(condition, _typed_like(new, old), old)

    return jax.tree.map(choose, new, old)


def _typed_like(new: Any, old: Array) -> Array:
    return new if trees.is_key(old) else jnp.astype(new, old.dtype)


def _norm(tree: PyTree) -> Float[Array, ""]:
    squares = (jnp.sum(jnp.abs(widen(x)) ** 2) for x in jax.tree.leaves(tree))
    return jnp.sqrt(functools.reduce(operator.add, squares))


def _learning_rate(opt_state: PyTree) -> dict[str, Latest]:
    """The rate just used, if `optax.inject_hyperparams` recorded it."""
    for path, leaf in trees.named_arrays(opt_state):
        if trees.matches(path, "hyperparams.learning_rate"):
            return {"learning_rate": Latest(leaf)}
    return {}


def _layer_norms(prefix: str, tree: PyTree) -> dict[str, Array]:
    layers = collections.defaultdict(list)
    for path, leaf in trees.named_arrays(tree):
        layers[path.rpartition(".")[0] or path].append(leaf)
    return {f"{prefix}/{layer}": _norm(leaves) for layer, leaves in layers.items()}
