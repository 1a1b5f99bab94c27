"""How fast a run computes, and how much memory its devices have needed."""

from collections.abc import Mapping
from typing import Any

import jax

from eqtrain._base.errors import InputError, suggest
from eqtrain.run.config import FitConfig
from eqtrain.run.loop import Dispatched, Loop
from eqtrain.sharding.hardware import hardware_of
from eqtrain.step.tally import Tally

_PEAK = "peak_bytes_in_use"


class Speedometer:
    """Makes the rows of `speed.csv`. It never waits for the devices, or reads from them."""

    def __init__(self, loop: Loop, config: FitConfig) -> None:
        self._loop = loop
        self._rate_of, self._is_compiled = config.rate_of, not config.debug
        self._flops_by_shapes: dict[tuple[Any, ...], int] = {}
        self._flops = self._steps = 0

    def add(self, dispatched: Dispatched) -> None:
        """Counts the steps of one call."""
        batches, stage = dispatched.batches, self._loop.stage
        leaves = () if stage.has_one_shape else jax.tree.leaves(batches[0])
        shapes = self._loop.step, stage.start, *[leaf.shape for leaf in leaves]
        flops = self._flops_by_shapes.get(shapes)
        if flops is None:
            self._require_rated_metric(dispatched.output.tally)
            flops = self._loop.count_flops(batches) if self._is_compiled else 0
            self._flops_by_shapes[shapes] = flops
        self._flops += flops * len(batches)
        self._steps += len(batches)

    def lap(self, metrics: Mapping[str, float], steps: int) -> dict[str, float]:
        """The speed since the last lap, given a row of the log that covers so many `steps`."""
        seconds, row = self._loop.clock.lap()
        if self._rate_of is not None and self._rate_of in metrics:
            # After resuming, the row also covers steps from before this launch.
            amount = metrics[self._rate_of] * self._steps / max(steps, 1)
            row[f"{self._rate_of}_per_second"] = amount / seconds
        mesh = self._loop.step.layout.mesh
        if self._flops:
            row["flops_per_second"] = self._flops / seconds
            if known := hardware_of(mesh.devices.flat[0]):
                row["utilization"] = row["flops_per_second"] / (known.peak_flops * mesh.size)
        if reporting := _reporting_devices(mesh):
            row["peak_memory_bytes"] = max(x.memory_stats()[_PEAK] for x in reporting)
        self._flops = self._steps = 0
        return row

    def _require_rated_metric(self, tally: Tally | None) -> None:
        if self._rate_of is None or tally is None:
            return
        sums = [column.name for column in tally.columns if column.rule == "sum"]
        sums += [summary.name for summary in tally.summaries if summary.parts[0] in sums]
        if self._rate_of not in sums:
            raise InputError(
                f"rate_of is {self._rate_of!r}, but the loss reports no such scalar as an "
                f"eqtrain.Sum. Add it to the loss's metrics. {suggest(self._rate_of, sums)}"
            )


def _reporting_devices(mesh: jax.sharding.Mesh) -> list[Any]:
    """This process's devices that report their peak memory. A CPU does not."""
    return [device for device in mesh.local_devices if _PEAK in (device.memory_stats() or {})]
