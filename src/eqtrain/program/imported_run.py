"""A run folder for a model that was trained elsewhere."""

import dataclasses
import re
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from eqtrain._base.errors import EqtrainWarning, InputError
from eqtrain.program.train_config import TrainConfig

if TYPE_CHECKING:
    from eqtrain.data.loader import Loader
    from eqtrain.step.state import TrainState
    from eqtrain.step.step import Step

Config = TypeVar("Config", bound=TrainConfig)


def write_run(
    config: Config,
    model: Any,
    make_step: "Callable[[Config, Loader], Step]",
    *,
    adam: tuple[int, Any, Any] | None = None,
) -> None:
    """Writes a run folder that has the weights of `model`.

    Use it to import another program's checkpoint. The folder is `config.run_dir`, and every command
    that takes a run folder accepts it. Resuming it trains the model further.

    Args:
        config: The options to store. Its `run_dir` must be new or empty.
        model: The model, with its trained weights.
        make_step: Makes the program's training step from a configuration and a loader.
        adam: The steps taken so far and Adam's two moments, each like `model`, as `unpickle_adam`
            gives them. Without it, the run is at step 0 with a fresh optimiser.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> model = eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))
    >>> config = et.TrainConfig(1000, "runs/imported", batch_size=8)
    >>> et.kit.write_run(config, model, lambda config, loader: config.make_step(loss_fn, loader))
    >>> bool(eqx.tree_equal(et.load_weights("runs/imported", like=model), model))
    True

    See also: `et.kit.unpickle_arrays`, `et.load_weights`.
    """
    import jax

    run_dir = config.run_dir
    if run_dir is None:
        raise InputError("There is nowhere to write the run. Give the configuration a run_dir.")
    if run_dir.exists() and (run_dir.is_file() or any(run_dir.iterdir())):
        raise InputError(f"{run_dir} exists already. Choose a new folder.")
    config = config.settle(devices=1, quiet=True)
    # Without the data, an epoch has one step. So advice on the schedule waits for a real launch.
    with warnings.catch_warnings(action="ignore", category=EqtrainWarning):
        step = make_step(config, config.make_loader(range(config.batch_size)))
    state = step.init(model, key=jax.random.key(config.seed))
    state = state if adam is None else _advanced(state, *adam)
    config.settle(steps=0, eval_at_start=False).fit(step, state, [])


def _advanced(state: "TrainState", steps: int, mean: Any, square: Any) -> "TrainState":
    import jax
    import jax.numpy as jnp

    from eqtrain._base import trees

    moments = {"mu": dict(trees.named_arrays(mean)), "nu": dict(trees.named_arrays(square))}

    def value(path: str, blank: Any) -> Any:
        if found := re.search(r"\.(mu|nu)\.(.*)", path):
            moment = jnp.asarray(moments[found[1]][found[2]], blank.dtype)
            # Where a weight was negated, so were both of its moments.
            return jax.device_put(abs(moment) if found[1] == "nu" else moment, blank.sharding)
        return blank + steps if path.endswith(("count", "updates")) else blank

    opt_state = trees.map_named(value, state.opt_state)
    return dataclasses.replace(state, step=state.step + steps, opt_state=opt_state)
