"""The simulators by name."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import eqtrain as et
from eqtrain.recipes.particles.case import Case
from eqtrain.recipes.particles.config import Config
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
