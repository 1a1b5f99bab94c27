"""What one loss and its optimiser do to a model."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.ops.guard import for_testing, global_norm, stays_finite, update_if
from eqtrain.sharding.layout import Layout
from eqtrain.step import casting
from eqtrain.step.gradients import example_gradients, gradients
from eqtrain.step.hyperparams import injected
from eqtrain.step.loss import Call, Loss, Outcome
from eqtrain.step.loss_scale import LossScale, LossScaleState
from eqtrain.step.metrics import Demand, Latest, Mean, Reading, Sum, widen
from eqtrain.step.optimizer import (
    Optimizer,
    Proposal,
    batch_gradient,
    takes_each_example,
    without_search_records,
)
from eqtrain.step.promotion import current_promotion, usual_promotion
from eqtrain.step.settling import Pace
from eqtrain.step.slips import Notices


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
    """What the optimiser gets, which may have a row for each example."""
    updates: PyTree
    before: tuple[PyTree, PyTree]
    """The optimiser's arrays and the parameters."""
    proposed: tuple[PyTree, PyTree]
    """What the update makes of those, whether it is applied or not."""


@dataclasses.dataclass(frozen=True)
class Update:
    """A loss, its optimiser and their options. A `Step` runs one of these, or several in turn."""

    loss: Loss
    optimizer: Optimizer
    trainable: PyTree
    trainable_patterns: tuple[str, ...]
    """Narrows `trainable` to the paths that match, unless it is empty."""
    freeze: tuple[str, ...]
    accumulate: int
    loss_scale: LossScale | None
    ema: float | Callable[[Int[Array, ""]], Any] | None
    skip_nonfinite: bool
    per_layer_norms: bool
    is_for_inference: bool = False
    """If so, the model need not have anything to train."""
    notices: Notices = dataclasses.field(default_factory=Notices)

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
        if not jax.tree.leaves(params) and not self.is_for_inference:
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
        options: dict[str, Any] = {
            "scale": 1.0 if old.loss_scale is None else old.loss_scale.value,
            "accumulate": self.accumulate,
            "layout": layout,
            "notices": self.notices,
        }
        inputs = frozen, old.model_state, batch, call
        differentiate = example_gradients if takes_each_example(old.opt_state) else gradients
        grads, outcome = differentiate(self.loss, params, *inputs, **options)
        whole = batch_gradient(grads, old.opt_state)
        loss, grad_norm = outcome.loss.value, _norm(whole, layout)
        opt_arrays, opt_rest = eqx.partition(old.opt_state, eqx.is_array)
        promotion = current_promotion()

        @jax.jit  # A line search calls this in several places.
        def objective(trial: PyTree) -> tuple[Float[Array, ""], PyTree]:
            """This step's loss and gradient at other parameters. Its layer state is dropped."""
            trial = jax.tree.map(_typed_like, trial, params)
            with promotion():
                grads, outcome = gradients(self.loss, trial, *inputs, **options)
            return outcome.loss.value, grads

        @jax.jit  # This is used several times below, and `jit` lets them all share one trace.
        def optimize(before: PyTree, grads: PyTree) -> tuple[PyTree, Proposal]:
            """The optimiser's arrays and the parameters after the update, and the update itself."""
            opt_arrays, params = before
            opt_state = eqx.combine(opt_arrays, opt_rest)
            proposal = self.optimizer.update(
                grads, opt_state, params, value=loss, objective=objective
            )
            opt_state = trees.map_numbers(jnp.asarray, proposal.opt_state)
            with usual_promotion():
                moved = eqx.apply_updates(params, proposal.updates)
            after = jax.tree.map(_typed_like, (eqx.filter(opt_state, eqx.is_array), moved), before)
            return after, dataclasses.replace(proposal, opt_state=None)

        # Usually this first result is only checked. `update_if` computes it again, in place, so
        # that the old and the new values are never in memory together. An optimiser that runs the
        # loss costs too much for that.
        before = opt_arrays, params
        runs_once = optimize.eval_shape(before, grads)[1].ran_the_loss
        tested = grads if runs_once else for_testing(grads, grad_norm, layout)
        proposed, proposal = optimize(before, tested)

        # Such a step is skipped without being counted as non-finite, whatever its values are.
        is_idle = jnp.logical_or(outcome.loss.count == 0, halted)
        unmet = {k: x.unmet for k, x in outcome.metrics.items() if isinstance(x, Demand)}
        forward_finite = jnp.isfinite(loss) & stays_finite(
            outcome.model_state, old.model_state, layout
        )
        backward_finite = jnp.isfinite(grad_norm) & stays_finite(
            without_search_records(proposed), without_search_records(before), layout
        )
        nonfinite = ~is_idle & ~(forward_finite & backward_finite)
        applied = ~is_idle & ~(nonfinite & self.skip_nonfinite)

        if runs_once:
            opt_arrays, new_params = select(applied, proposed, before)
        else:
            opt_arrays, new_params = update_if(
                applied, lambda *inputs: optimize(*inputs)[0], before, grads, layout
            )
        model_state = select(applied, outcome.model_state, old.model_state)
        model, new_opt_state = eqx.combine((new_params, opt_arrays), (frozen, opt_rest))
        new = Variables(model, model_state, new_opt_state, old.loss_scale)

        norms = {"grad_norm": grad_norm}
        if self.per_layer_norms:
            norms |= _layer_norms("grad_norm", whole, layout)
            norms |= _layer_norms("weight_norm", params, layout)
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
            proposal.updates,
            before,
            proposed,
        )
        return new, report

    def ema_weight(self, count: Int[Array, ""]) -> Any:
        """The weight of the new value in the EMA, after `count` earlier updates."""
        assert self.ema is not None
        with usual_promotion():
            return 1 - (self.ema(count) if callable(self.ema) else self.ema)

    def average(
        self, ema_model: PyTree, model: PyTree, pace: Pace, slower: Mapping[str, Pace]
    ) -> PyTree:
        """The EMA of the trainable arrays. `slower` has those whose pace is not the step's."""
        usual_weight, (params, _) = self.ema_weight(pace.earlier), self.partition(model)

        def move(key_path: Any, new: Any, old: Any) -> Any:
            if new is None:
                return None
            own = slower.get(trees.dotted(key_path))
            weight = usual_weight if own is None else self.ema_weight(own.earlier)
            with usual_promotion():
                moved = old + weight * (new - old)
            return moved if own is None else select(own.has_moved, moved, old)

        return jax.tree.map_with_path(move, params, ema_model, is_leaf=lambda x: x is None)


