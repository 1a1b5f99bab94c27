from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from benchmarks.tasks import OPTIMIZER, Contender, Task


def contend(task: Task) -> Contender:
    layers = []
    for given in task.model.layers:
        layer = nnx.Linear(given.in_features, given.out_features, rngs=nnx.Rngs(0))
        layer.kernel[...], layer.bias[...] = given.weight.T, given.bias
        layers += [layer, jnp.tanh]
    model = nnx.Sequential(*layers[:-1])
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    def loss_fn(model: nnx.Module, batch: Any) -> Array:
        return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, batch: Any) -> Array:
        loss, grads = nnx.value_and_grad(loss_fn)(model, batch)
        optimizer.update(model, grads)
        return loss

    # Flax's guide to performance recommends this for small models.
    cached_step = nnx.cached_partial(step, model, optimizer)
    return Contender(
        lambda: [cached_step(batch) for batch in task.batches][-1],
        lambda: float(loss_fn(model, task.batches[0])),
    )
