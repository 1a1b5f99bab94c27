"""What has changed since a checkpoint was saved, and what follows from that.

Most changes take effect by themselves, because they are compiled into the step. Some live in the
state, where the checkpoint would override them. And some make earlier measurements meaningless.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.matcher import differences, listing
from eqtrain.optim.schedule import ScheduleState
from eqtrain.run.logs.window import Window
from eqtrain.run.progress import Progress
from eqtrain.run.resume.record import Identity, is_users_own
from eqtrain.sharding import processes
from eqtrain.sharding.placement import place
from eqtrain.step.state import TrainState
from eqtrain.store.checkpoints import array_differences
from eqtrain.store.folder import RunFolder
from eqtrain.store.migrate import SEED, Record

_LOSS, _OPTIMIZER = "the loss function", "the optimiser"


@dataclasses.dataclass(frozen=True)
class Changes:
    """How a launch differs from a checkpoint. Each change is a line of text, by its name."""

    arrays: Mapping[str, str]
    settings: Mapping[str, str]
    code: Mapping[str, str]
    """The loss, the optimiser, and the hyperparameters that the optimiser keeps in its state."""
    is_loss_the_same: bool
    """False also if that cannot be told."""

    @staticmethod
    def since(record: Record, now: Identity) -> "Changes":
        identity, probe = record["identity"], record["probe"]
        shared = [name for name in now.facts if name in identity["facts"]]
        settings = differences(identity["entries"], now.entries) | differences(
            {name: identity["facts"][name] for name in shared},
            {name: now.facts[name] for name in shared},
        )
        arrays, is_same = array_differences(record, now.arrays), {}
        # Other libraries trace the same code otherwise. A false alarm would teach users to ignore
        # the true ones.
        if now.has_digests and not arrays and probe["environment"] == now.environment:
            if probe["loss"] is not None and probe["loss_context"] == now.loss_context:
                is_same[_LOSS] = probe["loss"] == now.loss_digest(probe["batch"])
            if probe["optimizer"] is not None:
                is_same[_OPTIMIZER] = probe["optimizer"] == now.optimizer_digest
        code = {name: f"{name}: edited" for name, same in is_same.items() if not same}
        code |= differences(probe["hyperparameters"], now.hyperparameters)
        return Changes(arrays, settings, code, is_same.get(_LOSS, False))

    def with_horizons(
        self, state: TrainState, initial: Mapping[str, np.ndarray], *, until: float
    ) -> "Changes":
        """Adds each schedule that would be at the rate 0 before its step has trained `until` then.

        Stretching it gives a run that no unbroken one equals, so that is for the user to accept.
        """
        ended = {id(x.first_steps) for x in trees.find(state, ScheduleState) if x.ends_at_zero}
        code = dict(self.code)
        for path, array in trees.named_arrays(state):
            if id(array) in ended and path in initial:
                old, new = processes.to_host(array).max(), initial[path].max()
                if old < new and until > max(old, int(state.step)):
                    code[path] = (
                        f"the schedule's length: {old:.0f} steps, at the end of which the learning "
                        f"rate is 0. It would be stretched to {new:.0f}."
                    )
        return dataclasses.replace(self, code=code)

    def lines(self) -> list[str]:
        return [*self.settings.values(), *self.code.values()]

    def require_resumable(self, folder: RunFolder, step: int, *, accept: bool) -> None:
        """Refuses other arrays, and other settings or code unless the user accepts those."""
        if self.arrays:
            own = [line for path, line in self.arrays.items() if path.startswith("model.")]
            lines = listing([*self.settings.values(), *(own or self.arrays.values())])
            hint = " To start it from these weights, set init_weights (--init-weights)."
            raise InputError(
                f"{folder} holds a run with other arrays:{lines}"
                f"Choose a new run_dir (--run-dir).{'' if own else hint}"
            )
        # Before the first step, the code has had no effect. An imported run has never had any.
        settings = {k: x for k, x in self.settings.items() if step > 0 or "microbatches" not in k}
        refused = settings or (self.code if step > 0 else {})
        if refused and not accept:
            raise InputError(
                f"{folder} holds a run with other settings:{listing(refused.values())}"
                "Choose a new run_dir (--run-dir), or go on with accept_changes "
                "(--accept-changes)."
            )

    def apply_to_state(self, state: TrainState, initial: Mapping[str, np.ndarray]) -> TrainState:
        """`state` with the changed settings. `initial` is that of the `Identity`."""

        def is_changed(path: str, stored: np.ndarray) -> bool:
            if path == "key":
                return SEED in self.settings
            if path.startswith("loss_scale."):
                return any(
                    name.startswith("step.") and "loss_scale" in name for name in self.settings
                )
            if path.endswith(".first_steps"):
                if path in self.code or int(state.step) == 0:
                    return True  # An imported run, for one, has no past rates to keep.
                # A longer run keeps its horizon. This is a schedule that gains or loses one.
                return bool(self.lines() and np.any(np.isinf(stored) != np.isinf(initial[path])))
            return path in self.code

        def updated(path: str, array: Any) -> Any:
            if path not in initial or not is_changed(path, processes.to_host(array)):
                return array
            return trees.from_bits(place(initial[path], array.sharding), like=array)

        return trees.map_named(updated, state)

    def apply_to_progress(self, progress: Progress, *, validates_the_loss: bool) -> bool:
        """Forgets the measurements that no longer compare. Says whether the best score is one."""
        if _LOSS in self.code:
            progress.window, progress.best_loss = Window(), math.inf
        if self._do_scores_compare(progress.criterion or "", validates_the_loss):
            return False
        had_best = progress.best_step is not None
        progress.forget_validations()
        return had_best

    def _do_scores_compare(self, criterion: str, validates_the_loss: bool) -> bool:
        if any(name.startswith("valid.") or name == "use_ema" for name in self.settings):
            return False
        if _LOSS in self.code:
            return not criterion.endswith("loss")
        if not any(map(is_users_own, self.settings)):
            return True
        # One of the user's own settings has changed, and could stand for anything. If the optimiser
        # has changed too, that explains it.
        return self.is_loss_the_same and (validates_the_loss or bool(self.code))
