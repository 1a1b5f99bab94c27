"""The options that every training program shares."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from eqtrain._base.errors import InputError, require_at_least
from eqtrain.run.config.fit import FitConfig
from eqtrain.run.config.optimizer import OptimizerConfig

if TYPE_CHECKING:
    from eqtrain.data.loader import Loader
    from eqtrain.run.result import Result
    from eqtrain.sharding.layout import Layout
    from eqtrain.step.state import TrainState
    from eqtrain.step.step import Step


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScalingConfig:
    """Loss scaling, which keeps small float16 gradients from vanishing."""

    mode: Literal["auto", "none", "static", "dynamic"] = "auto"
    """Auto is dynamic for float16, and otherwise none."""
    initial: float = 2.0**15
    """The scale at the start."""
    period: int = 2000
    """A dynamic scale doubles after so many finite steps in a row."""
    minimum: float = 1.0
    """A dynamic scale halves after a non-finite step, but not to less than this."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistributedConfig:
    """Several processes. Each runs the same command, and none starts this unasked."""

    auto: bool = False
    """Join the other processes of a SLURM, Open MPI or TPU job."""
    coordinator: str | None = None
    """Otherwise, the HOST:PORT on which process 0 listens."""
    num_processes: int | None = None
    """The number of processes."""
    process_id: int | None = None
    """This process's number, from 0."""
    local_devices: tuple[int, ...] | None = None
    """The GPUs of its machine that this process uses."""

    def start(self) -> None:
        import jax

        from eqtrain.sharding.processes import init_distributed

        explicit = self.coordinator, self.num_processes, self.process_id
        if not self.auto and 0 < explicit.count(None) < 3:
            raise InputError(
                "Several processes need --distributed.coordinator, --distributed.num-processes "
                "and --distributed.process-id together, or else --distributed.auto."
            )
        if (self.auto or self.coordinator) and not jax.distributed.is_initialized():
            init_distributed(*explicit, local_device_ids=self.local_devices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Weights & Biases, which needs the extra `wandb`."""

    project: str | None = None
    """Log to this project. Without one, nothing is sent."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """The run's display name."""
    folder: Path | None = None
    """Where wandb keeps its files. By default the run folder."""
    mode: Literal["online", "offline"] | None = None
    """By default, wandb's own setting."""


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
    loss_scale: ScalingConfig = ScalingConfig()
    ema: float | None = None
    """Keep an average of the weights with this decay, such as 0.999."""
    skip_nonfinite: bool = True
    """Leave everything unchanged in a step with a non-finite loss or gradient."""
    freeze: tuple[str, ...] = ()
    """Patterns over the paths of parameters that are not trained, such as encoder."""
    layer_norms: bool = False
    """Log the norms of each layer's gradients and weights."""
    devices: int | None = None
    """How many devices to use. By default all."""
    layout: Literal["data_parallel", "fsdp"] = "data_parallel"
    """Whether each device holds the whole state, or a part of it."""
    model_axis: int = 1
    """The size of a second mesh axis, `model`, for tensor parallelism."""
    sharding_rules: dict[str, str] = dataclasses.field(default_factory=dict)
    """Pairs of a pattern over the paths of parameters and their mesh axes, such as None,model."""
    distributed: DistributedConfig = DistributedConfig()
    wandb: WandbConfig = WandbConfig()

    free_on_resume: ClassVar[frozenset[str]] = FitConfig.free_on_resume.union(
        ("workers", "accumulate", "layer_norms", "wandb"),
        ("devices", "layout", "model_axis", "sharding_rules", "distributed"),
    )

    launch_only: ClassVar[frozenset[str]] = FitConfig.launch_only | {"distributed"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed >= 2**32:
            raise InputError(f"seed must be less than 2**32, but is {self.seed}.")
        require_at_least(0, seed=self.seed, workers=self.workers)
        require_at_least(1, batch_size=self.batch_size, accumulate=self.accumulate)
        require_at_least(1, devices=self.devices, model_axis=self.model_axis)

    @classmethod
    def of_run(cls, run_dir: str | os.PathLike[str]) -> Self:
        """The configuration that a run was trained with."""
        from eqtrain.run.config.parse import load_config

        if not Path(run_dir).is_dir():
            raise InputError(f"{run_dir} is no run folder. Give the --run-dir of a training run.")
        return dataclasses.replace(load_config(cls, run_dir), run_dir=Path(run_dir))

    @property
    def keeps_pictures(self) -> bool:
        """Whether a logged picture would end up anywhere."""
        return self.run_dir is not None or self.wandb.project is not None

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
        """The donating step with these options. Call it before building the model."""
        from eqtrain.run.assemble import assemble_step

        return assemble_step(self, loss_fn, loader, **options)

    def fit(
        self,
        step: "Step",
        state: "TrainState",
        loader: Any,
        *,
        loggers: Iterable[Any] = (),
        **options: Any,
    ) -> "Result":
        """Calls `fit` with this as its configuration and its metadata."""
        from eqtrain.run.assemble import assemble_loggers
        from eqtrain.run.fit import fit

        loggers = [*loggers, *assemble_loggers(self)]
        return fit(step, state, loader, self, loggers=loggers, metadata=self, **options)

    def within_this_machine(self) -> Self:
        """These settings, asking for no more devices than there are. For resuming elsewhere."""
        import jax

        self.distributed.start()
        usable = range(jax.process_count(), jax.device_count() + 1, jax.process_count())
        devices = self.devices if self.devices in usable else None
        model_axis = math.gcd(self.model_axis, devices or jax.device_count())
        return dataclasses.replace(self, devices=devices, model_axis=model_axis)
