"""`plan`: compiles the step that `fit` would run, and reads what it needs."""

import collections
import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch
from eqtrain.data.loader import Loader
from eqtrain.plans.advice import remedies
from eqtrain.plans.result import Plan
from eqtrain.plans.traffic import count_traffic
from eqtrain.run.config import FitConfig
from eqtrain.run.phases import Stage
from eqtrain.sharding import hardware
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.placement import outside_any_mesh, require_numbers
from eqtrain.sharding.virtual import compiling_offline
from eqtrain.step.checks.flops import count_flops
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step, restart

_KINDS = {
    "model": "weights",
    "opt_state": "optimizer",
    "ema_model": "ema",
    "ema_state": "ema",
    "model_state": "layer_state",
}


@typechecked
def plan(
    step: Step, build: Callable[..., PyTree], batch: Any, *, config: FitConfig | None = None
) -> Plan:
    """Says what a step needs on its devices, without building the model or running anything.

    Use it to choose a layout, a batch size or `accumulate` before a run. The devices may be real,
    or come from `virtual_devices`. The figures are the compiler's, so this takes as long as
    compiling the step does.

    Args:
        step: Any step.
        build: `build(key)` makes the model, as for `Step.init_from`. It is only traced.
        batch: A `Loader`, a global batch, or a batch of `jax.ShapeDtypeStruct`s.
        config: The run's `FitConfig`, if it sets `fuse` or `max_nonfinite`, which change the
            program.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> step = et.make_step(loss_fn, optax.adam(0.1), layout=et.data_parallel(1), donate=True)
    >>> plan = et.plan(step, lambda key: eqx.nn.Linear("scalar", "scalar", key=key), np.zeros(8))
    >>> plan.fits, plan.memory["weights"]  # Two float32 numbers take 8 bytes.
    (True, 8)

    See also: `et.Plan`, `et.virtual_devices`.
    """
    with outside_any_mesh():
        key = jax.eval_shape(jax.random.key, 0)
        state = eqx.filter_eval_shape(lambda key: step.init_from(build, key=key), key)
    return plan_state(step, state, batch, config or FitConfig(None))


def print_plans(stages: Sequence[Stage], state: TrainState, config: FitConfig) -> None:
    """Prints the plan of each stage of a run, as `--plan` does."""
    for stage in stages:
        step, batches = stage.step, stage.batches
        if not step.layout.is_virtual:
            raise InputError(
                "A plan was asked for, but the step is on this machine's own devices. "
                "Make it with the configuration's make_step, and leave `layout` to that."
            )
        if stage is not stages[0]:
            print(f"\nAfter step {stage.start}:")
            state = restart(step, state)
        batch = batches if isinstance(batches, Loader | None) else next(iter(batches), None)
        print(plan_state(step, state, batch, config, with_flags=True))


