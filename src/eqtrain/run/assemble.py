"""Building what a `TrainConfig` describes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh, PartitionSpec

from eqtrain._base.errors import InputError
from eqtrain.data.loader import Loader
from eqtrain.run.config.fit import Timetable
from eqtrain.run.config.training import TrainConfig
from eqtrain.run.loggers.protocol import Logger
from eqtrain.run.loggers.wandb import WandbLogger
from eqtrain.sharding.layout import FSDP_MIN_SIZE, Layout, take_devices
from eqtrain.step.loss_scale import LossScale
from eqtrain.step.precision import Precision, uses_float16
from eqtrain.step.step import Step, make_step


def assemble_layout(config: TrainConfig) -> Layout:
    devices = np.array(take_devices(config.devices))
    if len(devices) % config.model_axis_size:
        raise InputError(
            f"model_axis_size is {config.model_axis_size}, "
            f"which does not divide {len(devices)} devices."
        )
    mesh = Mesh(devices, ("data",))
    if config.model_axis_size > 1 or config.sharding_rules:
        mesh = Mesh(devices.reshape(-1, config.model_axis_size), ("data", "model"))
    rules = {pattern: _parse_spec(axes) for pattern, axes in config.sharding_rules.items()}
    return Layout(mesh, rules, fsdp_min_size=FSDP_MIN_SIZE if config.layout == "fsdp" else None)


def assemble_step(
    config: TrainConfig, loss_fn: Callable[..., Any], loader: Loader, **overrides: Any
) -> Step:
    if not isinstance(loader, Loader):
        raise InputError(
            f"A configuration's make_step takes a Loader, not a {type(loader).__name__}. "
            "To use an optimiser of your own, add it as `optimizer=`."
        )
    layout = config.make_layout()
    policy = Precision.parse(config.precision)
    policy = Precision(**vars(policy) | {"overrides": config.precision_overrides})
    scaling, loss_scale = config.loss_scale, "none"
    if scaling.mode in ("static", "dynamic") or (scaling.mode == "auto" and uses_float16(policy)):
        period = None if scaling.mode == "static" else scaling.period
        loss_scale = LossScale(scaling.initial, period, scaling.minimum)
    optimizer = config.optimizer.build(
        Timetable.of(config, loader.steps_per_epoch).steps,
        steps_per_epoch=loader.steps_per_epoch,
        batch_size=loader.batch_size,
    )
    options: dict[str, Any] = {
        "optimizer": optimizer,
        "freeze": config.freeze,
        "layout": layout,
        "accumulate": config.accumulate,
        "precision": policy,
        "loss_scale": loss_scale,
        "ema": config.ema,
        "skip_nonfinite": config.skip_nonfinite,
        "per_layer_norms": config.per_layer_norms,
        "donate": True,
    }
    step = make_step(loss_fn, **options | overrides)
    step._rule.require_batch_size(loader.batch_size)
    return step


def assemble_loggers(config: TrainConfig) -> list[Logger]:
    wandb = config.wandb
    if wandb.project is None:
        return []
    folder = wandb.folder or config.run_dir or "."
    options = {"entity": wandb.entity, "name": wandb.name, "mode": wandb.mode}
    return [WandbLogger(wandb.project, folder=folder, **options)]


def _parse_spec(axes: str) -> PartitionSpec:
    names = [name.strip() for name in axes.split(",")]
    return PartitionSpec(*(None if name in ("", "None") else name for name in names))
