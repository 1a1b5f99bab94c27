"""A user's code runs under the layout's mesh, in the Auto mode or the explicit one."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P, reshard

import eqtrain as et
from eqtrain import ops, vision
from tests import models
from tests.models import KEY, assert_close, assert_identical

MESH = jax.make_mesh((4, 2), ("data", "model"))
AUTO = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
RULES = {"up": P(None, "model"), "down": P("model")}
X = np.random.default_rng(0).normal(size=(23, 4)).astype("f4")
slow = pytest.mark.slow


def weights():
    rng = np.random.default_rng(1)
    shapes = {"up": (4, 6), "down": (6, 4)}
    return {name: rng.normal(size=x).astype("f4") / 2 for name, x in shapes.items()}


def plain(model, x, key, *, context):
    return ((jnp.tanh(context.cast(x) @ model["up"]) @ model["down"] - x) ** 2).mean()


def explicit(model, x, key, *, context):
    hidden = jnp.tanh(context.cast(x) @ model["up"])
    assert jax.typeof(hidden).sharding.spec == P("data", "model")
    return ((jnp.matmul(hidden, model["down"], out_sharding=P("data")) - x) ** 2).mean()


def constrained(model, x, key, *, context):
    return plain(model, jax.lax.with_sharding_constraint(x, P("data")), key, context=context)


def mapped(model, x, key, *, context):
    def local(model, x):
        return jax.lax.pmean(plain(model, x, key, context=context), "data")

    return jax.shard_map(local, in_specs=(P(), P("data")), out_specs=P())(model, x)


def run(loss_fn, layout, run_dir=None, members=None, fit=(), **options):
    step = et.make_step(loss_fn, optax.adam(0.05), layout=layout, **options)
    step = et.ensemble(step, members) if members else step
    config = et.FitConfig(4, run_dir, quiet=True, **dict(fit))
    # The devices do not divide the last three rows of the validation.
    state = step.init(weights(), key=KEY)
    return et.fit(step, state, et.Loader(X, 16), config, valid=et.Loader(X, 8))


def assert_same_run(result, expected, tolerance=1e-5):
    assert_close(result.state.model, expected.state.model, tolerance)
    assert result.valid == pytest.approx(expected.valid, tolerance)


@pytest.fixture(scope="module")
def alone():
    return run(plain, et.data_parallel(1))


@pytest.mark.parametrize("loss_fn", [constrained, mapped])
@pytest.mark.parametrize("layout", [et.Layout(MESH), et.Layout(AUTO, RULES), et.data_parallel(4)])
def test_a_loss_needs_no_mesh_argument(alone, loss_fn, layout):
    assert_same_run(run(loss_fn, layout), alone)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 2, "ema": 0.5},
        pytest.param({"fit": {"fuse": 3}}, marks=slow),
        pytest.param({"fit": {"debug": True}}, marks=slow),
        pytest.param({"members": 2}, marks=slow),
        pytest.param({"precision": "bf16", "accumulate": 2}, marks=slow),
    ],
    ids=str,
)
def test_the_explicit_mode_gives_the_result_of_one_device(options):
    result = run(explicit, et.Layout(MESH, RULES, explicit=True), **options)
    expected = run(plain, et.data_parallel(1), **options)
    assert_same_run(result, expected, 2e-2 if "precision" in options else 1e-5)
    assert result.state.model["down"].sharding.mesh == MESH


def test_an_explicit_run_resumes_bit_for_bit_and_on_one_device(tmp_path, alone):
    layout = et.Layout(MESH, RULES, explicit=True)
    for name in "same", "other":
        run(explicit, layout, tmp_path / name, fit={"stop_at": 2})
    assert_identical(run(explicit, layout, tmp_path / "same").state, run(explicit, layout).state)
    assert_same_run(run(plain, et.data_parallel(1), tmp_path / "other"), alone)


def test_the_explicit_mode_without_its_keyword_names_it():
    def loss_fn(model, x, key):
        return reshard(x @ model["up"], P("data")).mean()

    with pytest.raises(et.InputError, match="explicit=True"):
        run(loss_fn, et.Layout(MESH))


@pytest.mark.parametrize("devices", [1, 4])
def test_a_loss_may_close_over_an_earlier_runs_model_and_a_sharding(devices):
    teacher, layout = et.for_inference(models.linear())[1].model, et.data_parallel(devices)

    def distilled(teacher, model, x, key):
        whole = jax.lax.with_sharding_constraint(x, layout.replicated)
        return ((whole @ model["up"] - jax.vmap(teacher)(x[:, :3])[:, None]) ** 2).mean()

    results = [run(functools.partial(distilled, x), layout) for x in (teacher, models.linear())]
    assert_same_run(*results)


def test_a_stock_layer_that_jax_rejects_gets_advice_that_works():
    table, ids = eqx.nn.Embedding(5, 3, key=KEY), np.arange(8)[:, None] % 5

    def gradient(lookup):
        loss_fn = et.per_example(lambda model, id, key: (lookup(model, id) ** 2).sum())
        step = et.make_step(loss_fn, optax.sgd(1), layout=et.Layout(MESH, explicit=True))
        return step.gradients(step.init(table, key=KEY), ids).weight

    with pytest.raises(Exception, match=r"Embedding that is `weight\.at"):
        gradient(lambda model, ids: jax.vmap(model)(ids))
    expected = 2 * table.weight * np.bincount(ids[:, 0])[:, None] / 8
    assert_close(gradient(lambda m, id: m.weight.at[id].get(out_sharding=P())), expected)
    in_auto = jax.sharding.auto_axes(lambda m, ids: jax.vmap(m)(ids), out_sharding=P())
    assert_close(gradient(in_auto), expected)


def build_in_auto(key):
    up = jax.lax.with_sharding_constraint(jax.random.normal(key, (4, 6)), P(None, "model"))
    return {"up": up / 2, "down": jnp.ones((6, 4))}


def build_explicitly(key):
    up = jax.random.normal(key, (4, 6), out_sharding=P(None, "model"))
    return {"up": up / 2, "down": jnp.ones((6, 4))}


def shard_shapes(tree):
    return {name: x.addressable_shards[0].data.shape for name, x in tree.items()}


@pytest.mark.parametrize("how", ["given", "built", "explicit", "ruled"])
def test_arrays_keep_the_shardings_that_they_come_with(tmp_path, how):
    rules = {"up": P("data")} if how == "ruled" else None
    layout = et.Layout(AUTO, rules, explicit=how == "explicit")
    step = et.make_step(plain, optax.adam(0.1), layout=layout, ema=0.5)
    if how in ("given", "ruled"):
        up = jax.device_put(weights()["up"], NamedSharding(AUTO, P(None, "model")))
        state = step.init(weights() | {"up": up}, key=KEY)
    else:
        state = step.init_from(build_in_auto if how == "built" else build_explicitly, key=KEY)
    expected = {"up": (1, 6) if how == "ruled" else (4, 3), "down": (6, 4)}
    assert shard_shapes(state.model) == expected
    if how == "explicit":  # This loss does not say how to sum over the split axis.
        return
    state = jax.jit(step)(step(state, X[:8])[0], X[:8])[0]
    for steps in 3, 4:
        result = et.fit(step, state, et.Loader(X, 8), et.FitConfig(steps, tmp_path, quiet=True))
    for tree in result.state.model, result.state.ema_model, result.state.opt_state[0].mu:
        assert shard_shapes(tree) == expected


@pytest.mark.parametrize("mesh", [MESH, AUTO], ids=["Explicit", "Auto"])
@pytest.mark.parametrize("has_layout", [True, False])
def test_what_comes_back_lives_on_the_users_mesh(mesh, has_layout):
    seen = []

    def batches():
        while True:
            seen.append(jax.sharding.get_mesh())
            yield models.points()

    def look(event):
        seen.append(jax.sharding.get_mesh())
        event.state.model(jnp.ones(3))

    with jax.set_mesh(mesh):
        layout = et.Layout(mesh) if has_layout else None
        step = et.make_step(models.squared_error, optax.sgd(0.1), layout=layout)
        state, config = step.init(models.linear(), key=KEY), et.FitConfig(2, quiet=True)
        model = et.fit(step, state, batches(), config, callbacks=[look]).state.inference_model()
        assert_close(model(jnp.ones(3)), np.sum(model.weight) + np.asarray(model.bias))
    assert seen == [mesh] * 4


def test_a_model_that_is_split_for_the_auto_mode_can_be_called_without_a_mesh(alone):
    model = run(plain, et.Layout(MESH, RULES)).state.model
    expected = X @ np.asarray(alone.state.model["up"]) @ np.asarray(alone.state.model["down"])
    assert_close(X @ model["up"] @ model["down"], expected)


def test_a_constant_that_is_computed_while_tracing_belongs_to_no_mesh():
    original, tables = jax.ensure_compile_time_eval, []

    def loss_fn(model, x, key):
        with jax.ensure_compile_time_eval():
            tables.append(jnp.arange(4.0) * 2)
        return (x * tables[-1] @ model["up"]).mean()

    run(loss_fn, et.Layout(MESH, explicit=True))
    assert {len(table.sharding.device_set) for table in tables} == {1}
    assert jax.ensure_compile_time_eval is original


def own_layers(key):
    model = {
        "patches": vision.create_model("vit_ti_patch16", (8, 8, 3), 4, key=key, **VIT),
        "norm": vision.BatchNorm(4),
        "stack": [vision.Dense(4, 4, key=k) for k in jax.random.split(key, 3)],
        "head": eqx.nn.Linear(4, 8, key=key),
    }
    return et.lora(model, ["stack.*.weight"], rank=2, key=key)


VIT = {"patch_size": 4, "depth": 1, "width": 8, "heads": 2}


@et.per_example
def own_loss(model, image, key, state):
    image = vision.random_flip(image, key) / 255
    x, state = model["patches"]((image + vision.partner(image)) / 2, state)
    x, state = model["norm"](x + image[:2, :4, 0], state)
    x = ops.scan_layers(model["stack"], x)
    x = ops.attention(*[x.reshape(2, 2, 2)] * 3, causal=True).reshape(2, 4)
    return ops.linear_cross_entropy(x, model["head"].weight, jnp.arange(2)).sum(), {}, state


@slow
def test_our_own_layers_and_operations_work_in_both_modes():
    images = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype="u1")
    rules = {"stack.*.weight": P(None, "model"), "head.weight": P("model")}

    def gradients(layout):
        step = et.make_step(own_loss, optax.sgd(1), layout=layout)
        return step.gradients(step.init_from(eqx.nn.make_with_state(own_layers), key=KEY), images)

    expected = gradients(et.data_parallel(1))
    for is_explicit in False, True:
        assert_close(gradients(et.Layout(MESH, rules, explicit=is_explicit)), expected, 1e-4)
