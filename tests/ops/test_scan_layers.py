import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain import ops
from eqtrain.vision import Conv
from tests import models
from tests.ops import definitions as define


class Layer(eqx.Module):
    weight: jax.Array

    def __call__(self, x, shift=0.0, activation=jnp.tanh):
        return activation(x.astype(self.weight.dtype) @ self.weight + shift)


X, SHIFT, WEIGHTS = define.random((3,), (3,), (4, 3, 3))
FORMS = {"list": [Layer(weight) for weight in WEIGHTS], "stacked": Layer(WEIGHTS)}


@pytest.mark.parametrize("remat", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_the_scan_is_a_loop_over_the_layers(form, remat):
    define.assert_same_function(
        lambda *args: ops.scan_layers(*args, jnp.sin, remat=remat),
        lambda *args: define.scan_layers(*args, jnp.sin),
        FORMS[form],
        X,
        SHIFT,
    )


def test_second_derivatives_are_those_of_the_loop():
    ours, plain = (define.curvature(x.scan_layers, FORMS["list"], X) for x in (ops, define))
    define.assert_close(ours, plain)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_first_layer_may_change_the_type(count):
    layers = [Layer(jnp.asarray(weight, "bfloat16")) for weight in WEIGHTS[:count]]
    ours, plain = (jax.jit(x.scan_layers)(layers, X) for x in (ops, define))
    assert ours.dtype == plain.dtype
    define.assert_close(ours, plain, 2**-7)


def test_a_key_in_the_carry_gives_each_layer_its_own_draws():
    class Noisy(eqx.Module):
        def __call__(self, carry):
            own, rest = jax.random.split(carry[1])
            return carry[0] + jax.random.normal(own, (3,)), rest

    ours, plain = (x.scan_layers([Noisy()] * 3, (X, models.KEY))[0] for x in (ops, define))
    define.assert_close(ours, plain)


def test_remat_keeps_only_the_inputs_of_the_layers():
    def wide(weights, x, remat):
        class Wide(Layer):
            def __call__(self, x):
                return jnp.tanh(x @ self.weight) @ self.weight.T

        return ops.scan_layers(Wide(weights), x, remat=remat)

    lean, full = (
        define.temporaries(functools.partial(wide, remat=remat), (32, 4, 256), (512, 4))
        for remat in (True, False)
    )
    assert lean < 8 * 512 * 256 * 4 < 32 * 512 * 256 * 4 < full


def test_convolutions_stay_out_of_loops_on_cpu_only():
    layers, (image,) = [models.build(Conv, 2, 2, 3)] * 3, define.random((5, 5, 2))
    define.assert_same_function(ops.scan_layers, define.scan_layers, layers, image)
    traced = jax.jit(ops.scan_layers).trace(layers, image)
    assert " while(" not in traced.lower().compile().as_text()
    assert "stablehlo.while" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([Layer(WEIGHTS[0]), Layer(WEIGHTS[0, :2])], r"layer 1 .* weight is float32\[2,3\]"),
        ([eqx.nn.Dropout(0.1), eqx.nn.Dropout(0.2)], "p is 0.2, against p is 0.1"),
        ([Layer(WEIGHTS[0, :, :2])] * 2, r"turn \(3,\) into \(2,\)"),
        (eqx.nn.Sequential([Layer(WEIGHTS), Layer(WEIGHTS[0])]), r"layers.1.weight is float32"),
        (eqx.nn.Identity(), "has no arrays"),
        ({"first": Layer(WEIGHTS)}, "cannot call a dict"),
    ],
)
def test_unlike_layers_are_refused(layers, message):
    with pytest.raises(et.InputError, match=message):
        ops.scan_layers(layers, np.ones(3, "f4"))
