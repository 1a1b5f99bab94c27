"""Tiny models and data that the tests share, so that they also share compiled programs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import eqtrain as et
from eqtrain.step.state import run_key

KEY = jax.random.key(0)
RUN_KEY = run_key(KEY)
"""The `key` of a state that was made with `KEY`."""


def draw_weights(outline, seed=0):
    """Fills a model's outline from NumPy, which compiles nothing."""
    rng = np.random.default_rng(seed)

    def draw(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jnp.asarray(rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(draw, outline)


def build(cls, *args, seed=0, **options):
    return draw_weights(eqx.filter_eval_shape(cls, *args, **options, key=KEY), seed)


def linear(seed=0):
    return build(eqx.nn.Linear, 3, "scalar", seed=seed)


def mlp(seed=0):
    return build(eqx.nn.MLP, 3, "scalar", 8, 1, seed=seed)


def points(count=16, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).astype("f4")
    return {"x": x, "y": (x @ [1.0, -2.0, 0.5] + 0.3).astype("f4")}


def squared_error(model, batch, key):
    return jnp.mean((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2)


def one_device(loss_fn=squared_error, optimizer=None, **options):
    return et.make_step(loss_fn, optimizer or optax.sgd(0.1), layout=et.data_parallel(1), **options)


class ConvNet(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self):
        self.conv = build(eqx.nn.Conv2d, 2, 8, 3, use_bias=False)
        self.norm = eqx.nn.BatchNorm(8, "batch", mode="batch")
        self.dropout = eqx.nn.Dropout(0.25)
        self.head = build(eqx.nn.Linear, 8 * 4 * 4, 4)

    def __call__(self, image, state, key):
        x, state = self.norm(self.conv(image), state)
        return self.head(self.dropout(jnp.tanh(x), key=key).ravel()), state


def conv_net():
    return eqx.nn.make_with_state(ConvNet)()


def pictures(count=32, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(count, 2, 6, 6)).astype("f4"), "y": rng.integers(4, size=count)}


def conv_loss(model, batch, key, state, *, context=None):
    x = batch["x"] if context is None else context.cast(batch["x"])
    forward = jax.vmap(model, in_axes=(0, None, 0), out_axes=(0, None), axis_name="batch")
    logits, state = forward(x, state, jax.random.split(key, len(x)))
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
    return loss, {"accuracy": (logits.argmax(-1) == batch["y"]).mean()}, state


class TokenModel(eqx.Module):
    embedding: eqx.nn.Embedding
    up: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    down: eqx.nn.Linear

    def __init__(self):
        self.embedding = build(eqx.nn.Embedding, 16, 8)
        self.up = build(eqx.nn.Linear, 8, 32, seed=1)
        self.dropout = eqx.nn.Dropout(0.25)
        self.down = build(eqx.nn.Linear, 32, 16, seed=2)

    def __call__(self, tokens, key):
        hidden = jnp.tanh(jax.vmap(self.up)(jax.vmap(self.embedding)(tokens)))
        return jax.vmap(self.down)(self.dropout(hidden, key=key))


def sentences(count=32, seed=0):
    """Uneven masks. Every fourth row is empty, and so is one microbatch in four."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 6, size=count) * (np.arange(count) % 4 != 1)
    tokens = rng.integers(16, size=(count, 6))
    return {"x": tokens[:, :-1], "y": tokens[:, 1:], "mask": np.arange(5) < lengths[:, None]}


def token_total(model, example, key):
    logits = model(example["x"], key)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, example["y"])
    return (losses * example["mask"]).sum()


@et.per_example
def token_loss(model, example, key):
    return et.Mean(token_total(model, example, key), example["mask"].sum())


def host_arrays(tree):
    def fetch(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return [fetch(leaf) for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf)]


def assert_close(actual, expected, tolerance=1e-5):
    pairs = list(zip(host_arrays(actual), host_arrays(expected), strict=True))
    assert pairs
    for a, b in pairs:
        np.testing.assert_allclose(a.astype("f8"), b.astype("f8"), rtol=0, atol=tolerance)


def assert_identical(actual, expected):
    def bits(tree):
        return [(x.dtype, x.shape, x.tobytes()) for x in host_arrays(tree)]

    assert bits(expected)
    assert bits(actual) == bits(expected)


def learned(state):
    return state.model, state.model_state, state.opt_state, state.ema_model


def count_parameters(model):
    return sum(x.size for x in jax.tree.leaves(model) if hasattr(x, "shape"))
