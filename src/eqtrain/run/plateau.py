"""Lowering the learning rate when validation stops improving."""

from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from eqtrain._base import trees
from eqtrain._base.errors import InputError, require_at_least, suggest, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.run.config import usual_mode
from eqtrain.run.events import Event, is_scheduled_validation
from eqtrain.step.hyperparams import hyperparams_of
from eqtrain.step.state import TrainState

NO_RATE = (
    "ReduceOnPlateau finds no learning rate that it can lower. Inject a constant one, as in "
    "optax.inject_hyperparams(optax.adam)(learning_rate=1e-3), or use "
    'OptimizerConfig(schedule="plateau").'
)


class ReduceOnPlateau:
    """A callback for `fit` that lowers the learning rate when a validation metric stalls.

    Use it when you cannot tell in advance how long a run will need. The optimiser must expose a
    constant `learning_rate` through `optax.inject_hyperparams`. With
    `OptimizerConfig(schedule="plateau")`, `fit` adds this callback itself. Each member of an
    `ensemble` is judged by its own score.

    Args:
        metric: The validation metric to watch. With several validation sets, `loss` is the first's.
        factor: What the rate is multiplied by.
        patience: The rate falls after this many validations in a row without a new best score.
        mode: Whether the lowest or the highest score is best. For usual names, such as `accuracy`,
            this is known.
        threshold: The fraction by which a score must beat the best one to count as better.
        min_rate: The rate falls no further than this.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> sgd = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5)
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, sgd)
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> def stalled(state):  # A validation that never improves.
    ...     return {"loss": 1.0}
    >>> halve = et.ReduceOnPlateau(factor=0.5, patience=2)
    >>> config = et.FitConfig(40, eval_every=10, quiet=True)
    >>> et.fit(step, state, loader, config, valid=stalled, callbacks=[halve]).train["learning_rate"]
    0.25

    See also: `et.fit`, `et.OptimizerConfig`.
    """

    @typechecked
    def __init__(
        self,
        metric: str = "loss",
        factor: float = 0.1,
        patience: int = 10,
        *,
        mode: Literal["min", "max"] | None = None,
        threshold: float | int = 0.0,
        min_rate: float | int = 0.0,
    ) -> None:
        if not 0 < factor < 1:
            raise InputError(f"factor must lie between 0 and 1, but is {factor}.")
        require_at_least(1, patience=patience)
        require_at_least(0, threshold=threshold, min_rate=min_rate)
        self.mode = mode or usual_mode(metric)
        if self.mode is None:
            raise InputError(f'Set mode to "min" or "max", to say which end of {metric} is best.')
        self.metric, self.factor, self.patience = metric, factor, patience
        self.threshold, self.min_rate = threshold, min_rate
        self._begin("loss")

    def _begin(self, loss_name: str) -> None:
        """`fit` calls this when a run starts, with the name of its first validation set's loss."""
        self._watched = loss_name if self.metric == "loss" else self.metric
        self._reset()

    def _reset(self) -> None:
        """Forgets the scores so far."""
        self._best: Any = np.nan
        self._stale: Any = 0

    def __call__(self, event: Event) -> None:
        # The extra validation at a run's end does not count, so that extending the run later gives
        # the rates that a longer one would have had.
        if event.valid is None or not is_scheduled_validation(event):
            return
        has_stalled = self._judge(self._scores(event.valid, event.state))
        if has_stalled.any():
            event.replace(self._lowered(event.state, has_stalled))

    def state_dict(self) -> dict[str, Any]:
        return {"watches": [self.metric, self.mode], "best": self._best, "stale": self._stale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["watches"] == [self.metric, self.mode]:
            self._best, self._stale = state["best"], state["stale"]

    def _scores(self, valid: Mapping[str, Any], state: TrainState) -> Float[np.ndarray, "*members"]:
        scalars = [name for name, value in valid.items() if np.ndim(value) == 0]
        if self._watched not in scalars:
            raise InputError(
                f"ReduceOnPlateau watches {self._watched!r}, but validation reports no such "
                f"scalar. {suggest(self._watched, scalars)}"
            )
        score = valid[self._watched]
        if state.members:
            score = [valid.get(f"{self._watched}/{i}", score) for i in range(state.members)]
        return np.array(score)

    def _judge(self, scores: Float[np.ndarray, "*members"]) -> Bool[np.ndarray, "*members"]:
        """Takes note of a validation, and says whose patience it has used up."""
        scores = scores if self.mode == "min" else -scores
        bar = self._best - self.threshold * np.abs(self._best)
        is_best = np.isfinite(scores) & (np.isnan(bar) | (scores < bar))
        self._best = np.where(is_best, scores, self._best)
        stale = np.where(is_best, 0, self._stale + 1)
        self._stale = np.where(stale >= self.patience, 0, stale)
        return stale >= self.patience

    def _lowered(self, state: TrainState, has_stalled: Bool[np.ndarray, "*members"]) -> TrainState:
        arrays, controls = dict(trees.named_arrays(state)), rate_controls(state)
        if not controls:
            warn(NO_RATE)
        for rate, control in controls.items():
            # A schedule has a scale in the place of its rate, and the floor is then scaled too.
            floor = self.min_rate and self.min_rate * (arrays[control] / arrays[rate])
            lowered = jnp.maximum(arrays[control] * self.factor, jnp.fmin(floor, arrays[control]))
            arrays[control] = jnp.where(has_stalled, lowered, arrays[control])
        return trees.split(state)[1].fill(arrays.values())


def rate_controls(state: TrainState) -> dict[str, str]:
    """For the path of each learning rate that can be lowered, that of the array to change."""
    return {
        x.path: x.schedule.get("plateau_scale", x.path)
        for x in hyperparams_of(state)
        if x.name == "learning_rate" and (not x.schedule or "plateau_scale" in x.schedule)
    }
