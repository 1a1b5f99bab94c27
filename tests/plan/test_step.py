"""What the GPU and TPU compilers make of the guard and of accumulation."""

import re

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY

OPTIMIZER = optax.adamw(1e-3)


def build_mlp(key):
    return eqx.nn.MLP(2048, 2048, 2048, 3, key=key)  # 64 MiB of weights.


def mean_square(model, batch, key):
    return (jax.vmap(model)(batch) ** 2).mean()


def unguarded_temporaries(layout, batch):
    """Those of the step that one would write by hand."""
    model = eqx.filter_eval_shape(build_mlp, KEY)
    params, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    state = params, jax.eval_shape(OPTIMIZER.init, params)
    shardings = jax.tree.map(lambda array: layout.shardings(array)[0], state)

    def step(state, batch):
        params, opt_state = state
        loss, grads = eqx.filter_value_and_grad(mean_square)(eqx.combine(params, rest), batch, None)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    compiled = jax.jit(
        step,
        in_shardings=(shardings, layout.batch_sharding),
        out_shardings=(shardings, layout.replicated),
        donate_argnums=0,
    )
    return compiled.lower(state, batch).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("make_layout", [et.data_parallel, et.fsdp])
def test_on_a_gpu_the_guard_has_no_conditional_and_needs_no_more_memory(make_layout):
    layout = make_layout(et.virtual_devices("h100", 8))
    batch = jax.ShapeDtypeStruct((1024, 2048), np.float32)
    step = et.make_step(mean_square, OPTIMIZER, layout=layout, donate=True)
    compiled = et.plan(step, build_mlp, batch).compiled
    assert " conditional(" not in compiled.as_text()
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    assert temporaries <= 1.1 * unguarded_temporaries(layout, batch)


class Tokens(eqx.Module):
    norm: eqx.nn.LayerNorm
    block: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self, key):
        self.norm = eqx.nn.LayerNorm(512)
        self.block = eqx.nn.MLP(512, 512, 2048, 1, key=key)
        self.head = eqx.nn.Linear(512, 640, key=key)

    def __call__(self, x):
        return self.head(eqx.filter_checkpoint(lambda block, x: block(x))(self.block, self.norm(x)))


def masked_loss(model, batch, key, *, context):
    outputs = jax.vmap(jax.vmap(model))(context.cast(batch["x"]))
    return et.Mean(((outputs**2).mean(-1) * batch["mask"]).sum(), batch["mask"].sum())


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("h100", "f32"), ("h100", "bf16"), ("h100", "f16"), ("tpu-v5e", "f32"), ("tpu-v5e", "bf16")],
)
def test_accumulation_sends_the_gradients_once_and_in_float32(kind, precision):
    layout = et.data_parallel(et.virtual_devices(kind, 8))
    step = et.make_step(masked_loss, OPTIMIZER, layout=layout, accumulate=4, precision=precision)
    shapes = {"x": (64, 128, 512), "mask": (64, 128)}
    batch = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    plan = et.plan(step, Tokens, batch)

    # In a ring of eight, each device sends 7/8 of the gradients twice.
    gradient_bytes = 4 * models.count_parameters(eqx.filter_eval_shape(Tokens, KEY))
    assert sum(plan.sent.values()) == pytest.approx(2 * 7 / 8 * gradient_bytes, rel=1e-3)
    results = re.findall(r"= (.*) all-reduce(?:-start)?\(", plan.compiled.as_text())
    assert results
    assert not any(re.search(r"f16\[", result) for result in results)
