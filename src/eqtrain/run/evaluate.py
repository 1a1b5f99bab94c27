"""One ordered pass over a data set, in which every example counts once."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.data.loader import Loader, evaluation_batches
from eqtrain.run.retry import CapacityError
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.loss import Call, Loss, reserved_key
from eqtrain.step.metrics import Demand, Mean, Metric, merge
from eqtrain.step.program import Arrays, Program
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, make_step


@typechecked
def evaluate(
    step: Step,
    state: TrainState,
    loader: Loader,
    fn: Callable[..., Any] | None = None,
    *,
    ema: bool = True,
) -> dict[str, float | np.ndarray]:
    """The loss and metrics of `state.inference_model(ema=ema)` over the loader's whole source.

    No example is padded or dropped. A mean whose count is 0 over the whole source is NaN.

    Args:
        step: Gives the layout, the precision and the default `fn`.
        state: Is left as it is.
        loader: Its batch size may be any; its shuffling is ignored.
        fn: Takes the loss's arguments. Returns what a loss does, or a dict of metrics alone.
        ema: Whether to use the averaged weights, if there are any.
    """
    totals: dict[str, Metric] = {}
    for _, metrics in _sweep(step, state, loader, fn, ema, "measure"):
        for name, metric in metrics.items():
            totals[name] = _add(totals.get(name), metric)
    demands = {name: total for name, total in totals.items() if isinstance(total, Demand)}
    if unmet := {name: int(demand.unmet) for name, demand in demands.items() if demand.unmet}:
        raise CapacityError(unmet)
    results = {name: _finish(metric) for name, metric in totals.items()}
    if fn is None and len(step._rule.updates) > 1:
        results["loss"] = sum(results[f"{name}/loss"] for name in step._rule.updates)
    return results


@typechecked
def predict(
    step: Step, state: TrainState, loader: Loader, fn: Callable[..., Any], *, ema: bool = True
) -> PyTree[np.ndarray]:
    """The outputs of `fn` for the loader's whole source: one row per example, in order.

    `fn` takes the loss's arguments, with `state.inference_model(ema=ema)` as the model.
    """
    parts = []
    for size, rows in _sweep(step, state, loader, fn, ema, "predict"):
        if (found := trees.leading_size(rows, "prediction")) != size:
            raise InputError(
                f"For {size} examples the prediction has {found} rows. Return one row for each."
            )
        parts.append(rows)
    return jax.tree.map(lambda *rows: np.concatenate(rows), *parts)


def for_inference(model: PyTree, model_state: PyTree = None) -> tuple[Step, TrainState]:
    """A step and a state with which to `evaluate` or `predict` on all devices, without training.

    Those then need their `fn`.
    """

    def no_loss(*_: Any) -> NoReturn:
        raise InputError("This step has no loss. Give `evaluate` a function, or use `make_step`.")

    step = make_step(no_loss, optax.identity())
    return step, step.init(model, key=jax.random.key(0), model_state=model_state)


def _sweep(
    step: Step,
    state: TrainState,
    loader: Loader,
    fn: Callable[..., Any] | None,
    ema: bool,
    task: Literal["measure", "predict"],
) -> Iterator[tuple[int, PyTree]]:
    """Each batch's size and its results on the host. The devices stay one batch ahead."""
    program, arrays = step._flatten(state)
    run = _compile(program, _Function(fn), ema, task)
    pending = None
    with outside_any_mesh():
        arrays = program.place(arrays)
    with contextlib.closing(evaluation_batches(loader, step.layout)) as batches:
        for start, batch in batches:
            with outside_any_mesh():
                started = trees.leading_size(batch), run(arrays, batch, np.int32(start))
            if pending is not None:
                yield jax.device_get(pending)
            pending = started
    yield jax.device_get(pending)


@dataclasses.dataclass(frozen=True)
class _Function:
    """A cache key for any callable, even a module that holds arrays and so has no hash."""

    fn: Callable[..., Any] | None

    def __hash__(self) -> int:
        return hash(type(self.fn))

    def __eq__(self, other: Any) -> bool:
        # A bound method is a new object at each access, but equal to the last.
        return self.fn is other.fn or (inspect.ismethod(self.fn) and self.fn == other.fn)


@functools.lru_cache(maxsize=32)
def _compile(program: Program, function: _Function, ema: bool, task: str) -> Callable[..., PyTree]:
    fn = function.fn
    losses = {name: update.loss for name, update in program.rule.updates.items()}
    if fn is not None:
        losses = {"": Loss(fn, program.rule.first.loss.precision)}

    def run(arrays: Arrays, batch: Batch, start: Int[Array, ""]) -> PyTree:
        state: TrainState = program.skeleton.fill(arrays)
        model, model_state = state.inference_model(ema=ema), state.inference_state(ema=ema)
        # The same draws at every step, so that a run's validations can be compared.
        key = reserved_key(state.key, 0)
        positions = start + jnp.arange(trees.leading_size(batch))
        results = {}
        for name, loss in losses.items():
            own_key = key if loss.is_per_example else jax.random.fold_in(key, start)
            call = Call(state.step, own_key, reserved_key(key, 0), positions, training=False)
            results[name] = getattr(loss, task)(model, model_state, batch, call)
        return results[""] if "" in results else merge(results)

    return jax.jit(run, out_shardings=program.layout.replicated)


def _add(total: Metric | None, metric: Metric) -> Metric:
    """Adds in 64 bits, in which a million batches lose nothing."""
    values = [np.asarray(x, np.result_type(x, np.int64)) for x in jax.tree.leaves(metric)]
    if total is not None:
        combine = np.maximum if isinstance(metric, Demand) else np.add
        values = [combine(a, b) for a, b in zip(jax.tree.leaves(total), values, strict=True)]
    return jax.tree.structure(metric).unflatten(values)


def _finish(metric: Metric) -> float | np.ndarray:
    value = np.asarray(metric.needed if isinstance(metric, Demand) else metric.total)
    if isinstance(metric, Mean):
        value = value / np.where(metric.count == 0, np.nan, metric.count)
        if metric.finish is not None:
            value = np.asarray(metric.finish(jnp.asarray(value)))
    return float(value) if value.ndim == 0 else value
