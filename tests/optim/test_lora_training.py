"""LoRA in a step and in a run, against a loop that spells the updates out."""

import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec as P

import eqtrain as et
from eqtrain import ops
from eqtrain._base import trees
from eqtrain.vision import Dense
from tests import models, processes

KEY = jax.random.key(0)
DATA = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 16, 8)).astype("f4"), strict=True))
RATE, SCALE, DEPTH = 0.1, 2.0, 2


class Block(eqx.Module):
    up: eqx.nn.Linear
    down: Dense
    mix: jax.Array

    def __init__(self, key):
        self.up, self.down = eqx.nn.Linear(8, 16, key=key), Dense(16, 8, key=key)
        self.mix = jax.random.normal(key, (8, 8)) / 3

    def __call__(self, x):
        return self.mix @ x + self.down(jnp.tanh(self.up(x)))


def build(key, alpha=2 * SCALE):
    blocks = eqx.filter_vmap(Block)(jax.random.split(key, DEPTH))
    return et.lora(blocks, ["up", "down", "mix"], rank=2, alpha=alpha, key=key)


@et.per_example
def loss_fn(model, example, key, *, context):
    return ((ops.scan_layers(model, context.cast(example["x"])) - example["y"]) ** 2).mean()


def make_step(**options):
    options = {"layout": et.data_parallel(1)} | options
    return et.make_step(loss_fn, optax.sgd(RATE), trainable=["lora_*"], **options)


def adapters(model):
    return {path: array for path, array in trees.named_arrays(model) if "lora_" in path}


def two_steps(step, state):
    """The second is the first in which `lora_a` has a gradient."""
    for _ in range(2):
        state, _ = jax.block_until_ready(step(state, DATA))
    return state


@functools.cache
def start():
    return eqx.filter_jit(build)(KEY)


@functools.cache
def by_hand():
    base = dict(trees.named_arrays(start()))

    @jax.jit
    def update(factors):
        def loss(factors):
            up, down, mix = (
                SCALE * factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"]
                for name in ("up", "down", "mix_adapter")
            )
            x = DATA["x"]
            for i in range(DEPTH):
                hidden = jnp.tanh(x @ (base["up.weight"][i] + up[i]).T + base["up.bias"][i])
                output = hidden @ (base["down.weight"][i] + down[i].T) + base["down.bias"][i]
                x = x @ (base["mix"][i] + mix[i]).T + output
            return ((x - DATA["y"]) ** 2).mean()

        return jax.tree.map(lambda x, grad: x - RATE * grad, factors, jax.grad(loss)(factors))

    return update(update(adapters(start())))


def tensor_parallel():
    rules = {
        "up.weight": P(None, "model"),
        "down.weight": P(None, "model"),
        "mix": P(None, "model"),
    }
    return et.Layout(Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "model")), rules)


@pytest.mark.parametrize(
    ("layout", "accumulate"),
    [
        (lambda: et.fsdp(min_size=1), 1),
        pytest.param(et.data_parallel, 2, marks=pytest.mark.slow),
        pytest.param(tensor_parallel, 2, marks=pytest.mark.slow),
    ],
    ids=["fsdp", "data parallel", "tensor parallel"],
)
def test_every_layout_trains_the_adapters_alone(layout, accumulate):
    step = make_step(layout=layout(), accumulate=accumulate)
    model = two_steps(step, step.init(start(), key=KEY)).model
    models.assert_close(adapters(model), by_hand())
    weight = dict(trees.named_arrays(model))["up.weight"]
    np.testing.assert_array_equal(weight, dict(trees.named_arrays(start()))["up.weight"])
    assert weight.sharding.is_fully_replicated == (layout is et.data_parallel)
    assert et.merge_lora(model).up.weight.sharding.is_equivalent_to(weight.sharding, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "stored", "tolerance"),
    [
        (et.Precision(compute="bf16", frozen="keep"), jnp.bfloat16, 4e-3),
        (et.Precision(compute="f16", overrides={"up": "f32", Dense: "f32"}), jnp.float32, 5e-4),
    ],
    ids=["bf16 base", "f16 with overrides"],
)
def test_half_precision_trains_float32_adapters(precision, stored, tolerance):
    def cast(path, leaf):
        return leaf if "lora_" in trees.dotted(path) else leaf.astype(stored)

    step = make_step(precision=precision, layout=et.data_parallel(2), accumulate=2)
    model = two_steps(step, step.init(jax.tree.map_with_path(cast, start()), key=KEY)).model
    types = {"lora_" in path: array.dtype for path, array in trees.named_arrays(model)}
    assert types == {True: jnp.float32, False: stored}
    assert abs(by_hand()["mix_adapter.lora_b"]).max() > 10 * tolerance
    models.assert_close(adapters(model), by_hand(), tolerance)


@pytest.mark.slow
def test_a_member_of_an_ensemble_equals_a_run_of_its_own():
    step = make_step()
    together = et.ensemble(step, 2)
    members = two_steps(together, together.init_from(build, key=KEY))
    alone = two_steps(step, step.init_from(build, key=jax.random.split(KEY, 2)[1]))
    models.assert_close(et.member(members, 1).model, alone.model)
    models.assert_close(et.merge_lora(members.model).mix[1], et.merge_lora(alone.model).mix)


def fit(run_dir, alpha=2 * SCALE, **options):
    step = make_step(ema=0.5)
    state = step.init_from(functools.partial(build, alpha=alpha), key=KEY)
    config = et.FitConfig(steps=4, run_dir=run_dir, partial_weights=True, quiet=True, **options)
    return et.fit(step, state, et.Loader(DATA, 8), config)


@pytest.mark.slow
def test_a_run_resumes_in_a_new_process_and_notices_another_alpha(tmp_path):
    processes.run("-m", "tests.optim.test_lora_training", tmp_path)
    with pytest.raises(et.InputError, match="lora_scale"):
        fit(tmp_path, alpha=1)
    resumed = fit(tmp_path).state
    models.assert_identical(resumed, fit(None).state)
    loaded = et.load_weights(tmp_path, eqx.filter_eval_shape(build, KEY), which="raw")
    models.assert_identical(loaded, resumed.model)


if __name__ == "__main__":
    fit(sys.argv[1], stop_at=2)
