"""`train`: training as a stream of steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

from eqtrain._base.errors import require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain.run.batches import require_trainable
from eqtrain.run.events import Event
from eqtrain.run.loop import Feed, Loop
from eqtrain.run.phases import Stage
from eqtrain.run.retry import Retry
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step


@typechecked
def train(
    step: Step,
    state: TrainState,
    batches: Any,
    *,
    max_nonfinite: int | None = 10,
    retry: Retry | None = None,
    skip_errors: bool = False,
) -> Iterator[Event]:
    """Yields an `Event` after each step, for as long as there are batches.

    Use it when you want to write the loop yourself. It reads batches ahead and keeps the devices
    busy, but unlike `fit` it does not log, validate or save. It works on a private copy of `state`,
    unless the step was made with `donate=True`.

    Args:
        step: From `make_step`, `custom_step`, `alternate` or `ensemble`.
        state: Where to start.
        batches: A `Loader`, which is endless and continues at `state.step`; any iterable of
            global batches; or `None` for a loss that needs no data.
        max_nonfinite: The number of non-finite steps in a row that raises a `NonFiniteError`.
        retry: As for `fit`.
        skip_errors: As in `FitConfig`. Otherwise such a step raises a `StepError`.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> for event in et.train(step, state, loader):
    ...     if event.step == 50:
    ...         state = event.state
    ...         break
    >>> round(state.model.weight.item(), 2)
    3.0

    See also: `et.fit`, `et.Event`, `et.evaluate`.
    """
    require_at_least(1, max_nonfinite=max_nonfinite)
    require_trainable(batches, step)
    state = step.compiler.accept(state)
    stages = [Stage(0, step, retry, batches, 0)]
    feed = Feed(stages, int(state.step))
    loop = Loop(
        stages,
        state,
        feed,
        donate=step.donate,
        max_nonfinite=max_nonfinite,
        skip_errors=skip_errors,
        needs={},
    )
    return _events(loop)


def _events(loop: Loop) -> Iterator[Event]:
    with contextlib.closing(loop.feed):
        while loop.prefetch():
            event = Event(loop, loop.advance()[0])
            yield event
            if event.stop_reason is not None:
                break
        loop.wait()
        if loop.feed.error is not None:
            raise loop.feed.error
