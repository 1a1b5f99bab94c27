import jax
import jax.numpy as jnp
import numpy as np

from eqtrain.ops.pooling import max_pool
from tests.vision import definitions as define

X = define.random(6, 8, 2)


def test_pooling_ignores_its_padding():
    expected = define.windows(X - 9, 3, 2, 1, 1, fill=-np.inf).max((3, 4))
    np.testing.assert_array_equal(max_pool(jnp.asarray(X - 9), 3, 2, 1), expected)


def test_pooling_has_the_gradient_of_reduce_window_even_at_ties_and_keeps_nan():
    def stock(x):
        margins = (1, 1), (1, 1), (0, 0)
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (3, 3, 1), (2, 2, 1), margins)

    def gradient(pool):
        return jax.jit(jax.grad(lambda x: (pool(x) * X[:3, :4]).sum()))(np.round(X))

    np.testing.assert_allclose(gradient(lambda x: max_pool(x, 3, 2, 1)), gradient(stock), 1e-6)
    holes = jnp.where(X > 1.5, np.nan, X)
    expected = define.windows(np.asarray(holes), 3, 2, 1, 1, fill=-np.inf).max((3, 4))
    np.testing.assert_array_equal(max_pool(holes, 3, 2, 1), expected)
