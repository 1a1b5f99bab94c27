"""Parts for writing a complete program like the recipes: groups of options, and safe output.

This imports no JAX, so that such a program's `--help` is quick.
"""

from eqtrain._base.errors import exit_on_error, import_extra, require_at_least
from eqtrain._base.files import replacing
from eqtrain.config.yaml import read_yaml
from eqtrain.program.backbone import BackboneConfig
from eqtrain.program.groups import DistributedConfig, LossScaleConfig, WandbConfig
from eqtrain.program.images import ImageTrainConfig
from eqtrain.program.imported_run import write_run
from eqtrain.program.own_model import ModelOptions
from eqtrain.program.read_config import ReadConfig
from eqtrain.program.splits import SplitTrainConfig
from eqtrain.program.transfer import BackboneTrainConfig
from eqtrain.store.folder import Weights
from eqtrain.store.imported_weights import fill_weights
from eqtrain.store.outputs import Output, output_path
from eqtrain.store.pickles import unpickle_adam, unpickle_arrays

__all__ = [
    "BackboneConfig",
    "BackboneTrainConfig",
    "DistributedConfig",
    "ImageTrainConfig",
    "LossScaleConfig",
    "ModelOptions",
    "Output",
    "ReadConfig",
    "SplitTrainConfig",
    "WandbConfig",
    "Weights",
    "exit_on_error",
    "fill_weights",
    "import_extra",
    "output_path",
    "read_yaml",
    "replacing",
    "require_at_least",
    "unpickle_adam",
    "unpickle_arrays",
    "write_run",
]
