"""The rows of `speed.csv`: how fast a run computes, and how much memory its devices have needed."""

from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from eqtrain._base.errors import InputError, suggest
from eqtrain.run.clock import Clock
from eqtrain.sharding.hardware import hardware_of
from eqtrain.step.tally import Tally

_PEAK = "peak_bytes_in_use"


def speed_row(clock: Clock, mesh: Mesh, per_step: Mapping[str, float]) -> dict[str, float]:
    """The speed since the last row. `per_step` has further amounts of which to give the rate."""
    seconds, work = clock.lap()
    row = {"examples_per_second": work["examples"] / seconds}
    row |= {f"seconds_{activity}": total for activity, total in clock.seconds.items()}
    row |= {f"{name}_per_second": x * work["steps"] / seconds for name, x in per_step.items()}
    if work["flops"]:
        row["flops_per_second"] = work["flops"] / seconds
        if known := hardware_of(mesh.devices.flat[0]):
            row["utilization"] = row["flops_per_second"] / (known.peak_flops * mesh.size)
    if reporting := _reporting_devices(mesh):
        row["peak_memory_bytes"] = max(x.memory_stats()[_PEAK] for x in reporting)
    return row


def require_sum(rate_of: str, tally: Tally) -> None:
    """Refuses to give the rate of a metric that does not add up."""
    sums = tally.sums
    if rate_of not in sums and f"{rate_of}/0" not in sums:  # An ensemble has one for each member.
        raise InputError(
            f"rate_of is {rate_of!r}, but the loss reports no such scalar as an "
            f"eqtrain.Sum. Add it to the loss's metrics. {suggest(rate_of, sums)}"
        )


def _reporting_devices(mesh: Mesh) -> list[Any]:
    """This process's devices that report their peak memory. A CPU does not."""
    return [device for device in mesh.local_devices if _PEAK in (device.memory_stats() or {})]
