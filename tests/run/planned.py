"""Models whose operations and traffic can be counted by hand."""

import jax
import jax.numpy as jnp
import optax

import eqtrain as et

DEPTH, WIDTH, ROWS = 3, 256, 8192
LAYER_BYTES = 4 * WIDTH * WIDTH
PRODUCT_FLOPS = 2 * ROWS * WIDTH * WIDTH
BATCH = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)


def listed(key):
    return [jax.random.normal(key, (WIDTH, WIDTH)) for key in jax.random.split(key, DEPTH)]


def stacked(key):
    return {"layers": jnp.stack(listed(key))}


def loss_fn(model, x, key):
    if isinstance(model, list):
        for weight in model:
            x = jnp.tanh(x @ weight)
    else:
        x, _ = jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, model["layers"])
    return (x**2).mean()


def plan(layout, build=listed, *, loss_fn=loss_fn, batch=BATCH, config=None, **options):
    step = et.make_step(loss_fn, optax.adam(1e-3), layout=layout, **{"donate": True} | options)
    return et.plan(step, build, batch, config=config)


def large(sent):
    """The traffic without that of a few scalars, such as the loss, in KiB."""
    return {kind: size // 1024 for kind, size in sent.items() if size >= 1024}
