"""The operations as a textbook writes them, and a comparison of values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("f4") for shape in shapes]


def attention(q, k, v, *, causal=False, mask=None):
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    visible = jnp.tri(len(q), len(k), dtype=bool) if causal else True
    scores = jnp.einsum("qhs,khs->hqk", q, k) / q.shape[2] ** 0.5
    scores = jnp.where(visible & (True if mask is None else mask), scores, -np.inf)
    return jnp.einsum("hqk,khs->qhs", jax.nn.softmax(scores), v)


def linear_cross_entropy(hidden, weight, labels):
    logits = (hidden @ weight.T).astype("f4")
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels]


def scan_layers(layers, x, *args):
    if not isinstance(layers, list):
        count = len(jax.tree.leaves(layers)[0])
        layers = [jax.tree.map(lambda array, n=n: array[n], layers) for n in range(count)]
    for layer in layers:
        x = layer(x, *args)
    return x


def max_pool(x):
    margins = (1, 1), (1, 1), (0, 0)
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (3, 3, 1), (2, 2, 1), margins)


def conv(stride):
    return lambda x, weight: jax.lax.conv_general_dilated(
        x[None],
        weight,
        (stride, stride),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[2] // weight.shape[2],
    )[0]


def conv_transpose(stride):
    return lambda x, weight: jax.lax.conv_transpose(x[None], weight, (stride, stride), "SAME")[0]


def value_and_gradients(fn, *args):
    def both(*args):
        value, pull_back = jax.vjp(fn, *args)
        return value, pull_back(jnp.asarray(random(value.shape)[0], value.dtype))

    return jax.jit(both)(*args)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares each pair of arrays, relative to the largest expected value."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, "f8"), np.asarray(b, "f8")
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max(), equal_nan=False)


def assert_same_function(fn, definition, *args):
    assert_close(value_and_gradients(fn, *args), value_and_gradients(definition, *args))


def curvature(fn, *args):
    """A product with the Hessian: forward mode over reverse mode."""
    gradient = jax.grad(lambda args: jnp.sin(fn(*args)).sum())
    return jax.jit(lambda args: jax.jvp(gradient, (args,), (args,))[1])(args)


def temporaries(fn, *shapes):
    """The bytes of working memory that the gradient of `fn` takes."""
    gradient = jax.grad(lambda args: fn(*args).sum())
    lowered = jax.jit(gradient).lower([jax.ShapeDtypeStruct(shape, "f4") for shape in shapes])
    return lowered.compile().memory_analysis().temp_size_in_bytes
