import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain.recipes.vae.config import PRESETS, Config, ModelConfig
from eqtrain.recipes.vae.layers import UpsamplingConv
from eqtrain.recipes.vae.loss import kl_divergence, make_loss
from eqtrain.recipes.vae.model import VAE
from eqtrain.recipes.vae.original import translate
from eqtrain.recipes.vae.train import train
from tests import models
from tests.models import KEY

TINY = ModelConfig(
    encoder_widths=(8,),
    encoder_strides=(2,),
    decoder_widths=(8,),
    decoder_strides=(2,),
    latent_channels=2,
)


def test_the_original_has_175625_parameters():
    config = PRESETS["original"]
    model = eqx.filter_eval_shape(VAE, config.model, config.image_shape, key=KEY)

    def count(tree):
        return sum(x.size for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct))

    assert (count(model), count(model.encoder), model.latent_shape) == (175_625, 91_912, (2, 2, 4))


def test_the_transposed_convolution_is_its_definition():
    conv = models.build(UpsamplingConv, 2, 3)
    x = np.random.default_rng(0).normal(size=(4, 6, 2)).astype("f4")
    spread = np.zeros((7, 11, 2))
    spread[::2, ::2] = x
    padded = np.pad(spread, [(2, 1), (2, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))
    expected = np.einsum("hwiab,abio->hwo", windows, conv.weight)
    np.testing.assert_allclose(conv(jnp.asarray(x)), expected, atol=1e-5)


def test_the_initial_weights_have_their_spread():
    config = dataclasses.replace(TINY, encoder_widths=(32,), latent_channels=16)
    encoder = eqx.filter_jit(VAE)(config, (8, 8, 1), key=KEY).encoder
    truncated = 0.8796  # The deviation of a unit normal that is cut off at ±2.
    spreads = [
        np.std(x)
        for x in (encoder.blocks[0].conv1.weight, encoder.conv_out.weight, encoder.positions)
    ]
    assert spreads == pytest.approx(
        [truncated / 288**0.5, truncated * 0.1 / 32**0.5, 0.01], rel=0.06
    )


def load_reference(values):
    """The model of the stored weights, with its settings read off their shapes."""

    def widths(half):
        blocks = sorted(
            {name.split("/")[1] for name in values if name.startswith(f"{half}/block_")}
        )
        return tuple(values[f"{half}/{block}/conv_2/w"].shape[-1] for block in blocks)

    def strides(half):
        halvings = int(np.log2(values["x"].shape[1] // values["mean"].shape[1]))
        shortcuts = [
            n for n in range(len(widths(half))) if f"{half}/block_{n}/skip_conv/w" in values
        ]
        return tuple(2 if n in shortcuts[:halvings] else 1 for n in range(len(widths(half))))

    sizes = {f"{h}_{f.__name__}": f(h) for h in ("encoder", "decoder") for f in (widths, strides)}
    config = ModelConfig(**sizes, latent_channels=values["mean"].shape[-1])

    roots = {"encoder": "vae/~encode/", "decoder": "vae/~decode/"}
    weights = {roots[k[:7]] + k: x for k, x in values.items() if k[:7] in roots}
    like = eqx.filter_eval_shape(VAE, config, values["x"].shape[1:], key=KEY)
    return et.kit.fill_weights(like, weights, rename=translate)


@pytest.mark.reference
def test_vae_matches_the_original(reference):
    with np.load(reference / "images" / "vae.npz", allow_pickle=False) as file:
        values = dict(file)
    model = load_reference(values)
    mean, log_std = eqx.filter_jit(eqx.filter_vmap(model.encode))(values["x"])
    decoded = eqx.filter_jit(eqx.filter_vmap(model.decode))(values["z"])
    ours = mean, jnp.exp(log_std), kl_divergence(mean, log_std), decoded
    models.assert_close(ours, [values[name] for name in ("mean", "std", "kl", "decoded")], 1e-5)


@pytest.mark.parametrize(
    ("step", "training", "annealing"), [(0, True, 0), (5, True, 0.5), (99, True, 1), (0, False, 1)]
)
def test_the_loss_weighs_error_against_annealed_divergence(step, training, annealing):
    model = models.build(VAE, TINY, (4, 4, 1))
    images = np.random.default_rng(0).integers(256, size=(3, 4, 4, 1), dtype=np.uint8)
    context = et.Context(jnp.int32(step), KEY, training, None)
    loss, metrics = eqx.filter_jit(make_loss(Config(alpha=0.8, kl_warmup=10)))(
        model, {"image": images}, KEY, context=context
    )

    signed = (images / 127.5 - 1).astype("f4")
    forward = eqx.filter_jit(eqx.filter_vmap(lambda image, key: model(image, key=key)))
    outputs = forward(signed, jax.random.split(KEY, 3))
    decoded, mean, log_std = map(np.asarray, outputs)
    error, std = np.mean((signed - decoded) ** 2), np.exp(log_std)
    divergence = np.mean(-np.log(std) + (std**2 + mean**2) / 2 - 0.5)
    assert (metrics["rec_loss"], metrics["kl_loss"]) == pytest.approx((error, divergence), rel=1e-4)
    assert loss == pytest.approx(0.8 * error + 0.2 * annealing * divergence, rel=1e-4)


@pytest.mark.slow
def test_half_precision_trains_to_within_5_percent_of_float32():
    def final_loss(precision):
        optimizer = et.OptimizerConfig(learning_rate=0.01, schedule="cosine")
        options = {
            "steps": 150,
            "batch_size": 16,
            "valid_fraction": 0.07,
            "devices": 1,
            "run_dir": None,
        }
        config = Config(model=TINY, optimizer=optimizer, precision=precision, quiet=True, **options)
        return train(config).valid["loss"]

    full = final_loss("f32")
    pixels = et.data.digits().take(np.arange(1797))["image"] / 127.5 - 1
    assert full < 0.6 * pixels.var(0).mean()  # It clearly beats drawing the average digit.
    assert [final_loss("bf16"), final_loss("f16")] == pytest.approx([full, full], rel=0.05)
