"""The options of `fit`."""

import copy
import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from tyro.conf import Suppress, arg

from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.paths import as_path
from eqtrain.config.parse import from_values
from eqtrain.config.values import check_fields, in_steps
from eqtrain.store.folder import read_options

if TYPE_CHECKING:
    from eqtrain.run.phases import Stage
    from eqtrain.step.state import TrainState

C = TypeVar("C", bound="FitConfig")

_USUAL_NAMES: dict[Literal["min", "max"], str] = {
    "min": r"(\w*_)?loss|error(_rate)?|r?mse\d*|mae\d*|nll|perplexity|ppl|[wc]er|fid|lpips|ece",
    "max": r"((balanced|m[ai]cro|mean|average)_)?"
    r"((top\d+_)?acc(uracy)?|top\d+|((roc|pr)_)?auc|auroc|auprc|precision|recall|f1|m?iou|dice)"
    r"|map|r2|bleu|psnr|ssim|reward",
}


class Timetable(NamedTuple):
    """The durations of a `FitConfig`, in steps."""

    steps: int | None
    eval_every: int | None
    checkpoint_every: int | None

    @staticmethod
    def of(config: "FitConfig", steps_per_epoch: int | None) -> "Timetable":
        names = Timetable._fields
        return Timetable(*(in_steps(x, getattr(config, x), steps_per_epoch) for x in names))