def plan_state(
    step: Step, state: TrainState, batch: Any, config: FitConfig, *, with_flags: bool = False
) -> Plan:
    """`plan` for a state that exists already, or for its shapes. Its advice may name flags."""
    layout, device = step.layout, step.layout.mesh.devices.flat[0]
    batch = _batch_shapes(batch, step)
    state = step.compiler.outline(state)
    fuse = config.fuse or 1  # What is fused unasked is small.
    traced = step.compiler.trace(state, batch, fuse=fuse, max_nonfinite=config.max_nonfinite)
    flops = count_flops(traced.jaxpr, layout.platform)

    memory = _state_memory(layout, state)
    state_bytes = sum(memory.values())
    specs = jax.tree.leaves(step.definition.rows.specs(batch, layout))
    memory["batch"] = fuse * sum(
        x.size * x.dtype.itemsize // (layout.batch_shards if any(spec) else 1)
        for x, spec in zip(jax.tree.leaves(batch), specs, strict=True)
    )
    capacity = hardware.capacity_of(device)
    compiled, sent, notes = None, None, []
    try:
        offline = compiling_offline() if layout.is_virtual else contextlib.nullcontext()
        with outside_any_mesh(), offline:
            compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        memory |= {"temporaries": _refused_temporaries(error, sum(memory.values())), "overhead": 0}
        notes.append("The compiler refused the program, so it may need more than this.")
    else:
        memory |= _working_memory(compiled, sum(memory.values()))
        sent, open_loops = count_traffic(compiled.as_text() or "", layout.mesh.size)
        if open_loops > (fuse > 1):  # The loop over fused steps is meant to count once.
            notes.append("A loop whose length depends on the data is counted as one trip.")
    if jaxprs.has_callbacks(traced.jaxpr):
        memory["temporaries"] += state_bytes
        notes.append("The step has a check that may fail, so the state before it is kept too.")
    if not step.donate:
        memory["initial_state"] = state_bytes  # `fit` works on a copy, and the caller keeps this.

    total = sum(memory.values())
    fits = compiled is not None and total <= capacity
    known = hardware.hardware_of(device)
    if not fits:
        advice = remedies(
            step.definition,
            memory,
            capacity,
            step.definition.rows.examples(batch),
            with_flags=with_flags,
        )
        notes += ["What to try:", *(f"- {line}" for line in advice)]
    elif layout.is_virtual and isinstance(known, hardware.Gpu):
        notes += _advice_on_gpu_share(total / known.memory)
    bounds = _time_bounds(known, flops / layout.mesh.size, state_bytes, sent or {})
    return Plan(
        fits=fits,
        memory=memory,
        capacity=capacity,
        sent=sent,
        flops=flops,
        seconds=max(bounds.values(), default=None),
        compiled=compiled,
        _title=f"{layout.mesh.size} × {device.device_kind}, {layout}",
        _bottleneck=max(bounds, key=bounds.__getitem__, default=""),
        _notes=tuple(notes),
    )


def _batch_shapes(batch: Any, step: Step) -> Batch:
    """The shapes and types that a batch has once it is on the step's devices."""
    if isinstance(batch, Loader):
        batch = batch.batch(0)
    step.definition.require_batch(batch)
    batch = jax.tree.map(lambda x: x if trees.is_array(x) else np.asarray(x), batch)
    require_numbers(batch)
    return trees.map_arrays(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        ),
        batch,
    )


def _state_memory(layout: Layout, state: TrainState) -> dict[str, int]:
    memory = collections.Counter(dict.fromkeys([*_KINDS.values(), "counters"], 0))
    paths = (path for path, _ in trees.named_arrays(state))
    for path, size in zip(paths, layout.bytes_per_device(state), strict=True):
        memory[_KINDS.get(path.partition(".")[0], "counters")] += size
    return dict(memory)


def _working_memory(compiled: jax.stages.Compiled, argument_bytes: int) -> dict[str, int]:
    """What a program needs beyond the plain size of its arguments."""
    stats: Any = compiled.memory_analysis()
    new_outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
    padding = max(stats.argument_size_in_bytes - argument_bytes, 0)
    return {
        "temporaries": stats.temp_size_in_bytes + new_outputs,
        "overhead": stats.generated_code_size_in_bytes + padding,
    }


def _refused_temporaries(error: Exception, argument_bytes: int) -> int:
    """The temporaries that the TPU compiler names as it refuses a program for lack of memory.

    Any other error is raised again.
    """
    message = str(error)
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        raise error
    if found := re.search(r"(Used |temporaries \()([\d.]+)([KMGT])", message):
        size = int(float(found[2]) * 1024 ** (1 + "KMGT".index(found[3])))
        return max(size - argument_bytes, 0) if found[1] == "Used " else size
    allocation = re.search(r"Allocation \(size=(\d+)\)", message)
    return int(allocation[1]) if allocation else 0


def _advice_on_gpu_share(share: float) -> list[str]:
    if share <= hardware.DEFAULT_GPU_SHARE:
        return []
    return [
        f"This is {math.ceil(100 * share)}% of the card, and JAX takes only "
        f"{hardware.DEFAULT_GPU_SHARE:.0%} unless told: "
        f"set XLA_CLIENT_MEM_FRACTION={hardware.USABLE_GPU_SHARE}."
    ]


def _time_bounds(
    known: hardware.Hardware | None, flops: float, state_bytes: int, sent: Mapping[str, int]
) -> dict[str, float]:
    """The seconds that each part of one device needs at its peak. They may all work at once."""
    if known is None:
        return {}
    return {
        "arithmetic": flops / known.peak_flops,
        "reading the state": state_bytes / known.memory_bandwidth,
        "sending": sum(sent.values()) / known.link_bandwidth,
    }
