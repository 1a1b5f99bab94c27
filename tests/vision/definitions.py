"""Layers in NumPy, written from their definitions."""

import math

import equinox as eqx
import jax
import numpy as np

from tests import models

erf = np.vectorize(math.erf)


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def build(make, *args, **options):
    """A module with random weights, and layer state with positive variances."""
    outline = eqx.filter_eval_shape(eqx.nn.make_with_state(make), *args, **options)
    model, state = models.draw_weights(outline)
    return model, jax.tree.map(lambda x: abs(x) + 0.5, state)


def run(model, *args):
    return eqx.filter_jit(lambda model, *args: model(*args))(eqx.nn.inference_mode(model), *args)


def dense(layer, x):
    return x @ np.asarray(layer.weight, float) + (0 if layer.bias is None else np.array(layer.bias))


def windows(x, size, stride, before, after, fill=0.0):
    padded = np.pad(x, [(before, after), (before, after), (0, 0)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, (size, size), (0, 1))[
        ::stride, ::stride
    ]


def conv(layer, x, stride=1, pad=None, depthwise=False):
    weight = np.asarray(layer.weight, float)
    pad = (len(weight) // 2,) * 2 if pad is None else pad
    seen = windows(x, len(weight), stride, *pad)
    y = np.einsum("hwcab,abic->hwc" if depthwise else "hwiab,abio->hwo", seen, weight)
    return y + (0 if layer.bias is None else np.array(layer.bias))


def layer_norm(layer, x, epsilon=1e-6):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return x * np.array(layer.weight) + np.array(layer.bias)


def batch_norm(layer, x, state):
    running = jax.device_get(state.get(layer.statistics))
    x = (x - running["mean"]) / np.sqrt(running["variance"] + 1e-5)
    return x * np.array(layer.weight) + np.array(layer.bias)


def relu(x):
    return np.maximum(x, 0)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def mlp(layer, x):
    return dense(layer.narrow, gelu(dense(layer.widen, x)))


def softmax(x, axis=-1):
    x = np.exp(x - x.max(axis, keepdims=True))
    return x / x.sum(axis, keepdims=True)


def attention(layer, queries, keys, values, heads, scale=None, talking=False):
    q, k, v = (
        dense(part, x).reshape(len(x), heads, -1)
        for part, x in ((layer.query, queries), (layer.key, keys), (layer.value, values))
    )
    logits = np.einsum("qhd,khd->qkh", q, k) * (scale or q.shape[-1] ** -0.5)
    weights = softmax(dense(layer.mix_logits, logits) if talking else logits, axis=1)
    weights = dense(layer.mix_weights, weights) if talking else weights
    return dense(layer.output, np.einsum("qkh,khd->qhd", weights, v).reshape(len(q), -1))


def block(layer, x, heads, *, rows=slice(None), talking=False, scaled=False):
    """A pre-norm block in which only `rows` ask, and only they are returned."""
    first, second = (
        np.array(branch.scale) if scaled else 1
        for branch in (layer.attention_branch, layer.mlp_branch)
    )
    y = layer_norm(layer.attention_norm, x)
    x = x[rows] + first * attention(layer.attention, y[rows], y, y, heads, talking=talking)
    return x + second * mlp(layer.mlp, layer_norm(layer.mlp_norm, x))


def patches(x, size):
    rows, columns = (range(0, side, size) for side in x.shape[:2])
    return np.array([x[i : i + size, j : j + size] for i in rows for j in columns])


def embed(layer, x, size):
    cut = patches(x, size)
    return dense(layer.projection, cut.reshape(len(cut), -1))
