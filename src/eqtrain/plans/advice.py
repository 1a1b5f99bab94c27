"""What to try when a step does not fit."""

from collections.abc import Iterator, Mapping

from eqtrain._base.units import in_bytes
from eqtrain.sharding.layout import splits_within_groups
from eqtrain.step.definition import Definition


def remedies(
    step: Definition, memory: Mapping[str, int], capacity: int, batch_size: int, *, with_flags: bool
) -> Iterator[str]:
    """The changes that would save memory in this step, each as a sentence.

    They name arguments, or `with_flags` the flags of a `TrainConfig`.
    """

    def option(argument: str, flag: str) -> str:
        return flag if with_flags else argument

    fsdp = option("layout=fsdp()", "--layout fsdp")
    layout = step.layout
    state = memory["weights"] + memory["optimizer"] + memory["ema"]
    excess = sum(memory.values()) - capacity
    if kept := memory.get("initial_state"):
        yield f"Make the step with donate=True, which saves {in_bytes(kept)}."
    if state > excess / 4:
        if layout.fsdp_min_size is None and layout.batch_shards > 1:
            yield f"Split the state's {in_bytes(state)} over the devices, with {fsdp}."
        elif splits_within_groups(layout):
            within = option("fsdp's `within`", "--fsdp-within")
            yield f"Split the state over more devices: raise {within}, or drop it."
        else:
            yield f"Split the state's {in_bytes(state)} over more devices, with {fsdp}."
        if memory["optimizer"] + memory["ema"] > memory["weights"] / 2:
            freeze = option("`freeze`", "--freeze")
            yield f"Keep less: freeze weights with {freeze}, drop the EMA, or change the optimiser."
    if state + memory["batch"] < capacity:
        per_device = batch_size // layout.batch_shards
        accumulate = min(step.microbatches)
        larger = [n for n in range(accumulate + 1, per_device + 1) if per_device % n == 0]
        if larger and step.learners:
            # Activations shrink with the microbatch, so fewer microbatches than this cannot do.
            room = max(memory["temporaries"] - excess, 1)
            least = accumulate * memory["temporaries"] / room
            count = next((n for n in larger if n >= least), larger[-1])
            parts = option(f"accumulate={count}", f"--accumulate {count}")
            yield f"Run the batch in parts, with {parts} or more."
        if not step.computes_in_half:
            half = option('precision="bf16"', "--precision bf16")
            yield f"Halve the activations, with {half}."
        yield "Recompute activations instead of storing them: wrap layers in eqx.filter_checkpoint."
    if memory["batch"] > excess / 4:
        size = in_bytes(memory["batch"])
        sizes = option("the batch size or `fuse`", "--batch-size or --fuse")
        yield f"Shrink the batch's {size}: lower {sizes}."
