"""Muon, the wsd schedule, the backbone's share of the rate, and what is fused unasked."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.recipes.classify.config import PRESETS, Config
from eqtrain.run import fusing
from tests import models


def first_update(config, params, gradients):
    optimizer = config.build(10)
    return jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]


def test_muon_makes_hidden_matrices_orthogonal_and_leaves_the_rest_to_adam():
    rng = np.random.default_rng(0)
    shapes = {"kernel": (3, 3, 4, 16), "head": (16, 16), "bias": (16,)}
    gradients = {name: jnp.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    updates = first_update(et.OptimizerConfig(name="muon", learning_rate=1), gradients, gradients)
    for name in "head", "bias":
        np.testing.assert_allclose(updates[name], -np.sign(gradients[name]), atol=1e-3)
    left, _, right = np.linalg.svd(gradients["kernel"].reshape(36, 16), full_matrices=False)
    values = left.T @ np.reshape(updates["kernel"], (36, 16)) @ right.T / (-0.2 * 36**0.5)
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-3)
    np.testing.assert_allclose(np.diag(values), 1, atol=0.35)


def test_wsd_rises_stays_and_falls():
    options = {"schedule": "wsd", "warmup": 2, "decay_share": 0.5, "momentum": 0.0}
    optimizer = et.OptimizerConfig(name="sgd", learning_rate=1, **options).build(10)
    state, rates = optimizer.init(jnp.ones(())), []
    for _ in range(10):
        update, state = optimizer.update(jnp.ones(()), state, jnp.ones(()))
        rates.append(-float(update))
    assert rates == pytest.approx([0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


def test_the_backbone_learns_at_its_share_but_new_adapters_do_not():
    config = et.OptimizerConfig(name="sgd", learning_rate=1, momentum=0.0, backbone_share=0.25)
    ones = {"backbone": {"w": jnp.ones(()), "lora_a": jnp.ones(())}, "head": jnp.ones(())}
    assert first_update(config, ones, ones) == {"backbone": {"w": -0.25, "lora_a": -1}, "head": -1}
    with pytest.raises(et.InputError, match="field `backbone`"):
        first_update(config, ones["backbone"], ones["backbone"])


def test_small_images_get_the_quick_settings_that_were_left_open(tmp_path):
    def settled(*flags, side=8):
        config = et.parse_config(Config, [*flags, "--quiet"])
        config = config.settle_model(et.data.digits().resized((side, side)))
        return config.model.name, config.optimizer.name, config.steps

    assert settled() == ("convnet", "muon", 900)
    assert settled("--steps", "3000") == ("convnet", "muon", 3000)
    (tmp_path / "a.yaml").write_text("{steps: 3000, optimizer: {name: adamw}}")
    assert settled("--config", str(tmp_path / "a.yaml")) == ("convnet", "adamw", 3000)
    # --find-rate suggests this flag, for the optimiser that it has tried.
    assert settled("--optimizer.learning-rate", "1e-3") == settled()
    assert settled("--model.width", "8", "--optimizer.decay-share", "0.5") == settled()
    assert settled("--optimizer.name", "adamw") == ("convnet", "adamw", 900)
    assert settled("--model.name", "resnet8") == settled(side=72) == ("resnet8", "adamw", 3000)


def test_a_backbone_of_random_weights_learns_at_the_full_rate():
    config = Config(optimizer=PRESETS["finetune"].optimizer, quiet=True)
    assert config.settle_model(et.data.digits()).optimizer.backbone_share == 1


def test_the_time_that_calls_take_changes_no_bit(monkeypatch):
    step = et.make_step(models.squared_error, optax.adam(0.1), layout=et.data_parallel(1))
    state, loader = step.init(models.linear(), key=models.KEY), et.Loader(models.points(64), 4)
    calls, count = [], fusing.Pace.count
    monkeypatch.setattr(fusing.Pace, "count", lambda self, n: (calls.append(n), count(self, n)))
    monkeypatch.setattr(fusing, "_SECONDS_PER_CALL", 1e9)
    quick = et.fit(step, state, loader, et.FitConfig(90, quiet=True))
    assert max(calls) > 10
    monkeypatch.setattr(fusing, "_SECONDS_PER_CALL", 0)
    slow = et.fit(step, state, loader, et.FitConfig(90, quiet=True))
    models.assert_identical(slow.state, quick.state)


def test_layers_in_a_dict_keep_the_compute_type_through_a_scan():
    seen = []

    class Layer(eqx.Module):
        weight: jax.Array

        def __call__(self, x):
            return x @ self.weight

    def loss_fn(model, batch, key, *, context):
        x = et.ops.scan_layers(model["layers"], context.cast(batch))
        seen.append(x.dtype)
        return x.astype(jnp.float32).mean()

    step = et.make_step(loss_fn, optax.sgd(0.1), precision="bf16")
    step.lower(step.init({"layers": [Layer(jnp.eye(2))] * 2}, key=models.KEY), jnp.ones((8, 2)))
    assert set(seen) == {jnp.dtype(jnp.bfloat16)}
