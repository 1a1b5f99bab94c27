"""Building a simulator from its configuration, and loading a trained one."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles.case import Case
from eqtrain.recipes.particles.config import Config
from eqtrain.recipes.particles.data import x64_if_requested
from eqtrain.recipes.particles.models.base import Simulator
from eqtrain.recipes.particles.models.egnn import EGNN
from eqtrain.recipes.particles.models.gns import GNS
from eqtrain.recipes.particles.models.linear import Linear
from eqtrain.recipes.particles.models.painn import PaiNN
from eqtrain.recipes.particles.models.segnn import SEGNN

_MODELS = {"gns": GNS, "segnn": SEGNN, "egnn": EGNN, "painn": PaiNN, "linear": Linear}


def create_model(config: Config, case: Case, *, key: PRNGKeyArray) -> Simulator:
    """Builds the simulator that `config.model` names, with random weights.

    The weights have the type that `config.precision` says, even if positions are float64.
    """
    model = _MODELS[config.model.name](config.model, case, key=key)
    dtype = et.Precision.parse(config.precision).param
    return jax.tree.map(lambda x: jnp.astype(x, dtype) if eqx.is_inexact_array(x) else x, model)


def load(run_dir: str | Path, weights: kit.Weights = "best") -> tuple[Simulator, None, Config]:
    """A run's model in inference mode, its layer state, and its configuration.

    This runs no `force.py`: the model's shapes depend only on whether there is a force, so a
    function that gives zeros stands in for it.
    """
    config = Config.of_run(run_dir)
    case = Case.of(config, jnp.zeros_like if config.scene.force_file else None)
    with x64_if_requested(config):
        like = eqx.filter_eval_shape(create_model, config, case, key=jax.random.key(0))
        model = et.load_weights(run_dir, like, which=weights)
    return eqx.nn.inference_mode(model), None, config
