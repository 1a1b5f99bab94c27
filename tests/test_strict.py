"""Nothing relies on implicit promotion, which JAX can be told to refuse. Tracing shows that."""

import contextlib
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain import ops, vision
from eqtrain.ops import attend, cross_entropy
from eqtrain.recipes.classify import config as classify, loss as classify_loss
from eqtrain.recipes.particles import config as particles, loss as particles_loss
from eqtrain.recipes.particles.metrics import sinkhorn_divergence
from eqtrain.recipes.particles.model import create_model as create_simulator
from eqtrain.recipes.particles.neighbours import Sizes
from eqtrain.recipes.regress import config as regress, loss as regress_loss, model as regress_model
from eqtrain.recipes.superres import config as superres, loss as superres_loss
from eqtrain.recipes.superres.model import Thera
from eqtrain.recipes.vae import config as vae, loss as vae_loss
from eqtrain.recipes.vae.model import VAE
from eqtrain.store import checksum
from tests import models
from tests.models import KEY
from tests.recipes.particles import scenes
from tests.recipes.superres import tiny
from tests.vision.test_backbones import TINY

PRECISIONS = pytest.mark.parametrize("precision", ["f32", "bf16"])
IMAGES = np.zeros((2, 8, 8, 3), np.uint8)


@contextlib.contextmanager
def promotion(dtype, rank):
    with jax.numpy_dtype_promotion(dtype), jax.numpy_rank_promotion(rank):
        yield


@pytest.fixture(autouse=True)
def strict():
    with promotion("strict", "raise"):
        yield


@promotion("standard", "allow")
def trace(loss_fn, build, batch, precision, **options):
    """Differentiates a loss as a step does. Only the model and the loss are held to the rules."""
    strictly = promotion("strict", "raise")
    loss_fn, build = et.per_example(strictly(loss_fn.fn)), strictly(build)
    step = models.one_device(loss_fn, precision=et.Precision(compute=precision, **options))
    state = eqx.filter_eval_shape(lambda: step.init_from(build, key=KEY))
    eqx.filter_eval_shape(step.gradients, state, batch)


# Half precision takes every path that float32 does, and mixes more types.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "bf16") for name in TINY), ("resnet4", "f32"), ("vit_ti_patch16", "f32")],
)
def test_backbones(name, precision):
    def build(key):
        return vision.create_model(name, (8, 8, 3), 5, key=key, **TINY[name])

    config = classify.Config(image_size=8, channels=3, classes=tuple("abcde"))
    batch = {"image": IMAGES, "label": np.arange(2)}
    trace(classify_loss.make_loss(config), eqx.nn.make_with_state(build), batch, precision)


def test_mixed_tags():
    def build(key):
        return vision.create_model("resnet4", (8, 8, 3), 2, key=key, **TINY["resnet4"])

    augment = classify.AugmentConfig(policy="cutmix_mixup")
    config = classify.Config(
        image_size=8, channels=3, classes=("a", "b"), multilabel=True, augment=augment
    )
    batch = {"image": IMAGES, "tags": np.eye(2, dtype=bool)}
    trace(classify_loss.make_loss(config), eqx.nn.make_with_state(build), batch, "bf16")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("style", ["imagenet", "xray"])
