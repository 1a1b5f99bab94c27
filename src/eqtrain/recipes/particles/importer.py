"""Making a run folder from one of LagrangeBench's checkpoints."""

import dataclasses
from pathlib import Path

import numpy as np

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles.checkpoint import (
    EMBEDDING,
    TREE,
    convert,
    read_adam,
    read_parameters,
)
from eqtrain.recipes.particles.config import Config, ModelConfig
from eqtrain.recipes.particles.data import complete_config, x64_if_requested
from eqtrain.recipes.particles.lagrangebench.settings import places_to_look
from eqtrain.recipes.particles.loss import make_loss
from eqtrain.recipes.particles.model import case_for_shapes
from eqtrain.recipes.particles.neighbours import Sizes


def import_checkpoint(checkpoint: Path, run_dir: Path, data: Path | None) -> Config:
    """Writes a run with the last weights of `checkpoint`, and those in its `best` if it has one.

    Nothing is written unless both can be converted. Returns the run's configuration.
    """
    config = dataclasses.replace(_read_config(checkpoint, data), run_dir=run_dir)
    config = complete_config(config).settle(wandb=Config.wandb)
    with x64_if_requested(config):
        case = case_for_shapes(config)
        last = convert(checkpoint, config, case)
        has_best = (checkpoint / "best").is_dir()
        best = convert(checkpoint / "best", config, case) if has_best else None
        loss_fn = make_loss(config, case, Sizes(1, 1))
        adam = read_adam(checkpoint, config, case)
        kit.write_run(
            config, last, lambda config, loader: config.make_step(loss_fn, loader), adam=adam
        )
        if best is not None:
            et.save_weights(run_dir / "best.h5", best)
    return config


def _read_config(checkpoint: Path, data: Path | None) -> Config:
    """The options with which the checkpoint was trained, on `data` or else on the data it names."""
    path = checkpoint / "config.yaml"
    for needed in (checkpoint / TREE, path):
        if not needed.is_file():
            raise et.InputError(
                f"There is no {needed}. Give the folder of a LagrangeBench checkpoint, which holds "
                f"{TREE} and {path.name}."
            )
    config = et.load_config(Config, path)
    if config.model.name == "segnn":
        raise et.InputError(
            f"{checkpoint} holds a SEGNN, which cannot be imported. Its weights depend on how e3nn "
            "orders and scales the paths of each tensor product, and our SEGNN is not known to do "
            f"that in the same way. Train it anew, with {path} as --config and a new --run-dir."
        )
    config = dataclasses.replace(config, data=data or _require_data(config.data, path))
    return dataclasses.replace(config, model=_as_in_the_original(config, checkpoint))


def _require_data(data: Path | None, path: Path) -> Path:
    if data is not None and data.is_dir():
        return data
    places = ", ".join(map(str, places_to_look(str(data), path)))
    fault = f"{path} does not name" if data is None else f"is not at {places}"
    raise et.InputError(
        f"The checkpoint lacks the box and the statistics of its data, which {fault}. Give the "
        "folder of that data as --data."
    )


def _as_in_the_original(config: Config, checkpoint: Path) -> ModelConfig:
    """The model's options, with those added that the weights need and that no key gives."""
    model = config.model
    match model.name:
        case "gns":
            embedding = read_parameters(checkpoint).get(EMBEDDING, np.ones(model.embedding))
            return dataclasses.replace(model, embedding=np.atleast_1d(embedding).shape[-1])
        case "egnn":
            return dataclasses.replace(model, variant="lagrangebench")
        case "painn":
            # The original measures distances in units of the radius, but not its cutoff.
            cutoff = model.cutoff * (complete_config(config).scene.radius or 1)
            return dataclasses.replace(model, variant="lagrangebench", cutoff=cutoff)
    return model
