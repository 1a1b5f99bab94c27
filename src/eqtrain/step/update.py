"""The whole pure step: from a state and a batch to the next state, without `jit` or placement.

A step has one `Learner`, which is a loss with its optimiser, or under `alternate` several that take
turns. In its turn, a learner

1. differentiates its loss over the batch (`gradients.py`),
2. has its optimiser propose new weights (`optimizer.py`), and
3. applies them, unless something is not finite.

The step then moves the EMA (`ema.py`), counts, and reports its metrics.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.promotion import current_promotion, usual_promotion, widen
from eqtrain._base.types import Batch
from eqtrain.ops.guard import global_norm, stays_finite, update_if
from eqtrain.sharding.layout import Layout
from eqtrain.step import ema
from eqtrain.step.checks.hints import hint_at_mistakes
from eqtrain.step.gradients import Objective
from eqtrain.step.hyperparams import injected, is_hyperparam
from eqtrain.step.learner import Learner
from eqtrain.step.loss import Call, Loss, Outcome, reserved_key
from eqtrain.step.metrics import Latest, Mean, Metric, Sum, is_empty, join_names, merge_rows, stack
from eqtrain.step.optimizer import (
    Proposal,
    batch_gradient,
    takes_each_example,
    without_search_records,
)
from eqtrain.step.precision.casts import for_storage
from eqtrain.step.precision.loss_scale import LossScaleState
from eqtrain.step.precision.policy import treats_frozen_apart
from eqtrain.step.rows import Rows
from eqtrain.step.state import Latecomers, TrainState, first_state, strongly_typed, typed_ema_model
from eqtrain.step.tally import Report

Flag: TypeAlias = Bool[Array, ""]


class Variables(NamedTuple):
    """The parts of a `TrainState` that one learner reads and writes."""

    model: PyTree
    model_state: PyTree
    opt_state: PyTree
    loss_scale: LossScaleState | None


class Turn(NamedTuple):
    """What one learner did."""

    name: str
    after: Variables
    """If the turn was skipped, only the loss scale can differ from before."""
    metrics: dict[str, Metric]
    applied: Flag
    nonfinite: Flag
    scale_too_large: Flag
    """Whether non-finite gradients can be blamed on a dynamic loss scale that can still shrink."""
    # The rest is for `Step.gradients` and for post-mortems. Elsewhere, the compiler drops it.
    outcome: Outcome
    grads: PyTree
    updates: PyTree
    before: tuple[PyTree, PyTree]
    """The optimiser's arrays and the parameters."""
    proposed: tuple[PyTree, PyTree]
    """What the optimiser makes of those, whether it is applied or not."""


