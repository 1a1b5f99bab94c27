"""How fast a run computes, and how much memory its devices have needed."""

from collections.abc import Mapping
from typing import Any

import jax

from eqtrain._base.errors import InputError, suggest
from eqtrain.run.config import FitConfig
from eqtrain.run.loop import Dispatched, Loop
from eqtrain.sharding.hardware import hardware_of

_PEAK = "peak_bytes_in_use"


class Speedometer:
    """Makes the rows of `speed.csv`. It never waits for the devices, or reads from them."""

    def __init__(self, loop: Loop, config: FitConfig, *, has_one_shape: bool) -> None:
        self._loop, self._has_one_shape = loop, has_one_shape
        self._rate_of, self._is_compiled = config.rate_of, not config.debug
        self._flops_by_shapes: dict[tuple[Any, ...], int] = {}
        self._flops = self._steps = 0
        mesh = loop.step.layout.mesh
        known = hardware_of(mesh.devices.flat[0])
        self._peak_flops = known and known.peak_flops * mesh.size
        self._reporting = _reporting_devices(mesh)

    def add(self, dispatched: Dispatched) -> None:
        """Counts the steps of one call."""
        batches = dispatched.batches
        leaves = () if self._has_one_shape else jax.tree.leaves(batches[0])
        shapes = self._loop.step, *[leaf.shape for leaf in leaves]
        flops = self._flops_by_shapes.get(shapes)
        if flops is None:
            self._require_rated_metric(dispatched.output.metrics)
            flops = self._loop.count_flops(batches) if self._is_compiled else 0
            self._flops_by_shapes[shapes] = flops
        self._flops += flops * len(batches)
        self._steps += len(batches)

    def lap(self, means: Mapping[str, float]) -> dict[str, float]:
        """The speed since the last lap. `means` has the metrics' means over those steps."""
        seconds, row = self._loop.clock.lap()
        if self._rate_of is not None and self._rate_of in means:
            row[f"{self._rate_of}_per_second"] = means[self._rate_of] / seconds
        if self._flops:
            row["flops_per_second"] = self._flops / seconds
            if self._peak_flops:
                row["utilization"] = row["flops_per_second"] / self._peak_flops
        if self._reporting:
            row["peak_memory_bytes"] = max(x.memory_stats()[_PEAK] for x in self._reporting)
        self._flops = self._steps = 0
        return row

    def _require_rated_metric(self, metrics: Mapping[str, Any]) -> None:
        scalars = [name for name, value in metrics.items() if value.ndim == 0]
        if self._rate_of is not None and self._rate_of not in scalars:
            raise InputError(
                f"rate_of is {self._rate_of!r}, but the loss reports no such scalar. Add it to the "
                f"loss's metrics as an eqtrain.Sum. {suggest(self._rate_of, scalars)}"
            )


def _reporting_devices(mesh: jax.sharding.Mesh) -> list[Any]:
    """This process's devices that report their peak memory. A CPU does not."""
    return [device for device in mesh.local_devices if _PEAK in (device.memory_stats() or {})]
