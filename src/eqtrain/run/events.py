"""What `train` yields, and what a callback of `fit` receives."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Array

from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.run.loop import Loop, Taken
from eqtrain.run.pictures import Image, as_pixels
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.step.tally import unwrapped


@dataclasses.dataclass
class Notes:
    """What the callbacks of one step asked to have logged."""

    scalars: dict[str, float] = dataclasses.field(default_factory=dict)
    images: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


class Event:
    """What `train` yields after each step, and what `fit` passes to its callbacks.

    Attributes:
        step: The batches taken so far: 1 after the first update.
        epoch: The batch's epoch, from 0. Always 0 unless the batches come from a `Loader`.
        batch: The batch, on the devices.
        valid: The validation metrics, if `fit` validated after this step; otherwise `None`.
        stop_reason: What was passed to `stop`, or `None`.

    See also: `et.train`, `et.fit`, `et.every`.
    """

    def __init__(
        self,
        loop: Loop,
        taken: Taken,
        valid: Mapping[str, Any] | None = None,
        notes: Notes | None = None,
        *,
        validates: bool = False,
        is_scheduled: bool = False,
    ) -> None:
        self.step: int = taken.step
        self.epoch: int = loop.feed.epoch(self.step)
        self.batch: Batch = taken.batch
        self.valid = valid
        self.stop_reason: str | None = None
        self._loop, self._taken = loop, taken
        self._notes = notes
        self._validates, self._is_scheduled = validates, is_scheduled
        self._state: TrainState | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Array]:
        """The step's metrics. Reading their values waits for the devices."""
        return unwrapped(self._taken.metrics, self._taken.wraps)

    @property
    def state(self) -> TrainState:
        """The state after this step. Reading it makes the loop copy it, so that it stays valid."""
        if self._state is None:
            if self._loop.steps_taken != self.step:
                raise InputError(
                    f"The state of step {self.step} is gone: the loop has reused its memory. "
                    "Read `event.state` before asking for the next event, and keep that."
                )
            self._state = self._loop.state()
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        raise InputError(
            "Assigning to event.state would change nothing. Call event.replace(state)."
        )

    def replace(self, state: TrainState) -> None:
        """Goes on from `state`, which later callbacks see and this step's checkpoint stores.

        It must have the structure, shapes, types and step count of `event.state`. A Python number
        may stand for a scalar array. With several processes, each must call this at the same step.
        """
        if self._loop.steps_taken != self.step:
            raise InputError(
                f"The run is past step {self.step}. Call `replace` on the latest event instead."
            )
        self._loop.replace(state)
        self._state = None

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Adds scalars to this step's row of the training log."""
        for name, value in {**(values or {}), **more}.items():
            if not eqx.is_array_like(value) or np.ndim(value) != 0:
                raise InputError(f"Only scalars can be logged, but {name!r} is {value!r}.")
            self._require_notes().scalars[name] = float(value)

    def log_image(self, name: str, image: Image) -> None:
        """Logs a picture: (height, width) or (height, width, channels), uint8 or in [0, 1]."""
        self._require_notes().images[name] = as_pixels(processes.to_host(image))

    def stop(self, reason: str = "") -> None:
        """Ends the run after this step. With several processes, each must call it."""
        self.stop_reason = reason or "stopped by a callback"

    def _require_notes(self) -> Notes:
        if self._notes is None:
            raise InputError("`train` keeps no logs. Log from a callback of `fit`.")
        return self._notes


def is_scheduled_validation(event: Event) -> bool:
    """Whether `eval_every` falls on this step. The validation at a run's end may be an extra."""
    return event._is_scheduled


Callback: TypeAlias = Callable[[Event], object]


@dataclasses.dataclass(frozen=True)
class Periodic:
    """A callback that declares when it acts, so that the steps in between can be fused."""

    period: int | None
    """In steps. `None` stands for the steps at which `fit` validates."""
    callback: Callback
    predicts: tuple[Any, Callable[..., Any]] | None = None

    def __call__(self, event: Event) -> object:
        return self.callback(event) if self.is_due(event) else None

    def is_due(self, event: Event) -> bool:
        return event.step % self.period == 0 if self.period else event._validates


@typechecked
def every(
    n: int | Literal["validation"],
    callback: Callback,
    *,
    predicts: tuple[Any, Callable[..., Any]] | None = None,
) -> Callback:
    """Wraps `callback` so that it runs only on the steps that are multiples of `n`.

    `fit` calls a bare callback after every step, which slows the run if the callback reads the
    state or a metric.

    Args:
        n: The period in steps. With `"validation"`, the callback runs on the steps at which `fit`
            validates, or would if it had the data.
        callback: A function of an `Event`.
        predicts: The loader and the function that the callback will pass to `predict`, if any. On
            CPU, `fit` then compiles that while it trains, as it does the validation.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> progress = et.every(20, lambda event: print("step", event.step))
    >>> result = et.fit(step, state, loader, et.FitConfig(50, quiet=True), callbacks=[progress])
    step 20
    step 40

    See also: `et.fit`, `et.Event`.
    """
    if n != "validation":
        require_at_least(1, n=n)
    inherited = callback.predicts if isinstance(callback, Periodic) else None
    return Periodic(None if n == "validation" else n, callback, predicts or inherited)
