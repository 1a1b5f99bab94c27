"""One ordered pass over a data set, in which every example counts once."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.data.loader import Loader, evaluation_batches, without_stand_ins
from eqtrain.ops.compiler import can_compile_ahead
from eqtrain.run.batches import require_batches
from eqtrain.run.retry import CapacityError
from eqtrain.step.metrics import Metric, accumulate, final_value, unmet_needs
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, step_without_loss
from eqtrain.step.traps import Caught


@typechecked
def evaluate(
    step: Step,
    state: TrainState,
    loader: Any,
    fn: Callable[..., Any] | None = None,
    *,
    ema: bool = True,
) -> dict[str, float | np.ndarray]:
    """Computes the loss and the metrics over the loader's whole source.

    Use it to score a state on test data; `fit` uses it to validate. The model is
    `state.inference_model(ema=ema)`. No example is padded or dropped, so the result does not depend
    on the batch size. A `Mean` whose count is 0 over the whole source is NaN.

    Args:
        step: Gives the layout, the precision and the default `fn`.
        state: Has the model to evaluate. It stays valid.
        loader: A `Loader`, whose batch size may be any and whose shuffling is ignored. Or a finite
            iterable of global batches, which may differ in size.
        fn: The function to run in place of the loss. It takes the same arguments, and returns
            either what a loss does or just a dict of metrics.
        ema: Whether to use the averaged weights, if there are any.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> trained = et.fit(step, state, loader, et.FitConfig(50, quiet=True)).state
    >>> round(et.evaluate(step, trained, loader)["loss"], 4)
    0.0

    See also: `et.predict`, `et.for_inference`, `et.Mean`, `et.Sum`.
    """
    totals: dict[str, Metric] = {}
    loader = without_stand_ins(loader) if isinstance(loader, Loader) else loader
    for _, metrics in _infer("measure", fn, step, state, loader, ema=ema):
        for name, metric in metrics.items():
            row = jax.tree.map(lambda x: x[None], metric)
            totals[name] = accumulate(totals.get(name), row)
    unmet: dict[str, int] = {}
    for name, need in unmet_needs(totals).items():
        name = name.rpartition("/")[0] if state.members else name  # Members share a capacity.
        if need:
            unmet[name] = max(unmet.get(name, 0), int(need))
    if unmet:
        raise CapacityError(unmet)
    values = {name: final_value(total) for name, total in totals.items()}
    return step.definition.summarize(values, of_losses=fn is None)


@typechecked
def predict(
    step: Step, state: TrainState, loader: Any, fn: Callable[..., Any], *, ema: bool = True
) -> PyTree[np.ndarray]:
    """Returns the outputs of `fn` for the loader's whole source: one row per example, in order.

    Use it for predictions, or for a metric such as AUROC that needs all of them at once. `fn` takes
    the loss's arguments, with `state.inference_model(ema=ema)` as the model. `loader` may also be
    an iterable of batches. For an ensemble, the second axis of each output is that of the members.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> trained = et.fit(step, state, loader, et.FitConfig(50, quiet=True)).state
    >>> inputs = et.Loader(np.array([1.0, 2.0, 3.0]), batch_size=8)
    >>> et.predict(step, trained, inputs, lambda model, x, key: jax.vmap(model)(x)).round(2)
    array([3., 6., 9.], dtype=float32)

    See also: `et.evaluate`, `et.for_inference`, `et.export`.
    """
    parts = []
    for size, rows in _infer("predict", fn, step, state, loader, ema=ema):
        # Where a batch has no rows, as one of joined graphs, the outputs are simply concatenated.
        if size is not None and (found := trees.leading_size(rows, "prediction")) != size:
            raise InputError(
                f"For {size} examples the prediction has {found} rows. Return one row for each."
            )
        parts.append(rows)
    return jax.tree.map(lambda *rows: np.concatenate(rows), *parts)


def for_inference(model: PyTree, model_state: PyTree = None) -> tuple[Step, TrainState]:
    """Makes a step and a state with which to `evaluate` or `predict` on all devices.

    Use it when you have a model but no training run, as after `load_weights`. The step has no loss,
    so give `evaluate` a function as `fn`.

    >>> step, state = et.for_inference(eqx.nn.PReLU(0.5))
    >>> inputs = et.Loader(np.array([-4.0, 1.0, 2.0]), batch_size=8)
    >>> et.predict(step, state, inputs, lambda model, x, key: jax.vmap(model)(x)).tolist()
    [-2.0, 1.0, 2.0]

    See also: `et.evaluate`, `et.predict`, `et.load_weights`.
    """
    step = step_without_loss()
    return step, step.init(model, key=jax.random.key(0), model_state=model_state)


def compile_ahead(
    task: Literal["measure", "predict"],
    fn: Callable[..., Any] | None,
    step: Step,
    state: TrainState,
    loader: Any,
    *,
    ema: bool,
) -> None:
    """Starts to compile what `evaluate` or `predict` will run, if that can go on beside training.

    A fault in the data or in `fn` is left for that later call to raise.
    """
    # Reading an iterable would use it up, and the shapes from `collate` cannot be foreseen.
    is_foreseeable = isinstance(loader, Loader) and loader.collate is None
    if is_foreseeable and can_compile_ahead(step.layout.platform):
        infer = step.compiler.inference(task, fn, state, ema=ema)
        try:
            for *_, batch in list(evaluation_batches(loader, step.layout, one_of_each_size=True)):
                infer.compile_ahead(batch)
        except Warning:  # The user has made it an error, and some are given only once.
            raise
        except Exception:
            return


def _infer(
    task: Literal["measure", "predict"],
    fn: Callable[..., Any] | None,
    step: Step,
    state: TrainState,
    loader: Any,
    *,
    ema: bool,
) -> Iterator[tuple[int | None, PyTree]]:
    """Each batch's size and its results on the host. The devices stay one batch ahead."""
    infer, running = step.compiler.inference(task, fn, state, ema=ema), None
    try:
        with contextlib.closing(_batches(loader, step)) as batches:
            for start, examples, batch in batches:
                results = infer(batch, start, examples)
                if running is not None:
                    yield jax.device_get(running)
                running = step.definition.rows.find_count(batch), results
    except Caught as caught:
        raise RuntimeError(f"The evaluation raised an error: {caught}") from caught.__cause__
    if running is None:
        raise InputError("There are no batches to evaluate. Was the iterable read before?")
    yield jax.device_get(running)


def _batches(loader: Any, step: Step) -> Generator[tuple[int, int, Batch], None, None]:
    """Each batch on the devices, after the index of its first example and their number."""
    if not isinstance(loader, Loader):
        require_batches(loader, "'loader'")
        yield from _placed(((None, batch) for batch in loader), step)
        return
    with contextlib.closing(evaluation_batches(loader, step.layout)) as batches:
        is_placed = loader.collate is None
        yield from batches if is_placed else _placed((x[1:] for x in batches), step)


def _placed(
    batches: Iterable[tuple[int | None, Batch]], step: Step
) -> Iterator[tuple[int, int, Batch]]:
    rows, layout, start = step.definition.rows, step.layout, 0
    for examples, batch in batches:
        size = (rows.count if layout.batch_shards > 1 else rows.find_count)(batch)
        if size != 0:
            yield start, examples or size or 1, rows.place(batch, layout)
            start += size or 1