@dataclasses.dataclass(frozen=True)
class Update:
    """The pure step that `make_step` and `alternate` define."""

    learners: Mapping[str, Learner]
    order: tuple[str, ...]
    """The learners' names as they take turns. A name may come several times."""
    rows: Rows

    def __call__(
        self, state: TrainState, batch: Batch, halted: Flag, layout: Layout
    ) -> tuple[TrainState, Report]:
        """One step. If `halted`, nothing changes, not even the counters."""
        turns = self.turns(state, batch, halted, layout)
        last, own = turns[-1].after, {turn.name: turn.after for turn in turns}
        opt_state = pack([own[name].opt_state for name in self.learners])
        learned = last.model, last.model_state, opt_state
        applied = _any([turn.applied for turn in turns])
        if len(turns) > 1:  # If one turn is skipped as non-finite, the others are taken back too.
            applied &= ~_any([turn.nonfinite & ~turn.applied for turn in turns])
            before = state.model, state.model_state, state.opt_state
            learned = trees.select(applied, learned, before)
        model, model_state, opt_state = learned

        opt_states = self._unpack(state.opt_state), self._unpack(opt_state)
        averaged = [
            ema.Averaged(learner.ema, learner.partition(model)[0], old, new)
            for learner, old, new in zip(self.learners.values(), *opt_states, strict=True)
            if learner.ema is not None
        ]
        ema_model, ema_state = ema.advance(state, model, model_state, averaged, applied)

        state = dataclasses.replace(
            state,
            model=model,
            model_state=model_state,
            opt_state=opt_state,
            ema_model=ema_model,
            ema_state=ema_state,
            loss_scale=pack([own[name].loss_scale for name in self.learners]),
        )
        nonfinite = _any([turn.nonfinite for turn in turns])
        # A dynamic loss scale overflows on purpose, which must not end a run.
        unexplained = _any([turn.nonfinite & ~turn.scale_too_large for turn in turns])
        return counted(state, halted, applied, nonfinite, unexplained), self._report(turns, applied)

    def turns(self, state: TrainState, batch: Batch, halted: Flag, layout: Layout) -> list[Turn]:
        """Runs the learners in order. Each gets the model as the one before has left it."""
        call = dataclasses.replace(
            training_call(state, layout, self.rows),
            positions=jnp.arange(self.rows.examples(batch)),
            frozen=self._frozen_paths(state.model),
        )
        step_key = call.key
        model, model_state, turns = state.model, state.model_state, []
        pairs = zip(self._unpack(state.opt_state), self._unpack(state.loss_scale), strict=True)
        own = dict(zip(self.learners, pairs, strict=True))
        for number, name in enumerate(self.order):
            if number:
                call = dataclasses.replace(call, key=reserved_key(step_key, number))
            before = Variables(model, model_state, *own[name])
            turns.append(self._turn(name, before, state.latecomers, batch, call, halted))
            model, model_state, *own[name] = turns[-1].after  # pyright: ignore[reportArgumentType]
        return turns

    def _turn(
        self,
        name: str,
        old: Variables,
        latecomers: Sequence[Latecomers],
        batch: Batch,
        call: Call,
        halted: Flag,
    ) -> Turn:
        learner, layout = self.learners[name], call.layout
        params, frozen = learner.partition(old.model)

        # 1. The gradient.
        objective = Objective(
            learner.loss,
            params,
            frozen,
            (old.model_state, batch, call),
            scale=1.0 if old.loss_scale is None else old.loss_scale.value,
            accumulate=learner.accumulate,
            exact=learner.is_exact,
            each_example=takes_each_example(old.opt_state),
        )
        if objective.traced is not None:
            hint_at_mistakes(learner, old.model, objective.traced)
        grads, outcome = objective.gradients(params)
        loss, whole = outcome.loss.value, batch_gradient(grads, old.opt_state)
        grad_norm = _norm(whole, layout)

        # 2. The optimiser's proposal. Usually it is only tested, and `update_if` computes it again
        # in place, so that the old and the new values are never in memory together. An optimiser
        # that runs the loss costs too much for that.
        opt_arrays, opt_rest = eqx.partition(old.opt_state, eqx.is_array)
        optimize, before = _optimizing(learner, objective, loss, opt_rest), (opt_arrays, params)
        prefix = str(list(self.learners).index(name)) if len(self.learners) > 1 else ""
        for late in latecomers:
            optimize = _counting_apart(optimize, late, prefix)
        proposed, proposal = optimize(before, grads)

        # 3. The guard. An idle turn is skipped, but is not non-finite whatever its values are.
        is_idle = halted | is_empty(outcome.loss)
        forward_finite = jnp.isfinite(loss)
        forward_finite &= stays_finite(outcome.model_state, old.model_state, layout)
        backward_finite = jnp.isfinite(grad_norm)
        after, earlier = without_search_records((proposed, before))
        backward_finite &= stays_finite(after, earlier, layout)
        nonfinite = ~is_idle & ~(forward_finite & backward_finite)
        applied = ~is_idle & ~(nonfinite & learner.skip_nonfinite)
        if proposal.ran_the_loss:
            kept = trees.select(applied, proposed, before)
        else:
            kept = update_if(applied, lambda *x: optimize(*x)[0], before, grads, layout)
        opt_state, model = eqx.combine(kept, (opt_rest, frozen))
        model_state = trees.select(applied, outcome.model_state, old.model_state)

        own: dict[str, Metric] = {"loss": outcome.loss, "skipped": Sum(~applied)}
        own["grad_norm"] = Mean(grad_norm, 1.0)
        if learner.per_layer_norms:
            own |= _layer_norms("grad_norm", whole, layout)
            own |= _layer_norms("weight_norm", params, layout)
        own |= _learning_rates(proposed[0])
        loss_scale, scale_too_large = old.loss_scale, jnp.array(False)
        if learner.loss_scale is not None and loss_scale is not None:
            own["loss_scale"] = Latest(loss_scale.value)
            scale_too_large = forward_finite & loss_scale.can_shrink(learner.loss_scale)
            adjusted = loss_scale.adjusted(learner.loss_scale, ~nonfinite)
            loss_scale = trees.select(is_idle, loss_scale, adjusted)
        return Turn(
            name=name,
            after=Variables(model, model_state, opt_state, loss_scale),
            metrics=with_own_metrics(outcome.metrics, own),
            applied=applied,
            nonfinite=nonfinite,
            scale_too_large=scale_too_large,
            outcome=outcome,
            grads=grads,
            updates=proposal.updates,
            before=before,
            proposed=proposed,
        )

    def _report(self, turns: Sequence[Turn], applied: Flag) -> Report:
        metrics, counts = {}, {}
        for name in self.learners:
            own = [turn for turn in turns if turn.name == name]
            metrics[name] = own[0].metrics if len(own) == 1 else _over_turns(own)
            # What a learner measured enters the log only if it has learned from it.
            has_learned = applied & _any([turn.applied for turn in own])
            counts[name] = {
                key: has_learned | (key == "skipped" or isinstance(metric, Latest))
                for key, metric in metrics[name].items()
            }
        metrics = join_names(metrics)
        if len(self.learners) > 1:
            metrics["skipped"] = Sum(~applied)
        report = Report.of(metrics, join_names(counts))
        return report._replace(metrics=self.summarize(report.metrics, of_losses=True))

    def summarize(self, values: dict[str, Any], *, of_losses: bool) -> dict[str, Any]:
        """Adds the sum of several learners' losses, if `values` are what those reported."""
        names = [f"{name}/loss" for name in self.learners]
        if of_losses and len(names) > 1 and all(name in values for name in names):
            return values | {"loss": sum(values[name] for name in names)}
        return values

    # Before the first step, and between steps.

    def init(self, model: PyTree, model_state: PyTree, key: PRNGKeyArray) -> TrainState:
        learners = list(self.learners.values())
        for learner in learners:
            learner.require_suitable(model)
        model = trees.map_arrays(strongly_typed, model)
        model = for_storage(learners[0].loss.precision, model, self._untrained_paths(model))
        params = [learner.partition(model)[0] for learner in learners]
        opt_state = pack([x.optimizer.init(own) for x, own in zip(learners, params, strict=True)])
        # A counter that starts as a Python number would be held constant by `jit`.
        model_state, opt_state = trees.map_numbers(jnp.asarray, (model_state, opt_state))
        averaged = [own for x, own in zip(learners, params, strict=True) if x.ema is not None]
        ema_model, ema_state = ema.first(averaged, model, model_state)
        return first_state(
            model,
            key,
            model_state=model_state,
            opt_state=opt_state,
            ema_model=ema_model,
            ema_state=ema_state,
            loss_scale=pack(
                [x.loss_scale and LossScaleState.first(x.loss_scale) for x in learners]
            ),
        )

    def infer(
        self,
        task: Literal["measure", "predict"],
        fn: Callable[..., Any] | None,
        state: TrainState,
        batch: Batch,
        start: Int[Array, ""],
        examples: Float[Array, ""],
        use_ema: bool,
        layout: Layout,
    ) -> PyTree:
        """The metrics or the outputs of `fn`, or else of the losses, with the inference model.

        `start` is the index in the data set of the batch's first example, and `examples` says
        for how many it stands. After a `collate`, that need not be the number of its rows.
        """
        losses = {name: learner.loss for name, learner in self.learners.items()}
        if fn is not None:
            losses = {"": Loss(fn, next(iter(losses.values())).precision)}
        # This key does not depend on the step, so that all of a run's validations draw alike.
        key = reserved_key(state.key, 0)
        call = Call(
            step=state.step,
            key=key,
            shared_key=reserved_key(key, 0),
            positions=start + jnp.arange(self.rows.examples(batch)),
            training=False,
            layout=layout,
            rows=self.rows,
            ema_model=None if state.ema_model is None else trees.Packed.of(state.inference_model()),
            frozen=self._frozen_paths(state.model),
        )
        batch = self.rows.spread(batch, layout)
        inputs = state.inference_model(ema=use_ema), state.inference_state(ema=use_ema), batch
        results = {}
        for name, loss in losses.items():
            own_key = key if loss.is_per_example else jax.random.fold_in(key, start)
            own = *inputs, dataclasses.replace(call, key=own_key)
            results[name] = (
                loss.measure(*own, examples) if task == "measure" else loss.predict(*own)
            )
        return results[""] if "" in results else join_names(results)

    def gradients(self, state: TrainState, batch: Batch, layout: Layout) -> PyTree:
        """The gradient that each learner would give its optimiser at its first turn."""
        turns = self.turns(state, batch, jnp.array(False), layout)
        return pack([next(x.grads for x in turns if x.name == name) for name in self.learners])

    def sample_updates(self, state: TrainState) -> list[PyTree]:
        """What each optimiser, and its EMA, would do if the gradients equalled the parameters."""
        samples, opt_states = [], self._unpack(state.opt_state)
        for learner, opt_state in zip(self.learners.values(), opt_states, strict=True):
            params, _ = learner.partition(state.model)
            grads, loss = jax.tree.map(widen, params), widen(state.step)
            samples.append(learner.optimizer.sample(grads, opt_state, params, loss).updates)
            if callable(learner.ema):
                samples.append(ema.weight_of_new(learner.ema, state.step))
        return samples

    def _frozen_paths(self, model: PyTree) -> frozenset[str]:
        """The arrays that no learner trains, if a precision has to know them to compute."""
        is_needed = any(treats_frozen_apart(x.loss.precision) for x in self.learners.values())
        return self._untrained_paths(model) if is_needed else frozenset()

    def _untrained_paths(self, model: PyTree) -> frozenset[str]:
        learners = [x for x in self.learners.values() if not x.is_for_inference]
        trained = {path for learner in learners for path in learner.trained_paths(model)}
        return frozenset(path for path, _ in trees.named_arrays(model) if path not in trained)

    def _unpack(self, packed: PyTree) -> Sequence[PyTree]:
        return packed if len(self.learners) > 1 else [packed]


