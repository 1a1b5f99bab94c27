"""The options that every training program shares."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar

from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.files import is_run
from eqtrain.run.config.fit import FitConfig
from eqtrain.run.config.groups import DistributedConfig, LossScaleConfig, WandbConfig
from eqtrain.run.config.optimizer import OptimizerConfig
from eqtrain.run.config.plain import recipe_of
from eqtrain.run.folder import read_config

if TYPE_CHECKING:
    from eqtrain.data.loader import Loader
    from eqtrain.run.event import Callback
    from eqtrain.run.result import Result
    from eqtrain.sharding.layout import Layout
    from eqtrain.step.state import TrainState
    from eqtrain.step.step import Step

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(FitConfig):
    """Every option of `Loader`, `make_step` and `fit`. Extend it with a model's own."""

    batch_size: int = 128
    """Examples per step, over all devices together."""
    seed: int = 0
    """Determines the initial weights, the order of the data and every random draw."""
    workers: int | None = None
    """Threads that read batches. By default one per core, up to 8."""
    optimizer: OptimizerConfig = OptimizerConfig()
    accumulate: int = 1
    """Run each batch as so many microbatches, to save memory."""
    precision: str = "f32"
    """f32, bf16, f16, or a policy such as p=f32,c=f16,o=f32."""
    precision_overrides: dict[str, str] = dataclasses.field(default_factory=dict)
    """Pairs of a pattern over the paths of submodules and their own precision."""
    loss_scale: LossScaleConfig = LossScaleConfig()
    ema: float | None = None
    """Keep an average of the weights with this decay, such as 0.999."""
    skip_nonfinite: bool = True
    """Leave everything unchanged in a step with a non-finite loss or gradient."""
    freeze: tuple[str, ...] = ()
    """Patterns over the paths of parameters that are not trained, such as encoder."""
    per_layer_norms: bool = False
    """Log the norms of each layer's gradients and weights."""
    devices: int | None = None
    """How many devices to use. By default all."""
    layout: Literal["data_parallel", "fsdp"] = "data_parallel"
    """Whether each device holds the whole state, or a part of it."""
    model_axis_size: int = 1
    """The size of a second mesh axis, `model`, for tensor parallelism."""
    sharding_rules: dict[str, str] = dataclasses.field(default_factory=dict)
    """Pairs of a pattern over the paths of parameters and their mesh axes, such as None,model."""
    distributed: DistributedConfig = DistributedConfig()
    wandb: WandbConfig = WandbConfig()

    free_on_resume: ClassVar[frozenset[str]] = FitConfig.free_on_resume.union(
        ("workers", "accumulate", "per_layer_norms", "wandb"),
        ("devices", "layout", "model_axis_size", "sharding_rules", "distributed"),
    )

    launch_only: ClassVar[frozenset[str]] = FitConfig.launch_only | {"distributed"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed >= 2**32:
            raise InputError(f"seed must be less than 2**32, but is {self.seed}.")
        require_at_least(0, seed=self.seed, workers=self.workers)
        require_at_least(1, batch_size=self.batch_size, accumulate=self.accumulate)
        require_at_least(1, devices=self.devices, model_axis_size=self.model_axis_size)

    @property
    def given(self) -> Self:
        """These options as the user gave them, before any `settle`."""
        return getattr(self, "_given", self)

    def settle(self, **found: Any) -> Self:
        """A copy with values that follow from the data, such as its size or its statistics.

        A run stores both. Its verbs read the settled options, and `--config RUN` the given ones,
        so that other data is measured anew.
        """
        settled = dataclasses.replace(self, **found)
        object.__setattr__(settled, "_given", self.given)
        return settled

    def inherit(self, *names: str) -> Self:
        """Settles those of these options that are None as in the run that `init_weights` is of.

        Name, as `size` or `model.mean`, what the weights would not fit without.
        """
        path = self.init_weights
        folder = path.parent if path and path.is_file() else path
        if path and not path.exists():  # A run that has begun needs its source no longer.
            folder = self.run_dir
        if not (
            folder and is_run(folder) and read_config(folder).get("recipe") == recipe_of(type(self))
        ):
            return self
        source, config = self.of_run(folder), self
        for name in names:
            get, (group, _, leaf) = operator.attrgetter(name), name.rpartition(".")
            if get(config) is None:
                found = {leaf: get(source)}
                if group:
                    found = {group: dataclasses.replace(getattr(config, group), **found)}
                config = config.settle(**found)
        return config

    def own_validation(self, train: Any, valid: T | None) -> T:
        """`valid`, once the source `train` that it was opened with is seen to be this run's own."""
        if self.run_dir is None or train.fingerprint != read_config(self.run_dir).get("data"):
            raise InputError(
                f"The data that {self.run_dir} was trained on has changed since, or was given in "
                "Python. Name the data to use."
            )
        if valid is None:
            raise InputError(
                f"{self.run_dir} held no data out for validation. Name the data to use."
            )
        return valid

    def announce(self, next_step: str) -> None:
        """Says where the results are and what to do next, from the first process alone."""
        import jax

        if self.run_dir is not None and not self.quiet and jax.process_index() == 0:
            samples = self.run_dir / "samples"
            print(f"The weights and logs are in {self.run_dir}, and the pictures in {samples}.")
            print(next_step)

    def make_loader(self, source: Any, **options: Any) -> "Loader":
        """A `Loader` with this batch size, seed and number of workers."""
        from eqtrain.data.loader import Loader

        return Loader(source, self.batch_size, seed=self.seed, workers=self.workers, **options)

    def make_layout(self) -> "Layout":
        """The layout, after joining other processes if asked. Call it before using a device."""
        from eqtrain.run.assemble import assemble_layout

        self.distributed.start()
        return assemble_layout(self)

    def make_step(self, loss_fn: Callable[..., Any], loader: "Loader", **options: Any) -> "Step":
        """The donating step with these options. Call it before building the model.

        The loader turns epochs into steps. `options`, such as `optimizer` or `trainable`, go to
        `eqtrain.make_step`, in the place of those that the configuration gives.
        """
        from eqtrain.run.assemble import assemble_step

        return assemble_step(self, loss_fn, loader, **options)

    def fit(
        self,
        step: "Step",
        state: "TrainState",
        loader: Any,
        *,
        pictures: "Callback | None" = None,
        callbacks: "Iterable[Callback]" = (),
        loggers: Iterable[Any] = (),
        **options: Any,
    ) -> "Result":
        """Calls `fit` with this as its configuration and its metadata, and with its loggers.

        The callback `pictures` runs at each validation, if a picture would end up anywhere.
        """
        from eqtrain.run.assemble import assemble_loggers
        from eqtrain.run.event import every
        from eqtrain.run.fit import fit

        config = self._without_default_judging() if options.get("valid") is None else self
        if pictures and (self.run_dir or self.wandb.project):
            callbacks = [*callbacks, every("validation", pictures)]
        options |= {"callbacks": callbacks, "loggers": [*loggers, *assemble_loggers(self)]}
        return fit(step, state, loader, config, **options)

    def _without_default_judging(self) -> Self:
        """Without validations, only a way to judge them that the user asked for is an error."""
        defaults = {name: getattr(type(self), name) for name in ("best_metric", "patience")}
        unasked = [
            name for name, usual in defaults.items() if usual and getattr(self, name) == usual
        ]
        return self.settle(**dict.fromkeys(unasked)) if unasked else self
