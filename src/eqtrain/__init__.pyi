from . import data as data, kit as kit, ops as ops, vision as vision
from ._base.errors import (
    EqtrainError as EqtrainError,
    EqtrainWarning as EqtrainWarning,
    InputError as InputError,
    StorageError as StorageError,
)
from ._base.typecheck import typechecked as typechecked
from .data.loader import Loader as Loader
from .exports.export import export as export
from .optim.lora import lora as lora, merge_lora as merge_lora
from .plans.plan import plan as plan
from .plans.result import Plan as Plan
from .program.command_line import load_config as load_config, parse_config as parse_config
from .program.optimizer import OptimizerConfig as OptimizerConfig
from .program.train_config import TrainConfig as TrainConfig
from .run.config import FitConfig as FitConfig
from .run.evaluate import (
    evaluate as evaluate,
    for_inference as for_inference,
    predict as predict,
)
from .run.events import Event as Event, every as every
from .run.fit import fit as fit
from .run.logs.protocol import Logger as Logger
from .run.logs.wandb import WandbLogger as WandbLogger
from .run.phases import Phase as Phase
from .run.pictures import image_grid as image_grid, save_image as save_image
from .run.plateau import ReduceOnPlateau as ReduceOnPlateau
from .run.postmortem import (
    NonFiniteError as NonFiniteError,
    PostMortem as PostMortem,
    StepError as StepError,
    replay as replay,
)
from .run.result import Result as Result
from .run.retry import CapacityError as CapacityError
from .run.signals import Interrupted as Interrupted
from .run.train import train as train
from .sharding.layout import (
    Layout as Layout,
    data_parallel as data_parallel,
    fsdp as fsdp,
)
from .sharding.processes import init_distributed as init_distributed
from .sharding.virtual import virtual_devices as virtual_devices
from .step.combine import alternate as alternate, ensemble as ensemble
from .step.custom import custom_step as custom_step
from .step.loss import Context as Context
from .step.metrics import Demand as Demand, Mean as Mean, Sum as Sum
from .step.per_example import per_example as per_example
from .step.precision.loss_scale import LossScale as LossScale
from .step.precision.policy import Precision as Precision
from .step.state import TrainState as TrainState, member as member
from .step.step import Step as Step, make_step as make_step
from .store.checkpoints import load_state as load_state, save_state as save_state
from .store.weights import load_weights as load_weights, save_weights as save_weights

__version__: str