def training_call(state: TrainState, layout: Layout, rows: Rows) -> Call:
    """What the next step tells its loss, as far as that does not depend on the batch."""
    key = jax.random.fold_in(state.key, state.step)
    ema_model = None if state.ema_model is None else trees.Packed.of(typed_ema_model(state))
    return Call(state.step, key, reserved_key(key, 0), jnp.arange(0), True, layout, rows, ema_model)


def pack(items: Sequence[PyTree]) -> PyTree:
    """How a state holds one value for each learner: as a tuple, unless there is only one."""
    return tuple(items) if len(items) > 1 else items[0]


def counted(
    state: TrainState, halted: Flag, applied: Flag, nonfinite: Flag, unexplained: Flag
) -> TrainState:
    """`state` with its counters moved on by one step."""

    def count(counter: Int[Array, ""], happened: Flag) -> Int[Array, ""]:
        return counter + happened.astype(counter.dtype)

    streak = jnp.where(applied & ~nonfinite, 0, count(state.nonfinite_streak, unexplained))
    return dataclasses.replace(
        state,
        step=count(state.step, ~halted),
        skipped=count(state.skipped, ~(applied | halted)),
        nonfinite=count(state.nonfinite, nonfinite),
        nonfinite_streak=streak,
    )


def with_own_metrics(users: dict[str, Metric], own: dict[str, Metric]) -> dict[str, Metric]:
    if taken := sorted({*own, "retry"} & users.keys()):
        raise InputError(f"The step itself reports {taken[0]!r}. Rename or drop that metric.")
    return users | own


