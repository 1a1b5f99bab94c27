"""`fit` against the leanest loop that one would write by hand."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

import eqtrain as et
from eqtrain.check import task
from eqtrain.sharding.hardware import hardware_of

_ROUNDS = 3
_WARM_UP = 3
_BATCHES_PER_EPOCH = 100
_OPTIMIZER = optax.adam(1e-4)


def compare(
    *, width: int, per_device: int, precision: str, from_host: bool, seconds: float
) -> dict[str, Any]:
    """Times both on all devices, for about `seconds` each. Compiling is not timed.

    With `from_host`, each step takes new examples from the host's memory. Otherwise one batch stays
    on the devices. The two take turns, so that a busy machine slows both alike.
    """
    layout = et.data_parallel()
    size = per_device * layout.batch_shards
    if from_host:
        data = task.examples(_BATCHES_PER_EPOCH * size, width)
        batches = et.Loader(data, size)
        indices = itertools.cycle(
            np.random.default_rng(0).permutation(len(data["x"])).reshape(-1, size)
        )
        own_batches = ({name: x[rows] for name, x in data.items()} for rows in indices)
    else:
        batch = jax.device_put(task.examples(size, width), layout.batch_sharding)
        batches = own_batches = itertools.repeat(batch)
    build = functools.partial(task.build, width)
    step = et.make_step(_loss, _OPTIMIZER, layout=layout, precision=precision, donate=True)
    by_hand = _hand_written(build, own_batches, layout, precision)
    steps = max(int(seconds / _ROUNDS / by_hand(_WARM_UP)), _WARM_UP)
    rounds = [(_with_fit(step, build, batches, steps), by_hand(steps)) for _ in range(_ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))

    plan, known = et.plan(step, build, next(own_batches)), hardware_of(jax.devices()[0])
    return {
        "width": width,
        "batch_size": size,
        "precision": precision,
        "steps": steps,
        "seconds_per_step": {"fit": ours, "by_hand": theirs, "lower_bound": plan.seconds},
        "ratio": ours / theirs,
        "flops_per_second": plan.flops / ours,
        "utilization": known and plan.flops / ours / (known.peak_flops * layout.mesh.size),
        "planned_memory_bytes": sum(plan.memory.values()),
        "peak_memory_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def _loss(
    model: eqx.nn.MLP, batch: dict[str, Array], key: PRNGKeyArray, *, context: et.Context
) -> Array:
    return task.mean_error(model, batch | {"x": context.cast(batch["x"])})


def _with_fit(step: et.Step, build: Callable[..., PyTree], batches: Any, steps: int) -> float:
    """The seconds of one step, as the mean of so many."""
    marks = []

    def mark(event: et.Event) -> None:
        if event.step in (_WARM_UP, _WARM_UP + steps):
            jax.block_until_ready(event.metrics)
            marks.append(time.perf_counter())

    state = step.init_from(build, key=jax.random.key(0))
    config = et.FitConfig(_WARM_UP + steps, quiet=True)
    et.fit(step, state, batches, config, callbacks=[mark])
    return (marks[1] - marks[0]) / steps


def _hand_written(
    build: Callable[..., PyTree], batches: Iterator[Any], layout: et.Layout, precision: str
) -> Callable[[int], float]:
    """A function that takes so many steps, and returns the seconds of one."""
    dtype = jnp.bfloat16 if precision == "bf16" else jnp.float32
    params, static = eqx.partition(build(jax.random.key(0)), eqx.is_array)
    arrays, structure = jax.tree.flatten((params, _OPTIMIZER.init(params)))
    arrays = jax.device_put(arrays, layout.replicated)

    def loss(params: PyTree, batch: Any) -> Array:
        params, x = jax.tree.map(lambda x: x.astype(dtype), (params, batch["x"]))
        return task.mean_error(eqx.combine(params, static), batch | {"x": x})

    shardings = layout.replicated, layout.batch_sharding

    @functools.partial(
        jax.jit, donate_argnums=0, in_shardings=shardings, out_shardings=shardings[0]
    )
    def step(arrays: list[Array], batch: Any) -> tuple[list[Array], Array]:
        params, opt_state = structure.unflatten(arrays)
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, opt_state = _OPTIMIZER.update(grads, opt_state)
        return jax.tree.leaves((optax.apply_updates(params, updates), opt_state)), value

    # Collectives on simulated CPU devices can deadlock if many steps are queued.
    must_wait = layout.platform == "cpu" and layout.mesh.size > 1

    def run(steps: int) -> float:
        nonlocal arrays
        start = time.perf_counter()
        for _ in range(steps):
            arrays, value = step(arrays, next(batches))
            if must_wait:
                value.block_until_ready()
        jax.block_until_ready(arrays)
        return (time.perf_counter() - start) / steps

    run(1)
    return run
