import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec as P

import eqtrain as et
from tests import models
from tests.models import KEY, assert_close


def mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(axis_type,) * 2)


def test_fsdp_splits_the_longest_divisible_axis_of_large_leaves():
    shapes = {"a": (16, 128), "b": (64, 100), "odd": (33, 35), "small": (8, 8), "scalar": ()}
    tree = {name: np.zeros(shape) for name, shape in shapes.items()}
    specs = [sharding.spec for sharding in et.fsdp().shardings(tree)]
    assert specs == [P(None, "data"), P("data"), P(), P(), P()]


def test_optimiser_state_and_ema_follow_their_parameter_through_a_step():
    layout = et.Layout(mesh(), {"up.weight": P("model", "data"), "weight": P(None, "model")})
    step = et.make_step(models.token_loss, optax.adam(0.1), layout=layout, ema=0.9)
    before = step.init(models.TokenModel(), key=KEY)
    after, _ = step(before, models.sentences())
    for tree in (after.model, after.ema_model, after.opt_state[0].mu, after.opt_state[0].nu):
        leaves = tree.up.weight, tree.down.weight, tree.down.bias
        assert [x.addressable_shards[0].data.shape for x in leaves] == [(16, 2), (16, 16), (16,)]
    arrays = [jax.tree.leaves(eqx.filter(state, eqx.is_array)) for state in (before, after)]
    assert [x.sharding for x in arrays[0]] == [x.sharding for x in arrays[1]]

    rows = [line.split() for line in layout.table(after).splitlines()]
    assert ["opt_state.0.mu.up.weight", "float32[32,8]", "(model,", "data)", "128"] in rows
    held = sum(x.addressable_shards[0].data.nbytes for x in arrays[1])
    assert rows[-1] == ["total", f"{held:,}"]


def test_fsdp_holds_under_16_percent_of_the_replicated_state():
    def bytes_per_device(layout):
        step = et.make_step(
            lambda m, x, key: jnp.mean(jax.vmap(m)(x)), optax.adam(1), layout=layout
        )
        state = step.init(models.build(eqx.nn.MLP, 256, 256, 256, 2), key=KEY)
        compiled = step.lower(state, np.ones((8, 256), "f4")).compile()
        return compiled.memory_analysis().argument_size_in_bytes

    assert bytes_per_device(et.fsdp()) < 0.16 * bytes_per_device(et.data_parallel())


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("under_jit", [False, True])
def test_the_callers_own_mesh_changes_nothing(axis_type, under_jit):
    layout = et.Layout(mesh(axis_type), {"head.weight": P(None, "model")})
    step = et.make_step(models.conv_loss, optax.sgd(0.1), layout=layout)
    model, model_state = models.conv_net()
    expected, _ = step(step.init(model, key=KEY, model_state=model_state), models.pictures())
    with jax.set_mesh(mesh(axis_type)):
        state = step.init(model, key=jax.random.key(0), model_state=model_state)
        batch = jax.device_put(models.pictures(), P("data"))
        state, _ = (eqx.filter_jit(step) if under_jit else step)(state, batch)
        metrics = et.evaluate(step, state, et.Loader(models.pictures(), 32))
    assert_close(state, expected)
    assert metrics == pytest.approx(et.evaluate(step, expected, et.Loader(models.pictures(), 32)))


def test_a_state_moves_between_layouts():
    wide, narrow = (
        et.make_step(models.token_loss, optax.sgd(0.1), layout=layout)
        for layout in (et.fsdp(min_size=16), et.data_parallel(jax.devices()[2:4]))
    )
    state = wide.init(models.TokenModel(), key=KEY)
    assert_close(narrow(state, models.sentences()), wide(state, models.sentences()))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"upp.weight": P("model")}, r"'upp\.weight' matches no array.* 'up\.weight'"),
        ({"up.*": P(None, "model")}, r"'up\.\*'.* does not fit up\.bias.* fewer axes"),
        ({"odd": P("data")}, r"'odd'.* float32\[6\]: 6 does not divide over 4 devices"),
        ({"odd": P("modle")}, "'odd' names the axis 'modle'.* 'model'"),
    ],
)
def test_a_bad_rule_is_named(rules, message):
    model = {"up": models.TokenModel().up, "odd": jnp.ones(6)}
    with pytest.raises(et.InputError, match=message):
        layout = et.Layout(mesh(), rules)
        et.make_step(models.token_loss, optax.sgd(1), layout=layout).init(model, key=KEY)


def test_a_bad_choice_of_devices_is_named():
    with pytest.raises(et.InputError, match="Cannot use 9 devices"):
        et.data_parallel(9)
    with pytest.raises(et.InputError, match="batch_axis names the axis 'data'"):
        et.Layout(jax.make_mesh((8,), ("x",)))