def _optimizing(
    learner: Learner, objective: Objective, loss: Float[Array, ""], opt_rest: PyTree
) -> Any:
    """From the optimiser's arrays and the parameters, and a gradient, to their next values.

    It is used several times in a turn, and `jit` lets all of those share one trace.
    """
    promotion = current_promotion()

    @jax.jit
    def optimize(before: tuple[PyTree, PyTree], grads: PyTree) -> tuple[PyTree, Proposal]:
        opt_arrays, params = before
        opt_state = eqx.combine(opt_arrays, opt_rest)

        @jax.jit  # A line search calls this in several places.
        def run_the_loss(trial: PyTree) -> tuple[Float[Array, ""], PyTree]:
            with promotion():  # The optimiser runs under JAX's usual rules, but the loss may not.
                grads, outcome = objective.gradients(jax.tree.map(trees.typed_like, trial, params))
            return outcome.loss.value, batch_gradient(grads, opt_state)

        proposal = learner.optimizer.update(
            grads, opt_state, params, value=loss, objective=run_the_loss
        )
        opt_arrays = eqx.filter(trees.map_numbers(jnp.asarray, proposal.opt_state), eqx.is_array)
        with usual_promotion():
            after = opt_arrays, eqx.apply_updates(params, proposal.updates)
        after = jax.tree.map(trees.typed_like, after, before)
        # Otherwise weight decay would shrink a table that the loss reads through `stop_gradient`.
        idle = {path for path, _ in trees.named_arrays(params)} - objective.reached
        after = _with_those_of(before, idle, after)
        return after, dataclasses.replace(proposal, opt_state=None)

    return optimize


