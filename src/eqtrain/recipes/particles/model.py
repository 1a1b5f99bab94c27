"""Building a simulator from its configuration, and loading a trained one."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles.case import Case
from eqtrain.recipes.particles.config import Config, ModelConfig
from eqtrain.recipes.particles.data import x64_if_requested
from eqtrain.recipes.particles.models.base import OwnSimulator, Simulator
from eqtrain.recipes.particles.models.egnn import EGNN
from eqtrain.recipes.particles.models.gns import GNS
from eqtrain.recipes.particles.models.linear import Linear
from eqtrain.recipes.particles.models.painn import PaiNN
from eqtrain.recipes.particles.models.segnn import SEGNN

_MODELS = {"gns": GNS, "segnn": SEGNN, "egnn": EGNN, "painn": PaiNN, "linear": Linear}
_OWN_OPTIONS = {
    "gns": {"mlp_layers", "embedding"},
    "segnn": {"steer_by", "instance_norm", "batch_norm", "lmax_attributes", "lmax_hidden"},
    "egnn": {"variant"},
    "painn": {"variant", "cutoff"},
}


def warn_of_unused_options(config: ModelConfig) -> None:
    """Warns of each option that was set, but belongs to other models than the chosen one."""
    foreign = set().union(*_OWN_OPTIONS.values()) - _OWN_OPTIONS.get(config.name, set())
    for name in sorted(foreign):
        if getattr(config, name) != getattr(ModelConfig, name):
            flag = f"--model.{name.replace('_', '-')}"
            message = f"{flag} has no effect on --model.name {config.name}."
            warnings.warn(message, et.EqtrainWarning, stacklevel=1)


def create_model(config: Config, case: Case, *, key: PRNGKeyArray) -> Simulator:
    """Builds the simulator that `config.model` names, with random weights.

    The weights have the type that `config.precision` says, even if positions are float64.
    """
    if config.model.builder:
        own = config.model.build_own(case.outline(), key=key)
        model = own if isinstance(own, Simulator) else OwnSimulator(own)
    else:
        model = _MODELS[config.model.name](config.model, case, key=key)
    dtype = et.Precision.parse(config.precision).param
    return jax.tree.map(lambda x: jnp.astype(x, dtype) if eqx.is_inexact_array(x) else x, model)


def create_with_state(
    config: Config, case: Case, *, key: PRNGKeyArray
) -> Simulator | tuple[Simulator, eqx.nn.State]:
    """The model, together with its layer state if it has one, as `Step.init_from` takes them."""
    model, state = eqx.nn.make_with_state(create_model)(config, case, key=key)
    return (model, state) if jax.tree.leaves(state) else model


def case_for_shapes(config: Config) -> Case:
    """The case of a completed configuration, for building its model without running `force.py`.

    The model's shapes depend only on whether there is a force, so zeros stand in for it.
    """
    return Case.of(config, jnp.zeros_like if config.scene.force_file else None)


def load(
    run_dir: str | Path, weights: kit.Weights = "best", *, model: Callable[..., Any] | None = None
) -> tuple[Simulator, eqx.nn.State | None, Config]:
    """A run's model in inference mode, its layer state, and its configuration.

    Only a SEGNN with batch norm has a state. `model.with_state(state)` is a function of a graph
    for every model. Loading runs no `force.py`.
    """
    config = Config.of_run(run_dir).with_model(model)
    case = case_for_shapes(config)
    with x64_if_requested(config):
        like = eqx.filter_eval_shape(create_with_state, config, case, key=jax.random.key(0))
        loaded = et.load_weights(run_dir, like, which=weights)
    simulator, state = loaded if isinstance(loaded, tuple) else (loaded, None)
    return eqx.nn.inference_mode(simulator), state, config
