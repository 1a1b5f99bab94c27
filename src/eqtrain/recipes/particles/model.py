"""The simulators by name."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles.case import Case
from eqtrain.recipes.particles.config import Config
from eqtrain.recipes.particles.data import float_width
from eqtrain.recipes.particles.models.base import Simulator
from eqtrain.recipes.particles.models.egnn import EGNN
from eqtrain.recipes.particles.models.gns import GNS
from eqtrain.recipes.particles.models.linear import Linear
from eqtrain.recipes.particles.models.painn import PaiNN
from eqtrain.recipes.particles.models.segnn import SEGNN

_MODELS = {"gns": GNS, "segnn": SEGNN, "egnn": EGNN, "painn": PaiNN, "linear": Linear}


def create_model(config: Config, case: Case, *, key: PRNGKeyArray) -> Simulator:
    """Its weights have the type that `config.precision` says, also beside float64 positions."""
    model = _MODELS[config.model.name](config.model, case, key=key)
    dtype = et.Precision.parse(config.precision).param
    return jax.tree.map(lambda x: jnp.astype(x, dtype) if eqx.is_inexact_array(x) else x, model)


def load(run_dir: str | Path, weights: kit.Weights = "best") -> tuple[Simulator, None, Config]:
    """A run's model in inference mode, its layer state, and its configuration.

    This runs no `force.py`.
    """
    config = Config.of_run(run_dir)
    case = Case.of(config, jnp.zeros_like if config.scene.force_file else None)
    with float_width(config):
        like = eqx.filter_eval_shape(create_model, config, case, key=jax.random.key(0))
        model = et.load_weights(run_dir, like, which=weights)
    return eqx.nn.inference_mode(model), None, config
