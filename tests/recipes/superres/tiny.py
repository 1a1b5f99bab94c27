"""Tiny super-resolution models, and the field's definition in NumPy."""

import dataclasses

import equinox as eqx
import jax
import numpy as np

from eqtrain.recipes.superres.config import ModelConfig
from eqtrain.recipes.superres.model import Thera
from tests import models

AIR = ModelConfig(width=4, depth=1, components=6)
CONFIGS = {
    "air": AIR,
    "rdn": dataclasses.replace(AIR, backbone="rdn", depth=2, dense_layers=2, growth=2),
    "plus": dataclasses.replace(AIR, tail="plus", convnext_widths=(4, 6)),
    "pro": dataclasses.replace(
        AIR, tail="pro", swin_width=4, swin_depths=(2,), swin_heads=2, swin_window=4, swin_outputs=4
    ),
}
MEAN = np.array([0.4488, 0.4371, 0.4040])


def model(name="air"):
    made = eqx.nn.inference_mode(models.build(Thera, CONFIGS[name]))
    made = jax.tree.map(lambda x: 0.6 * x if eqx.is_array(x) else x, made)
    field = 20 * made.field.frequencies, 0 * made.field.diffusivity + 0.06
    return eqx.tree_at(lambda m: (m.field.frequencies, m.field.diffusivity), made, field)


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def heat(field, encodings, offsets, time):
    field = jax.device_get(field)
    amplitudes = encodings @ field.amplitudes.weight + field.amplitudes.bias
    angles = offsets @ field.frequencies + encodings @ field.phases.weight + field.phases.bias
    waves = np.sin(angles) * np.exp(-(field.frequencies**2).sum(0) * field.diffusivity * time)
    return np.einsum("...cn,...n->...c", amplitudes.reshape(*angles.shape[:-1], 3, -1), waves)


def enlarged(model, image, size):
    """Every output pixel on its own, unclipped."""
    source = image / np.float32(255)
    places = (np.moveaxis(np.indices(size), 0, -1) + 0.5) * image.shape[:2] / size
    rows, columns = np.moveaxis(cells := np.floor(places + 1e-9).astype(int), -1, 0)
    encodings = np.asarray(eqx.filter_jit(Thera.encode)(model, source))[rows, columns]
    time = image.shape[0] / size[0] * image.shape[1] / size[1]
    detail = heat(model.field, encodings, places - cells - 0.5, time)
    return 0.5 * detail + MEAN + source[rows, columns]
