"""Small groups of options within a `TrainConfig`."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import arg

from eqtrain._base.errors import InputError, warn

if TYPE_CHECKING:
    from eqtrain.step.precision.loss_scale import LossScale
    from eqtrain.step.precision.policy import Precision


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossScaleConfig:
    """Loss scaling, which keeps small float16 gradients from vanishing.

    This is the group of flags from which `TrainConfig.make_step` makes a `LossScale`.

    >>> flags = ["--steps", "1000", "--precision", "f16", "--loss-scale.mode", "static"]
    >>> et.parse_config(et.TrainConfig, flags).loss_scale
    LossScaleConfig(mode='static', initial=32768.0, period=2000, minimum=1.0)

    See also: `et.LossScale`, `et.TrainConfig`.
    """

    mode: Literal["auto", "none", "static", "dynamic"] = "auto"
    """Whether the scale adapts. With auto, it is dynamic for float16, and otherwise off."""
    initial: float = 2.0**15
    """The scale at the start."""
    period: int = 2000
    """A dynamic scale doubles after this many finite steps in a row."""
    minimum: float = 1.0
    """A dynamic scale halves after a non-finite step, but not to less than this."""


def make_loss_scale(
    config: LossScaleConfig, precision: "Precision", flags: Collection[str]
) -> "LossScale | None":
    from eqtrain.step.precision.loss_scale import as_loss_scale

    mode = None if config.mode == "auto" else config.mode
    scale = as_loss_scale(
        mode, precision, initial=config.initial, period=config.period, minimum=config.minimum
    )
    _warn_of_idle_scaling(flags, scale)
    return scale


def _warn_of_idle_scaling(flags: Collection[str], scale: "LossScale | None") -> None:
    """Only flags count, since the other values may be a recipe's defaults for float16."""
    if scale is None:
        idle, state = ["initial", "period", "minimum"], "off"
    else:
        # An initial scale below 1 is only accepted together with a lower minimum.
        idle, state = ["period", "minimum"] if scale.initial >= 1 else ["period"], "static"
    for name in idle:
        if f"loss_scale.{name}" in flags and (scale is None or scale.period is None):
            warn(
                f"--loss-scale.{name} has no effect, since loss scaling is {state}. "
                "Leave it out, or give --loss-scale.mode dynamic."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistributedConfig:
    """Training in several processes, each of which runs the same command.

    This is the group of flags with which `TrainConfig.make_step` calls `init_distributed`.

    >>> config = et.parse_config(et.TrainConfig, ["--steps", "1000", "--distributed.auto"])
    >>> config.distributed == et.kit.DistributedConfig(auto=True)
    True

    See also: `et.init_distributed`, `et.TrainConfig`.
    """

    auto: bool = False
    """Join the other processes of a SLURM, Open MPI or TPU job."""
    coordinator: Annotated[str | None, arg(metavar="HOST:PORT")] = None
    """Outside such a job: the HOST:PORT on which process 0 listens."""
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
        if self.local_devices is not None and not (self.auto or self.coordinator):
            warn(
                "--distributed.local-devices has no effect without --distributed.auto or "
                "--distributed.coordinator. In a single process, choose the GPUs with "
                "CUDA_VISIBLE_DEVICES, or their number with --devices."
            )
        if (self.auto or self.coordinator) and not jax.distributed.is_initialized():
            init_distributed(*explicit, local_device_ids=self.local_devices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Logging to Weights & Biases, which needs the extra `wandb`.

    This is the group of flags from which `TrainConfig.fit` makes a `WandbLogger`.

    >>> config = et.parse_config(et.TrainConfig, ["--steps", "1000", "--wandb.project", "digits"])
    >>> config.wandb == et.kit.WandbConfig(project="digits")
    True

    See also: `et.WandbLogger`, `et.TrainConfig`.
    """

    project: Annotated[str | None, arg(metavar="NAME")] = None
    """Log to this project. Without one, nothing is sent."""
    entity: Annotated[str | None, arg(metavar="NAME")] = None
    """The team or user."""
    name: Annotated[str | None, arg(metavar="NAME")] = None
    """The run's display name."""
    folder: Path | None = None
    """Where wandb keeps its files. By default the run folder."""
    mode: Literal["online", "offline"] | None = None
    """By default, wandb's own setting."""
