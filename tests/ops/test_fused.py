"""The TPU's attention kernel, interpreted on CPU, and what fits a kernel into a step."""

import functools

import jax
import jax.numpy as jnp
import pytest

import eqtrain as et
from eqtrain.ops import fused
from tests.ops import definitions as define


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_the_kernel_is_the_definition_on_8_devices(causal):
    plain = functools.partial(define.attention, causal=causal)
    kernel = functools.partial(fused.splash_attention, causal=causal, interpret=True)
    ours = fused.accelerated(lambda *x: jnp.nan * plain(*x), kernel, et.data_parallel(8))
    arrays = define.random((8, 384, 4, 64), (8, 384, 2, 64), (8, 384, 2, 64))
    define.assert_same_function(jax.vmap(ours), jax.vmap(plain), *arrays)


def product(a, b):
    return jnp.sin(a) * b


def test_a_kernel_serves_nested_maps_in_a_rematerialised_loop():
    def model(fn):
        def one(rows, b):
            layer = jax.checkpoint(lambda x, _: (jax.vmap(fn, (0, None))(x, b), None))
            return jax.lax.scan(layer, rows, length=2)[0]

        return jax.vmap(one)

    ours = fused.accelerated(lambda a, b: 0 * product(a, b), product, et.data_parallel(8))
    define.assert_same_function(model(ours), model(product), *define.random((8, 3, 2), (8, 2)))


def test_the_portable_form_serves_an_uneven_batch_and_second_derivatives():
    ours = jax.vmap(fused.accelerated(product, lambda a, b: 0 * a * b, et.data_parallel(8)))
    define.assert_same_function(ours, product, *define.random((3, 2), (3, 2)))
    arrays = define.random((8, 2), (8, 2))
    define.assert_close(define.curvature(ours, *arrays), define.curvature(product, *arrays))
