"""Carrying a state over to another step, such as one that trains more of the model."""

import collections
import dataclasses
from collections.abc import Container
from typing import Any

import jax
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain.step.definition import Definition
from eqtrain.step.hyperparams import injected, is_hyperparam
from eqtrain.step.schedules import counter_paths
from eqtrain.step.state import Latecomers, TrainState


def carry_over(definition: Definition, old: TrainState, *, restart_schedule: bool) -> TrainState:
    """The new step's first state for the model of `old`, with all of `old` that fits it."""
    fresh = definition.restart(old)
    restarted = counter_paths(fresh.opt_state) if restart_schedule else set()
    opt_state = _keep_matching(old.opt_state, fresh.opt_state, but=restarted)
    # A static scale is a setting, so it must be the new step's own.
    scales = [x.loss_scale for x in definition.learners.values() if x.loss_scale]
    keep_loss_scale = all(scale.period for scale in scales)
    return dataclasses.replace(
        fresh,
        step=old.step,
        opt_state=opt_state,
        latecomers=_latecomers(old, fresh),
        ema_model=_keep_matching(old.ema_model, fresh.ema_model),
        ema_state=_keep_matching(old.ema_state, fresh.ema_state),
        loss_scale=_keep_matching(old.loss_scale if keep_loss_scale else None, fresh.loss_scale),
        skipped=old.skipped,
        nonfinite=old.nonfinite,
        nonfinite_streak=old.nonfinite_streak,
    )


def kept_and_fresh(old: TrainState, new: TrainState) -> tuple[list[str], list[str]]:
    """The parts of `new` that `carry_over` takes from `old`, and the others, in a user's words.

    The optimiser's parts are named by their classes, such as `ScaleByAdamState`.
    """
    stored, parts = dict(trees.by_place(old.opt_state)), collections.defaultdict(list)
    for place, leaf in trees.by_place(new.opt_state):
        if trees.is_array(leaf) and not _is_setting(place):
            names = [kind.__name__ for kind in place[1:] if kind.__name__.endswith("State")]
            name = names[-1] if names else "other state"
            # That only counts updates. Calling it kept would suggest that the rate is kept too.
            if not name.endswith("HyperparamsState"):
                parts[name].append(_fits(stored.get(place), leaf))
    outcomes = {is_kept for part in parts.values() for is_kept in part}
    if len(outcomes) == 1:
        parts = {"the optimiser's state": list(outcomes)}
    if any(x.name == "learning_rate" and not x.schedule for x in injected(new.opt_state)):
        parts["the learning rate"] = [False]
    if new.ema_model is not None:
        parts["the EMA"] = [old.ema_model is not None]

    def those(is_kept: bool) -> list[str]:
        counts = {name: (part.count(is_kept), len(part)) for name, part in parts.items()}
        return [
            name if count == total else f"{count} of the {total} arrays of {name}"
            for name, (count, total) in counts.items()
            if count
        ]

    return those(True), those(False)


def _latecomers(old: TrainState, fresh: TrainState) -> tuple[Latecomers, ...]:
    """The earlier ones, and the weights that now join an optimiser which keeps its count."""
    stored, weights = dict(trees.by_place(old.opt_state)), dict(trees.named_arrays(fresh.model))
    kept, new = {}, {}
    for place, leaf in trees.by_place(fresh.opt_state):
        if _fits(stored.get(place), leaf):
            kept[place[0]] = stored[place]
        elif trees.is_array(leaf):
            new[place[0]] = trees.owner_of(place[0], leaf, weights)
    counts, paths = {}, set()
    for path, count in kept.items():
        part, _, name = path.rpartition(".")
        owners = {x for inner, x in new.items() if x is not None and trees.is_below(inner, part)}
        # A part that holds other parts, such as injected hyperparameters, counts for another
        # reason.
        is_innermost = not any(
            x != path and x.endswith(".count") and trees.is_below(x, part) for x in kept
        )
        if name == "count" and owners and is_innermost:
            counts[path], paths = count, paths | owners
    earlier = [x for x in old.latecomers if x.counts.keys() <= kept.keys()]
    return (*earlier, Latecomers(counts, tuple(sorted(paths)))) if counts else tuple(earlier)


def _keep_matching(old: PyTree, fresh: PyTree, *, but: Container[str] = ()) -> PyTree:
    """`fresh`, with the arrays of `old` that have the same place and shape."""
    stored = dict(trees.by_place(old))

    def choose(place: tuple[Any, ...], leaf: Any) -> Any:
        kept: Any = stored.get(place)
        if _is_setting(place) or place[0] in but or not _fits(kept, leaf):
            return leaf
        return kept.astype(leaf.dtype) if trees.is_float(leaf) else kept

    return jax.tree.structure(fresh).unflatten(choose(*item) for item in trees.by_place(fresh))


def _is_setting(place: tuple[Any, ...]) -> bool:
    """Injected hyperparameters and a schedule's horizon are the new optimiser's own settings."""
    return is_hyperparam(place[0]) or "first_steps" in place[0].split(".")


def _fits(old: Any, new: Any) -> bool:
    if not (trees.is_array(old) and trees.is_array(new)) or old.shape != new.shape:
        return False
    return old.dtype == new.dtype or (trees.is_float(old) and trees.is_float(new))
