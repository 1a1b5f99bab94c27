"""What is due after which step."""

import dataclasses
from collections.abc import Sequence

from eqtrain.run.config import FitConfig, Timetable


@dataclasses.dataclass(frozen=True)
class Agenda:
    """It depends on the step's number alone, so all processes and all launches agree on it."""

    config: FitConfig
    timetable: Timetable
    phase_starts: Sequence[int]
    callback_periods: Sequence[int | None]
    has_validation: bool

    @property
    def limits(self) -> list[int | None]:
        """What decides when the run ends. A run that has ended goes on if these change."""
        return [self.timetable.steps, self.config.patience, *self.phase_starts]

    def reason_to_end(self, step: int, stale_validations: int) -> str | None:
        if self.timetable.steps is not None and step >= self.timetable.steps:
            return "completed"
        if self.config.patience is not None and stale_validations >= self.config.patience:
            return "early stopping"
        return None

    def validates_at(self, step: int) -> bool:
        return _divides(self.timetable.eval_every, step)

    def logs_at(self, step: int) -> bool:
        """The training log has a row every `log_every` steps, and at more frequent validations."""
        log_every, eval_every = self.config.log_every, self.timetable.eval_every
        validates_more_often = self.has_validation and (eval_every or log_every) < log_every
        return _divides(log_every, step) or (validates_more_often and self.validates_at(step))

    def saves_at(self, step: int) -> bool:
        # If a phase's first step fails, the state is already that phase's, and cannot be saved.
        return _divides(self.timetable.checkpoint_every, step) or step in self.phase_starts

    def steps_until_due(self, step: int) -> int:
        """How many steps the next call may fuse before something else is due."""
        config, timetable = self.config, self.timetable
        if config.fuse == 1 or 1 in self.callback_periods:
            return 1
        periods = [config.log_every, timetable.eval_every, timetable.checkpoint_every]
        first_profiled, last_profiled = config.profile or (0, 0)
        marks = [timetable.steps, config.stop_at, first_profiled - 1, last_profiled]
        distances = [x - step % x for x in (*periods, *self.callback_periods) if x]
        distances += [x - step for x in (*marks, *self.phase_starts) if x and x > step]
        return min(distances)


def _divides(period: int | None, step: int) -> bool:
    return period is not None and step % period == 0
