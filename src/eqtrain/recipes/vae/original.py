"""Reading a checkpoint of MiniVAE as our model and its configuration."""

import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.vae.config import Config
from eqtrain.recipes.vae.minivae_yaml import is_minivae
from eqtrain.recipes.vae.model import VAE

# From patterns in MiniVAE's names to what our paths have in their place. All apply, in turn.
_PATHS = {
    r"^vae/~(en|de)code/": "",
    r"/block_(\d+)/(ln1|layer_norm)/": r"/blocks/\1/norm1/",
    r"/block_(\d+)/(ln2|layer_norm_1)/": r"/blocks/\1/norm2/",
    r"/block_(\d+)/conv_": r"/blocks/\1/conv",
    r"/block_(\d+)/skip_conv/": r"/blocks/\1/shortcut/",
    r"/layer_norm/": "/norm/",
    r"/pos_embedding$": "/positions",
    r"/(w|scale)$": "/weight",
    r"/(b|offset)$": "/bias",
    r"/": ".",
}


def read_checkpoint(folder: Path) -> tuple[VAE, Config, tuple[int, VAE, VAE] | None]:
    """The model in the checkpoint `folder`, its configuration and its Adam. No pickle is run."""
    settings, weights = folder / "config.yaml", folder / "params.pkl"
    if absent := [path.name for path in (settings, weights) if not path.is_file()]:
        raise et.InputError(
            f"{folder} is no checkpoint of MiniVAE: it has no {' and no '.join(absent)}. "
            "Give the folder that MiniVAE saved to."
        )
    if not is_minivae(kit.read_yaml(settings)):
        raise et.InputError(f"{settings} is no file of MiniVAE: it lacks most of its keys.")
    # The strides cannot be told from the weights, so the model's sizes come from the settings.
    config = et.load_config(Config, settings)
    like = eqx.filter_eval_shape(VAE, config.model, config.image_shape, key=jax.random.key(0))
    advice = "Were the weights saved with this config.yaml, and by an unchanged MiniVAE?"

    def convert(arrays: dict[tuple[str, ...], np.ndarray]) -> VAE:
        named = {"/".join(keys): x for keys, x in arrays.items()}
        return kit.fill_weights(like, named, rename=translate, origin=weights, advice=advice)

    model = convert(kit.unpickle_arrays(weights))
    return model, config, kit.unpickle_adam(folder / "opt_state.pkl", convert)


def translate(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    """Gives `vae/~encode/encoder/block_0/ln1/scale` the path `encoder.blocks.0.norm1.weight`."""
    for pattern, replacement in _PATHS.items():
        name = re.sub(pattern, replacement, name)
    # Haiku stores the kernel of a transposed convolution with its outputs before its inputs.
    is_transposed = name.startswith("decoder.blocks") and array.ndim == 4
    return name, array.swapaxes(2, 3) if is_transposed else array
