"""Each of eqtrain's promises, as a comparison of two ways to the same result."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

import eqtrain as et
from eqtrain._base import trees
from eqtrain.check import task
from eqtrain.sharding import processes

_WIDTH, _STEPS = 64, 6
# With products at full precision, float32 stays far below this. A lost example does not.
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True)
class Comparison:
    difference: float
    """The largest difference, relative to the largest magnitude in its array."""
    allowed: float
    compared: str


def layout() -> Comparison:
    reference = _train(_step(layout=et.data_parallel(1))).model
    models = [_train(_step(layout=make())).model for make in (et.data_parallel, et.fsdp)]
    compared = f"one device, against data parallelism and FSDP on {jax.device_count()}"
    return Comparison(_difference(models, [reference, reference]), _ROUNDING, compared)


def accumulation() -> Comparison:
    whole, parts = (_train(_step(accumulate=count)).model for count in (1, 4))
    return Comparison(_difference(parts, whole), _ROUNDING, "whole batches, against 4 microbatches")


def interruption() -> Comparison:
    step = _step(ema=0.9)
    with tempfile.TemporaryDirectory() as folder:
        _train(step, run_dir=Path(folder), stop_at=_STEPS // 2)
        resumed = _train(step, run_dir=Path(folder))
    # Only the CPU promises the same bits from one run to the next.
    allowed = 0.0 if jax.default_backend() == "cpu" else _ROUNDING
    compared = "an unbroken run, against one that was paused and resumed"
    return Comparison(_difference(resumed, _train(step)), allowed, compared)


def evaluation() -> Comparison:
    step, data = _step(), task.examples(2 * _batch_size() + 3, _WIDTH)
    state = _first_state(step)
    measured = et.evaluate(step, state, et.Loader(data, _batch_size()))
    model = processes.to_host(state.model)
    x = data["x"].astype(np.float64)
    for layer in model.layers:
        x = x @ layer.weight.T + layer.bias
        x = x if layer is model.layers[-1] else np.tanh(x)
    expected = [((x - data["y"]) ** 2).mean(), np.int32(len(x))]
    found = [np.asarray(measured[name]) for name in ("loss", "examples")]
    compared = "the loss and the count of examples in uneven batches, against NumPy's"
    return Comparison(_difference(found, expected), _ROUNDING, compared)


def nonfinite_step() -> Comparison:
    step, batch = _step(ema=0.9), task.examples(_batch_size(), _WIDTH)
    before, _ = step(_first_state(step), batch)
    spoilt = batch | {"x": batch["x"].copy()}
    spoilt["x"][-1, -1] = np.nan
    after, _ = step(before, spoilt)
    found = after.model, after.opt_state, after.ema_model, after.nonfinite
    expected = before.model, before.opt_state, before.ema_model, np.int32(1)
    compared = "the state before a batch with one NaN, against that after it"
    return Comparison(_difference(found, expected), 0.0, compared)


PROMISES: list[Callable[[], Comparison]] = [
    layout,
    accumulation,
    interruption,
    evaluation,
    nonfinite_step,
]


def _loss(model: eqx.nn.MLP, batch: dict[str, Array], key: PRNGKeyArray) -> tuple[Array, Any]:
    return task.mean_error(model, batch), {"examples": et.Sum(len(batch["x"]))}


def _step(**options: Any) -> et.Step:
    # Adam would turn the rounding of a gradient near 0 into a whole step.
    return et.make_step(_loss, optax.sgd(0.5, momentum=0.9), **options)


def _batch_size() -> int:
    return 8 * jax.device_count()


def _first_state(step: et.Step) -> et.TrainState:
    return step.init_from(functools.partial(task.build, _WIDTH), key=jax.random.key(0))


def _train(step: et.Step, **options: Any) -> et.TrainState:
    loader = et.Loader(task.examples(4 * _batch_size(), _WIDTH), _batch_size())
    config = et.FitConfig(_STEPS, quiet=True, **options)
    return et.fit(step, _first_state(step), loader, config).state


def _difference(found: PyTree, expected: PyTree) -> float:
    def relative(x: Any, y: Any) -> float:
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        return np.abs(x - y).max() / (np.abs(y).max() or 1)

    sides = (trees.split(processes.to_host(tree))[0] for tree in (found, expected))
    return float(np.max([relative(x, y) for x, y in zip(*sides, strict=True)]))  # Keeps a NaN.