def test_augmentation(style, channels):
    options = {"crop_area": (0.5, 1.0), "flip": True, "jitter": 0.4, "erase": 0.5, "cutmix": True}
    augment = vision.Augmentation(
        randaugment=vision.RandAugment(style=style), mixup=0.2, mix_first=channels == 1, **options
    )
    preprocessing = vision.Preprocessing((6, 6), mean=(0.5,), std=(0.5,))

    def augmented(image, aspect):
        x, _ = augment(image, jnp.ones(5), KEY, preprocessing, aspect=aspect)
        return preprocessing.denormalize(x)

    aspects = np.ones(2, np.float32) if channels == 1 else None
    jax.eval_shape(jax.vmap(augmented, axis_name="batch"), IMAGES[..., :channels], aspects)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_ops(dtype, monkeypatch):
    monkeypatch.setattr(attend, "QUERIES_AT_ONCE", 2)
    monkeypatch.setattr(cross_entropy, "WORDS_AT_ONCE", 8)

    def loss(x, weight):
        heads = x.reshape(16, 2, 2)
        x = ops.attention(heads, heads, heads, causal=True, mask=jnp.ones(16, bool)).reshape(16, 4)
        x = ops.scan_layers([eqx.nn.Identity()] * 2, x)
        return ops.linear_cross_entropy(x, weight, jnp.arange(16, dtype=jnp.uint8)).sum()

    jax.eval_shape(jax.grad(loss, (0, 1)), jnp.ones((16, 4), dtype), jnp.ones((17, 4), dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64", "int8", "bool"])
def test_checksums(dtype):
    jax.eval_shape(checksum._sum_on_device, jax.ShapeDtypeStruct((4,), dtype))


@PRECISIONS
def test_vae(precision):
    config = vae.Config(image_size=8, channels=3, kl_warmup=5)
    build = lambda key: VAE(config.model, config.image_shape, key=key)  # noqa: E731
    trace(vae_loss.make_loss(config), build, {"image": IMAGES}, precision)


@PRECISIONS
@pytest.mark.parametrize("names", [None, ("a", "b")])
def test_regress(precision, names):
    std = (2.0, 3.0) if names else 2.0
    config = regress.Config(
        image_size=8, channels=3, target_names=names, target_mean=1.0, target_std=std
    )

    def build(key):
        backbone = vision.create_backbone("resnet4", (8, 8, 3), key=key, widths=(8,))
        return regress_model.make_head(config)(backbone, key=key)

    batch = {"image": IMAGES, "target": np.ones((2, *np.shape(std)), np.float32)}
    trace(regress_loss.make_loss(config), eqx.nn.make_with_state(build), batch, precision)


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "bf16") for name in tiny.CONFIGS), ("air", "f32")]
)
def test_superres(name, precision):
    config = superres.Config(model=tiny.CONFIGS[name])
    batch = {
        "source": IMAGES,
        "cells": np.zeros((2, 5, 2), np.int32),
        "offsets": np.zeros((2, 5, 2), np.float32),
        "time": np.ones(2, np.float32),
        "target": IMAGES[:, 0, :5],
        "bicubic": IMAGES[:, 0, :5],
    }
    build = lambda key: Thera(config.model, key=key)  # noqa: E731
    overrides = {"field": "p=f32,c=f32,o=f32"}
    trace(superres_loss.make_loss(config), build, batch, precision, overrides=overrides)


def test_superres_on_a_grid():
    def magnify():
        model = Thera(tiny.AIR, key=KEY)
        half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model.backbone)
        return eqx.tree_at(lambda m: m.backbone, model, half).magnify(jnp.zeros((4, 4, 3)), 2)

    eqx.filter_eval_shape(magnify)


def test_vae_draws():
    config = vae.Config(image_size=8, channels=3)
    eqx.filter_eval_shape(lambda: VAE(config.model, config.image_shape, key=KEY).generate(KEY))


def test_sinkhorn_divergence():
    positions = jnp.ones((4, 2))
    jax.eval_shape(sinkhorn_divergence(scenes.case(periodic=True).box), positions, positions)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "x64"), [("bf16", False), ("f32", True)])
@pytest.mark.parametrize("name", ["gns", "segnn", "egnn", "painn", "linear"])
def test_particles(name, precision, x64):
    model = particles.ModelConfig(name=name, depth=1, width=8, instance_norm=name == "segnn")
    config = particles.Config(model=model, loss=particles.LossConfig(velocity=1, position=1))
    position, types = scenes.falling(0, frames=8)
    batch = {"position": position[None], "types": types[None].astype(np.int32)}
    with jax.enable_x64(x64):
        case = scenes.case(periodic=x64, force=jnp.ones_like, isotropic=True, magnitudes=True)
        case = dataclasses.replace(case, dtype=np.dtype("f8" if x64 else "f4"))
        loss_fn = particles_loss.make_loss(config, case, Sizes(64, 64))
        trace(loss_fn, lambda key: create_simulator(config, case, key=key), batch, precision)


def test_a_run(tmp_path):
    def loss_fn(model, batch, key, *, context):
        x, y = context.cast(batch)
        return ((jax.vmap(model)(x) - y) ** 2).mean(), {"count": et.Sum(len(x))}

    step = et.make_step(loss_fn, optax.sgd(0.1), layout=et.fsdp(2), accumulate=2, ema=0.9)
    loader = et.Loader((np.ones((8, 4)), np.ones((8, 2))), 4)
    for stop_at in 2, None:
        state = step.init(eqx.nn.Linear(4, 2, key=KEY), key=KEY)
        config = et.FitConfig(4, run_dir=tmp_path, stop_at=stop_at, eval_every=2, quiet=True)
        result = et.fit(step, state, loader, config, valid=loader)
    assert result.state.step == 4 and result.valid["count"] == 8
