"""The bytes that each device holds and sends in a step, read from the compiled program.

Simulated devices share the same cores, so nothing here is timed.
"""

import functools
import math
import re
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import eqtrain as et
from benchmarks import loops, tasks
from benchmarks.measuring import Figure, in_new_process

WIDTH, LAYERS, BATCH_SIZE, DEVICES = 1024, 4, 8192, (2, 8, 64)
WEIGHTS, ACTIVATIONS = 4 * LAYERS * WIDTH**2, 4 * BATCH_SIZE * WIDTH


def bytes_sent(program: str, n: int) -> float:
    """On a ring of `n` devices, from the size of each collective's result."""
    share = (n - 1) / n
    factors = {"all-reduce": 2 * share, "all-gather": share, "all-to-all": share}
    factors |= {"reduce-scatter": n - 1, "collective-permute": 1}
    total = 0
    for result, name in re.findall(rf"= (.*?) ({'|'.join(factors)})(?:-start)?\(", program):
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result):
            size = math.prod(int(side) for side in shape.split(",") if side)
            total += factors[name] * size * int(bits or 8) / 8
    return total


def measure(n: int) -> dict[str, list[float]]:
    """For each layout: the bytes of state held, their minimum, the bytes sent, and theirs."""
    devices, share = jax.devices()[:n], (n - 1) / n
    # Megatron's split: the even layers by their outputs, and the odd by their inputs.
    rules = {
        "layers.[02].weight": PartitionSpec("model", None),
        "layers.[13].weight": PartitionSpec(None, "model"),
    }
    tensor = et.Layout(Mesh(np.array([devices]), ("data", "model")), rules)
    # A pair of layers sums its output, and all but the first the gradient of their input too.
    layouts = {
        "data parallel": (et.data_parallel(devices), 3 * WEIGHTS, 2 * share * WEIGHTS),
        "FSDP": (et.fsdp(devices), 3 * WEIGHTS / n, 2 * share * WEIGHTS),
        "tensor parallel": (tensor, 3 * WEIGHTS / n, 2 * share * ACTIVATIONS * (LAYERS - 1)),
    }
    batch, found = {name: np.zeros((BATCH_SIZE, WIDTH), np.float32) for name in "xy"}, {}
    for name, (layout, least_held, least_sent) in layouts.items():
        step, build = (
            loops.make_step(layout=layout),
            functools.partial(tasks.make_mlp, WIDTH, LAYERS),
        )
        state = step.init_from(build, key=jax.random.key(tasks.KEY))
        compiled = step.lower(state, batch).compile()
        held = (
            compiled.memory_analysis().argument_size_in_bytes
            - 2 * ACTIVATIONS / layout.batch_shards
        )
        found[name] = [held, least_held, bytes_sent(compiled.as_text(), n), least_sent]
    return found


def figures() -> Iterator[Figure]:
    for n in DEVICES:
        case = f"For each of {n} devices: MLP {WIDTH} wide, {LAYERS} layers, batch {BATCH_SIZE}"
        found = in_new_process(measure, n, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(n))
        for layout, (held, least_held, sent, least_sent) in found.items():
            for what, size, least in ("held", held, least_held), ("sent", sent, least_sent):
                yield Figure(
                    case, f"{layout}, {what}", [size / 1e6], "MB", f"at least {least / 1e6:.3g}"
                )