class Asked(NamedTuple):
    """The dotted names of the options that the user has set, even if only to their defaults."""

    flags: tuple[str, ...] = ()
    in_file: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Provenance:
    """How a configuration came to have its values."""

    given: Any = None
    """The configuration that `TrainConfig.settle` completed it from. `None` if it is as given."""
    split: dict[str, Any] = dataclasses.field(default_factory=dict)
    """How the data was divided, for `config.yaml`."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """What was said and warned of before the run had a log. `fit` moves it there."""


@dataclasses.dataclass(frozen=True)
class FitConfig:
    """When a run logs, validates, saves and stops.

    Give one to `fit`. Only `steps` is required. Without a `run_dir`, nothing is written.

    >>> config = et.FitConfig("5ep", "runs/first", eval_every="1ep", patience=3)
    >>> config.run_dir.name, config.log_every
    ('first', 100)

    Attributes:
        steps: How long to train in all, in steps (1000) or epochs (5ep). None has no end.
        run_dir: The folder for logs, checkpoints and weights: a local path, or a gs:// or s3://
            URL. A run that is already there is resumed.
        log_every: Steps between the lines of the training log, each of which covers the steps since
            the one before. If validations are more frequent, each of those gets a line too.
        eval_every: Steps or epochs between validations. There is also one at the end.
        checkpoint_every: Steps or epochs between checkpoints. There is also one at each best score
            and at the end.
        checkpoint_seconds: The most seconds between two checkpoints.
        keep_checkpoints: How many of the latest checkpoints are kept, besides the best.
        partial_weights: Leave the frozen arrays out of the weights files. Loading from the run
            folder adds them.
        stop_at: Pause after this step, without changing the schedule. To go on, run again without
            it.
        eval_at_start: Also validate before the first step.
        best_metric: The validation metric that picks the best checkpoint, if not the loss. Of equal
            scores, the one with the lower loss wins.
        best_mode: Whether that metric is best at its lowest or at its highest. For usual names,
            such as accuracy, this is known.
        patience: Stop after this many validations in a row without a better score.
        use_ema: Validate and export the averaged weights, if there are any.
        max_nonfinite: Stop after this many steps in a row with NaN or infinite values, and report
            the cause.
        skip_errors: Skip a step in which a check fails, such as a solver's limit on its steps, and
            count it as non-finite. Otherwise the run saves and stops there.
        init_weights: Start a new run from this weights file or run folder, with a fresh optimiser.
        init_only: Load only the arrays of init_weights whose paths match, such as encoder. By
            default all.
        accept_changes: Resume even though settings that alter the result have changed.
        fuse: Run up to this many steps in one compiled call. By default small steps are fused, and
            1 turns that off.
        rate_of: Also log this metric per second, such as tokens. The loss must report it as a Sum.
        profile: Record a profiler trace for TensorBoard, from the first of these steps to the
            second.
        debug: Run without compiling, and stop at the operation that first makes a NaN.
        quiet: Print nothing, unless nothing was trained. The run folder's logs are still written.

    See also: `et.fit`, `et.TrainConfig`, `et.parse_config`.
    """

    steps: Annotated[int | str | None, arg(metavar="DURATION")]
    run_dir: Path | None = None
    log_every: int = 100
    eval_every: Annotated[int | str | None, arg(metavar="DURATION")] = 1000
    checkpoint_every: Annotated[int | str | None, arg(metavar="DURATION")] = None
    _: dataclasses.KW_ONLY
    checkpoint_seconds: float | None = 300.0
    keep_checkpoints: int = 3
    partial_weights: bool = False
    stop_at: int | None = None
    eval_at_start: bool = False
    best_metric: Annotated[str | None, arg(metavar="NAME")] = None
    best_mode: Literal["min", "max"] | None = None
    patience: int | None = None
    use_ema: bool = True
    max_nonfinite: int | None = 10
    skip_errors: bool = False
    init_weights: Path | None = None
    init_only: Annotated[tuple[str, ...], arg(metavar="PATTERN ...")] = ()
    accept_changes: bool = False
    fuse: int | None = None
    rate_of: Annotated[str | None, arg(metavar="NAME")] = None
    profile: Annotated[tuple[int, int] | None, arg(metavar="FIRST LAST")] = None
    debug: bool = False
    quiet: bool = False

    # The options that the command line set, even if only to their defaults. It is a field so that
    # `dataclasses.replace` keeps it, but it is no option.
    _asked: Suppress[Asked] = dataclasses.field(default=Asked(), repr=False, compare=False)

    free_on_resume: ClassVar[frozenset[str]] = frozenset(
        """steps run_dir log_every eval_every checkpoint_every checkpoint_seconds keep_checkpoints
        stop_at eval_at_start patience max_nonfinite accept_changes profile debug
        quiet fuse rate_of partial_weights skip_errors""".split()  # noqa: SIM905
    )
    """The options that may differ when a run resumes. A subclass can add its own."""

    launch_only: ClassVar[frozenset[str]] = frozenset(
        {"stop_at", "accept_changes", "profile", "debug"}
    )
    """The options that are not stored, so that a later command does not inherit them."""

    @functools.cached_property
    def provenance(self) -> Provenance:
        return Provenance()  # No field, so a copy has no `given` or notes that are another run's.

    def __init_subclass__(cls, **options: Any) -> None:
        """Refuses a new default without an annotation, which `dataclass` would silently ignore."""
        super().__init_subclass__(**options)
        inherited = {x.name for x in dataclasses.fields(cls)} - set(vars(cls).get("__slots__", ()))
        unannotated = inherited & (vars(cls).keys() - inspect.get_annotations(cls).keys())
        if unannotated:
            name = min(unannotated)
            raise InputError(
                f"{cls.__name__}.{name} has no annotation, so its value would be ignored. "
                f"Write it as `{name}: TYPE = {vars(cls)[name]!r}`."
            )

    def __post_init__(self) -> None:
        check_fields(self)
        best_mode(self)
        _, eval_every, checkpoint_every = Timetable.of(self, steps_per_epoch=1)
        require_at_least(1, eval_every=eval_every, checkpoint_every=checkpoint_every)
        require_at_least(0, stop_at=self.stop_at)
        require_at_least(0, checkpoint_seconds=self.checkpoint_seconds)
        counts = "log_every", "keep_checkpoints", "patience", "max_nonfinite", "fuse"
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        if self.init_only and self.init_weights is None:
            raise InputError(
                "init_only chooses among the arrays of init_weights (--init-weights). Add that."
            )
        if self.profile and not (self.run_dir and 1 <= self.profile[0] <= self.profile[1]):
            raise InputError(
                f"profile is {self.profile}, but needs a run_dir and steps with 1 <= first <= last."
            )

    @classmethod
    def of_run(cls, run_dir: str | os.PathLike[str], *, as_given: bool = False) -> Self:
        """The configuration that a run was trained with.

        With `as_given`, it is as the user gave it, before it was completed from the data.
        """
        if not as_path(run_dir).is_dir():
            raise InputError(f"{run_dir} is no run folder. Give the run_dir (--run-dir) of a run.")
        options = read_options(as_path(run_dir), cls, "given" if as_given else "config")
        return from_values(cls, options, as_path(run_dir))

    def _before_run(self, stages: "Sequence[Stage]", state: "TrainState") -> None:
        """`fit` calls this once it has checked its arguments. A subclass may exit here."""


def flags_of(config: FitConfig) -> tuple[str, ...]:
    return config._asked.flags


def is_asked(config: FitConfig, name: str) -> bool:
    return name in config._asked.flags or name in config._asked.in_file


def with_provenance(config: C, provenance: Provenance) -> C:
    """A copy of `config` with this provenance."""
    config = copy.copy(config)
    object.__setattr__(config, "provenance", provenance)
    return config


def best_mode(config: FitConfig) -> Literal["min", "max"]:
    """Whether the lowest or the highest value of `best_metric` is best."""
    mode = config.best_mode or usual_mode(config.best_metric or "loss")
    if mode is None:
        raise InputError(
            f"best_metric is {config.best_metric!r}. Set best_mode to min or max, "
            "to say which end of it is best."
        )
    return mode


def usual_mode(metric: str) -> Literal["min", "max"] | None:
    """The best end of a well-known metric. A guess for any other could keep the worst model."""
    name = re.sub(r"/\d+$", "", metric).rpartition("/")[2].lower()
    for mode, usual in _USUAL_NAMES.items():
        if re.fullmatch(usual, name) and not name.startswith("neg"):
            return mode
    return None
