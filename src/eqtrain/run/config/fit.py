"""The options of `fit`."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from eqtrain._base.errors import InputError, require_at_least
from eqtrain.run.config.durations import in_steps
from eqtrain.run.config.plain import check_fields


class Timetable(NamedTuple):
    """The durations of a `FitConfig`, in steps."""

    steps: int | None
    eval_every: int | None
    checkpoint_every: int | None


@dataclasses.dataclass(frozen=True)
class FitConfig:
    """When a run logs, validates, saves and stops."""

    steps: int | str | None
    """The run's whole length, in steps (1000) or epochs (5ep), or None for no end."""
    run_dir: Path | None = None
    """The folder for logs, checkpoints and weights. A run that is already there is resumed."""
    log_every: int = 100
    """Steps between log lines. Each line has the means since the one before."""
    eval_every: int | str | None = 1000
    """Steps or epochs between validations. There is also one at the end."""
    checkpoint_every: int | str | None = None
    """Steps or epochs between checkpoints. There is also one at each best score and at the end."""
    _: dataclasses.KW_ONLY
    checkpoint_seconds: float | None = 300.0
    """The longest time between checkpoints."""
    keep_checkpoints: int = 3
    """How many of the latest checkpoints are kept, besides the best."""
    stop_at: int | None = None
    """Pause after this step, without changing the schedule. Repeating without it resumes."""
    eval_at_start: bool = False
    """Also validate before the first step."""
    best_metric: str | None = None
    """The validation metric that picks the best checkpoint. By default the loss."""
    best_mode: Literal["min", "max"] = "min"
    """Whether the lowest or the highest value of best_metric is best."""
    patience: int | None = None
    """Stop after so many validations in a row without a new best."""
    use_ema: bool = True
    """Validate and export the averaged weights, if there are any."""
    max_nonfinite: int | None = 10
    """Stop with a post-mortem after so many non-finite steps in a row."""
    init_weights: Path | None = None
    """Start a new run from this weights file or run folder, with a fresh optimiser."""
    accept_changes: bool = False
    """Resume even though settings that alter the result have changed."""
    fuse: int = 1
    """Run up to so many steps in one call, which helps small models. Slow for CPU convolutions."""
    profile: tuple[int, int] | None = None
    """Record a profiler trace for TensorBoard, from the first of these steps to the second."""
    debug: bool = False
    """Run without compiling, and stop at the operation that first makes a NaN."""
    quiet: bool = False
    """Print nothing. The run folder's logs are still written."""

    free_on_resume: ClassVar[frozenset[str]] = frozenset(
        """steps run_dir log_every eval_every checkpoint_every checkpoint_seconds keep_checkpoints
        stop_at eval_at_start patience max_nonfinite accept_changes profile debug
        quiet fuse""".split()  # noqa: SIM905
    )

    launch_only: ClassVar[frozenset[str]] = frozenset(
        {"stop_at", "accept_changes", "profile", "debug"}
    )
    """These are not stored, so that a later command does not inherit them."""

    def __post_init__(self) -> None:
        check_fields(self)
        _, eval_every, checkpoint_every = self._timetable(steps_per_epoch=1)
        require_at_least(1, eval_every=eval_every, checkpoint_every=checkpoint_every)
        require_at_least(0, stop_at=self.stop_at)
        require_at_least(0, checkpoint_seconds=self.checkpoint_seconds)
        counts = "log_every", "keep_checkpoints", "patience", "max_nonfinite", "fuse"
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        if self.profile and not (self.run_dir and 1 <= self.profile[0] <= self.profile[1]):
            raise InputError(
                f"profile is {self.profile}, but needs a run_dir and steps with 1 <= first <= last."
            )

    def timetable(self, batches: Any) -> Timetable:
        """`steps`, `eval_every` and `checkpoint_every` in steps, for a run on these batches."""
        return self._timetable(getattr(batches, "steps_per_epoch", None))

    def _timetable(self, steps_per_epoch: int | None) -> Timetable:
        names = Timetable._fields
        return Timetable(*(in_steps(name, getattr(self, name), steps_per_epoch) for name in names))
