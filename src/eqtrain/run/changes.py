"""Going on with a run whose settings have changed.

Most settings take effect by themselves, because they are compiled into the step. Some live in the
state, where the checkpoint would override them. And some make earlier measurements meaningless.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from eqtrain._base import trees
from eqtrain.run.identity import SEED, is_users_own
from eqtrain.run.logs.window import Window
from eqtrain.run.probe import Findings
from eqtrain.run.progress import Progress
from eqtrain.sharding import processes
from eqtrain.sharding.placement import place
from eqtrain.step.hyperparams import is_hyperparam
from eqtrain.step.state import TrainState


@dataclasses.dataclass(frozen=True)
class Changes:
    """How a run differs from its checkpoint."""

    settings: Mapping[str, str]
    """A line for each setting that differs, by its name."""
    findings: Findings

    def lines(self) -> list[str]:
        return [*self.settings.values(), *self.findings.lines()]

    def apply_to_state(self, state: TrainState, initial: Mapping[str, np.ndarray]) -> TrainState:
        """`state` with the changed settings. `initial` is `settings_in` the state of a new run."""

        def is_changed(path: str, stored: np.ndarray) -> bool:
            if path == "key":
                return SEED in self.settings
            if path.startswith("loss_scale."):
                return any(
                    name.startswith("step.") and "loss_scale" in name for name in self.settings
                )
            if path.endswith(".first_steps"):
                if int(state.step) == 0:  # An imported run, for one, has no past rates to keep.
                    return True
                # A longer run keeps its horizon. This is a schedule that gains or loses one.
                return bool(np.isinf(stored) != np.isinf(initial[path])) and bool(self.lines())
            return path in self.findings.hyperparameters

        def updated(path: str, array: Any) -> Any:
            if path not in initial or not is_changed(path, processes.to_host(array)):
                return array
            return trees.from_bits(place(initial[path], array.sharding), like=array)

        return trees.split(state)[1].fill(updated(*item) for item in trees.named_arrays(state))

    def apply_to_progress(self, progress: Progress, *, validates_the_loss: bool) -> bool:
        """Forgets the measurements that no longer compare. Says whether the best score is one."""
        if self.findings.loss_changed:
            progress.window, progress.best_loss = Window(), math.inf
        if self._do_scores_compare(progress.criterion or "", validates_the_loss):
            return False
        had_best = progress.best_step is not None
        progress.forget_validations()
        return had_best

    def _do_scores_compare(self, criterion: str, validates_the_loss: bool) -> bool:
        findings = self.findings
        if any(name.startswith("valid.") or name == "use_ema" for name in self.settings):
            return False
        if findings.loss_changed:
            return not criterion.endswith("loss")
        if not any(map(is_users_own, self.settings)):
            return True
        # One of the user's own settings has changed, and could stand for anything.
        is_explained = findings.optimizer_changed or findings.hyperparameters
        return findings.loss_changed is False and bool(validates_the_loss or is_explained)


def settings_in(state: TrainState) -> dict[str, np.ndarray]:
    """Host copies of those few small arrays of a state that hold settings."""
    named = trees.named_arrays(state)
    return {path: processes.to_host(x).copy() for path, x in named if holds_a_setting(path)}


def holds_a_setting(path: str) -> bool:
    of_optimizer = path.startswith("opt_state.") and is_hyperparam(path, or_schedule=True)
    return of_optimizer or path == "key" or path.startswith("loss_scale.")
