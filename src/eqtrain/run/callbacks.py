"""The callbacks of a run: the user's, and the one that a plateau schedule needs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain.optim.schedule import PlateauState
from eqtrain.run.config import FitConfig, best_mode
from eqtrain.run.events import Callback, Event, Periodic
from eqtrain.run.plateau import NO_RATE, ReduceOnPlateau, rate_controls
from eqtrain.run.resume.callback_states import CallbackStates
from eqtrain.run.validation import Validation
from eqtrain.step.state import TrainState


class Callbacks:
    """Calls each callback in turn. `states` has a first state for each stage of the run.

    Attributes:
        stored: What checkpoints keep of the callbacks.
    """

    def __init__(
        self,
        callbacks: Iterable[Callback],
        states: Sequence[TrainState],
        validation: Validation,
        config: FitConfig,
    ) -> None:
        self._callbacks = list(callbacks)
        schedules = trees.find([state.opt_state for state in states], PlateauState)
        if schedules and not self.plateaus:
            metric, first = config.best_metric or validation.default_metric, schedules[0]
            mode = best_mode(config)
            self._callbacks.append(ReduceOnPlateau(metric, first.factor, first.patience, mode=mode))
        for plateau in self.plateaus:
            plateau._begin(validation.default_metric)
            if not validation or config.eval_every is None:
                raise InputError(
                    "Lowering the rate on a plateau needs regular validations. Give the run "
                    "validation data and an eval_every, or choose another schedule "
                    "(--optimizer.schedule)."
                )
            if not any(map(rate_controls, states)):
                raise InputError(NO_RATE)
        owners = [] if config.run_dir is None else map(_owner, self._callbacks)
        self.stored = CallbackStates(owners, states)

    def __call__(self, event: Event, mesh: Mesh) -> None:
        due = [x for x in self._callbacks if Periodic(_period(x), x).is_due(event)]
        self._call(due, event, mesh)

    def at_the_end(self, event: Event, mesh: Mesh) -> None:
        """Calls those that wait for a validation, after a step that has turned out the last."""
        self._call([x for x in self._callbacks if _period(x) is None], event, mesh)

    @property
    def periods(self) -> list[int | None]:
        """The steps between each callback's actions. `None` stands for the validations."""
        return list(map(_period, self._callbacks))

    @property
    def has_bare_one(self) -> bool:
        """Whether some callback acts after every step."""
        return 1 in self.periods

    @property
    def predictions(self) -> list[tuple[Any, Callable[..., Any]]]:
        """The loaders and functions that the callbacks have said they will pass to `predict`."""
        return [x.predicts for x in self._callbacks if isinstance(x, Periodic) and x.predicts]

    @property
    def plateaus(self) -> list[ReduceOnPlateau]:
        return [x for x in map(_owner, self._callbacks) if isinstance(x, ReduceOnPlateau)]

    def _call(self, due: Sequence[Callback], event: Event, mesh: Mesh) -> None:
        if due:
            self.stored.remember(event.step)
            with jax.set_mesh(mesh):
                for callback in due:
                    callback(event)


def _owner(callback: Any) -> Any:
    """The object behind a callback, which may be a method, or in `every` or `partial`."""
    if isinstance(callback, Periodic):
        return _owner(callback.callback)
    if isinstance(callback, functools.partial):
        return _owner(callback.func)
    return getattr(callback, "__self__", callback)


def _period(callback: Callback) -> int | None:
    if isinstance(callback, Periodic):
        return callback.period
    return None if isinstance(callback, ReduceOnPlateau) else 1