def _counting_apart(optimize: Any, late: Latecomers, prefix: str) -> Any:
    """`optimize`, in which these weights get the correction of bias that their own age calls for.

    Optax has one count for all weights. So it runs with each, and the compiler drops what is
    unused.
    """

    def with_both(before: tuple[PyTree, PyTree], grads: PyTree) -> tuple[PyTree, Proposal]:
        after, proposal = optimize(before, grads)
        if proposal.ran_the_loss:  # A line search finds one step for all weights together.
            return after, proposal
        own, _ = optimize((late.rewound(before[0], prefix), before[1]), grads)
        return _with_those_of(own, set(late.paths), after), proposal

    return with_both


def _with_those_of(other: tuple[PyTree, PyTree], paths: set[str], tree: PyTree) -> PyTree:
    """`tree`, an optimiser's arrays and the weights, with some weights and moments of `other`."""
    params, others = dict(trees.named_arrays(other[1])), dict(trees.named_arrays(other))

    def choose(path: str, new: Array) -> Array:
        # The optimiser's count or rate may happen to be named like a scalar weight.
        is_own = eqx.is_inexact_array(new) and not is_hyperparam(path, or_schedule=True)
        owner = trees.owner_of(path.partition(".")[2], new, params)
        return others[path] if is_own and owner in paths else new

    return trees.map_named(choose, tree) if paths else tree


def _over_turns(turns: Sequence[Turn]) -> dict[str, Metric]:
    """The metrics of a learner that had several turns, merged as those of microbatches are."""
    merged = merge_rows(stack([turn.metrics for turn in turns]))
    return merged | {"skipped": Sum(merged["skipped"].value > 0)}


def _learning_rates(opt_state: PyTree) -> dict[str, Metric]:
    """The rates just used, if `optax.inject_hyperparams` recorded any."""
    rates = [x for x in injected(opt_state) if x.name == "learning_rate"]
    # Several are named by the parts of their paths that they do not share, such as their labels.
    paths = [x.path.split(".") for x in rates]
    own = [
        [x for i, x in enumerate(path) if any(y[i : i + 1] != [x] for y in paths)] for path in paths
    ]
    names = ["/".join(["learning_rate", *parts]) for parts in own]
    return {name: Latest(rate.value) for name, rate in zip(names, rates, strict=True)}


def _layer_norms(prefix: str, tree: PyTree, layout: Layout) -> dict[str, Metric]:
    layers = collections.defaultdict(list)
    for path, leaf in trees.named_arrays(tree):
        layers[path.rpartition(".")[0] or path].append(leaf)
    return {f"{prefix}/{name}": Mean(_norm(x, layout), 1.0) for name, x in layers.items()}


def _norm(tree: PyTree, layout: Layout) -> Float[Array, ""]:
    return global_norm([widen(x) for x in jax.tree.leaves(tree)], layout)


def _any(flags: Sequence[Flag]) -> Flag:
    return functools.reduce(jnp.logical_or, flags)
