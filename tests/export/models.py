"""Classifiers in which every array matters, made without training or compiling."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from eqtrain import vision
from eqtrain._base import trees


def randomized(name, shape, outputs=3, **options):
    rng = np.random.default_rng(0)

    def draw(path, like):
        noise = rng.standard_normal(like.shape, "f4")
        if path.endswith("variance") or (path.endswith("weight") and like.ndim == 1):
            return jnp.asarray(1 + noise.clip(-2, 2) / 4)
        return jnp.asarray(noise / np.float32(np.prod(like.shape[:-1] or 25) ** 0.5))

    build = eqx.nn.make_with_state(vision.create_model)
    like = eqx.filter_eval_shape(build, name, shape, outputs, key=jax.random.key(0), **options)
    model, state = trees.split(like)[1].fill(draw(*named) for named in trees.named_arrays(like))
    return eqx.nn.inference_mode(model), state