def select(condition: Bool[Array, ""], new: PyTree, old: PyTree) -> PyTree:
    """`new` if `condition` holds and else `old`, bit for bit. The types are always `old`'s."""

    def choose(new: Any, old: Any) -> Any:
        if new is old or not trees.is_array(old):
            return old
        return jnp.where(condition, _typed_like(new, old), old)

    return jax.tree.map(choose, new, old)


def _typed_like(new: Any, old: Array) -> Array:
    return new if trees.is_key(old) else jnp.astype(new, old.dtype)


def _norm(tree: PyTree, layout: Layout) -> Float[Array, ""]:
    return global_norm([widen(x) for x in jax.tree.leaves(tree)], layout)


def _learning_rate(opt_state: PyTree) -> dict[str, Latest]:
    """The rate just used, if `optax.inject_hyperparams` recorded it."""
    for found in injected(opt_state):
        if found.name == "learning_rate":
            return {"learning_rate": Latest(found.value)}
    return {}


def _layer_norms(prefix: str, tree: PyTree, layout: Layout) -> dict[str, Array]:
    layers = collections.defaultdict(list)
    for path, leaf in trees.named_arrays(tree):
        layers[path.rpartition(".")[0] or path].append(leaf)
    return {f"{prefix}/{layer}": _norm(leaves, layout) for layer, leaves in layers.items()}
