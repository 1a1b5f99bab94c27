"""Training for Equinox: the same result on any devices, through any interruption.

The public names are those here, and in `eqtrain.data`, `eqtrain.vision` and `eqtrain.kit`. Each is
imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eqtrain import data as data, kit as kit, vision as vision
    from eqtrain._base.errors import (
        EqtrainError as EqtrainError,
        EqtrainWarning as EqtrainWarning,
        InputError as InputError,
        StorageError as StorageError,
    )
    from eqtrain._base.typecheck import typechecked as typechecked
    from eqtrain.data.loader import Loader as Loader
    from eqtrain.run.checkpoints import load_state as load_state
    from eqtrain.run.config.fit import FitConfig as FitConfig
    from eqtrain.run.config.optimizer import OptimizerConfig as OptimizerConfig
    from eqtrain.run.config.parse import load_config as load_config, parse_config as parse_config
    from eqtrain.run.config.training import TrainConfig as TrainConfig
    from eqtrain.run.evaluate import (
        evaluate as evaluate,
        for_inference as for_inference,
        predict as predict,
    )
    from eqtrain.run.event import Event as Event, every as every
    from eqtrain.run.export import export as export
    from eqtrain.run.fit import fit as fit
    from eqtrain.run.loggers.protocol import Logger as Logger
    from eqtrain.run.loggers.wandb import WandbLogger as WandbLogger
    from eqtrain.run.pictures import image_grid as image_grid, save_image as save_image
    from eqtrain.run.postmortem import (
        NonFiniteError as NonFiniteError,
        PostMortem as PostMortem,
        replay as replay,
    )
    from eqtrain.run.result import Result as Result
    from eqtrain.run.retry import CapacityError as CapacityError
    from eqtrain.run.signals import Interrupted as Interrupted
    from eqtrain.run.train import train as train
    from eqtrain.run.weights import load_weights as load_weights, save_weights as save_weights
    from eqtrain.sharding.layout import (
        Layout as Layout,
        data_parallel as data_parallel,
        fsdp as fsdp,
    )
    from eqtrain.sharding.processes import init_distributed as init_distributed
    from eqtrain.step.loss import Context as Context
    from eqtrain.step.loss_scale import LossScale as LossScale
    from eqtrain.step.metrics import Demand as Demand, Mean as Mean, Sum as Sum
    from eqtrain.step.per_example import per_example as per_example
    from eqtrain.step.precision import Precision as Precision
    from eqtrain.step.state import TrainState as TrainState
    from eqtrain.step.step import Step as Step, alternate as alternate, make_step as make_step

_SUBPACKAGES = "data", "kit", "vision"
_NAMES_BY_MODULE = {
    "_base.errors": "EqtrainError EqtrainWarning InputError StorageError",
    "_base.typecheck": "typechecked",
    "data.loader": "Loader",
    "run.checkpoints": "load_state",
    "run.config.fit": "FitConfig",
    "run.config.optimizer": "OptimizerConfig",
    "run.config.parse": "load_config parse_config",
    "run.config.training": "TrainConfig",
    "run.evaluate": "evaluate for_inference predict",
    "run.event": "Event every",
    "run.export": "export",
    "run.fit": "fit",
    "run.loggers.protocol": "Logger",
    "run.loggers.wandb": "WandbLogger",
    "run.pictures": "image_grid save_image",
    "run.postmortem": "NonFiniteError PostMortem replay",
    "run.result": "Result",
    "run.retry": "CapacityError",
    "run.signals": "Interrupted",
    "run.train": "train",
    "run.weights": "load_weights save_weights",
    "sharding.layout": "Layout data_parallel fsdp",
    "sharding.processes": "init_distributed",
    "step.loss": "Context",
    "step.loss_scale": "LossScale",
    "step.metrics": "Demand Mean Sum",
    "step.per_example": "per_example",
    "step.precision": "Precision",
    "step.state": "TrainState",
    "step.step": "Step alternate make_step",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = [*_SUBPACKAGES, *sorted(_MODULE_OF)]  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"eqtrain.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("eqtrain")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'eqtrain' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"eqtrain.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
