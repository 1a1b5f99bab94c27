"""The options of `fit`."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from eqtrain._base.errors import InputError, require_at_least
from eqtrain.run.config.plain import check_fields


@dataclasses.dataclass(frozen=True)
class FitConfig:
    """When a run logs, validates, saves and stops."""

    steps: int | None
    """The total number of steps, or None for no end."""
    run_dir: Path | None = None
    """The folder for logs, checkpoints and weights. A run that is already there is resumed."""
    log_every: int = 100
    """Steps between log lines. Each line has the means since the one before."""
    eval_every: int | None = 1000
    """Steps between validations. There is also one at the end."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. There is also one at each best score, and at the end."""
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
    """Whether the lowest or the highest value of that metric is best."""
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
    profile: tuple[int, int] | None = None
    """Record a profiler trace for TensorBoard, from the first of these steps to the second."""
    debug: bool = False
    """Run without compiling, and stop at the operation that first makes a NaN."""
    quiet: bool = False
    """Print nothing. The run folder's logs are still written."""

    free_on_resume: ClassVar[frozenset[str]] = frozenset(
        """steps run_dir log_every eval_every checkpoint_every checkpoint_seconds keep_checkpoints
        stop_at eval_at_start patience max_nonfinite accept_changes profile debug
        quiet""".split()  # noqa: SIM905
    )

    launch_only: ClassVar[frozenset[str]] = frozenset(
        {"stop_at", "accept_changes", "profile", "debug"}
    )
    """These are not stored, so that a later command does not inherit them."""

    def __post_init__(self) -> None:
        check_fields(self)
        require_at_least(0, steps=self.steps, stop_at=self.stop_at)
        require_at_least(0, checkpoint_seconds=self.checkpoint_seconds)
        counts = "log_every", "eval_every", "checkpoint_every", "keep_checkpoints", "patience"
        require_at_least(1, **{name: getattr(self, name) for name in (*counts, "max_nonfinite")})
        if self.profile and not (self.run_dir and 1 <= self.profile[0] <= self.profile[1]):
            raise InputError(
                f"profile is {self.profile}, but needs a run_dir and steps with 1 <= first <= last."
            )
