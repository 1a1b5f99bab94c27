"""Carrying a state over to another step, such as one that trains more of the model."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain.step.state import TrainState


def carry_over(old: TrainState, fresh: TrainState, *, keep_loss_scale: bool) -> TrainState:
    """`fresh`, the new step's first state for the same model, with all of `old` that fits it."""
    return dataclasses.replace(
        fresh,
        step=old.step,
        opt_state=_keep_matching(old.opt_state, fresh.opt_state),
        ema_model=_keep_matching(old.ema_model, fresh.ema_model),
        ema_state=_keep_matching(old.ema_state, fresh.ema_state),
        loss_scale=_keep_matching(old.loss_scale if keep_loss_scale else None, fresh.loss_scale),
        skipped=old.skipped,
        nonfinite=old.nonfinite,
        nonfinite_streak=old.nonfinite_streak,
    )


def _keep_matching(old: PyTree, fresh: PyTree) -> PyTree:
    """`fresh`, with the arrays of `old` that have the same place and shape."""
    stored = dict(_by_place(old))

    def choose(place: tuple[Any, ...], leaf: Any) -> Any:
        kept: Any = stored.get(place)
        # Injected hyperparameters and a schedule's horizon are the new optimiser's own settings.
        is_setting = not {"hyperparams", "first_steps"}.isdisjoint(place[0].split("."))
        if is_setting or not (trees.is_array(leaf) and trees.is_array(kept)):
            return leaf
        if trees.is_float(leaf) and trees.is_float(kept):
            kept = kept.astype(leaf.dtype)
        return kept if trees.describe(kept) == trees.describe(leaf) else leaf

    return jax.tree.structure(fresh).unflatten(choose(*item) for item in _by_place(fresh))


def _by_place(tree: PyTree) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, with its path and the classes along that path.

    The path alone would not do: the `count` of Adam is not that of L-BFGS.
    """
    lineages = _lineages(jax.tree.structure(tree))
    for (path, leaf), lineage in zip(trees.named_leaves(tree), lineages, strict=True):
        yield (path, *lineage), leaf


def _lineages(structure: Any) -> Iterator[tuple[type, ...]]:
    node = structure.node_data()
    if node is None:
        yield ()
    else:
        for child in structure.children():
            yield from ((node[0], *lineage) for lineage in _lineages(child))
