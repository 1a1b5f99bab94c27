"""`Plan`: what a step will need, and how that is shown."""

import dataclasses
from collections.abc import Mapping

import jax

from eqtrain._base.units import in_bytes, in_seconds, with_prefix


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """What the compiler says of one training step. `plan` makes it, and `print` shows it.

    See also: `et.plan`, `et.virtual_devices`.
    """

    fits: bool
    """Whether all of `memory` together fits on a device."""
    memory: Mapping[str, int]
    """The bytes on each device. The state is `weights`, `optimizer`, `ema`, `layer_state` and
    `counters`. Beside it are `batch`, `temporaries` (activations, gradients and gathered weights)
    and `overhead` (code and padding). Without `donate=True`, there is also `initial_state`."""
    capacity: int
    """The bytes that a run can use on each device."""
    sent: Mapping[str, int] | None
    """The bytes that each device sends in a step, by kind of collective, such as `all-reduce`.
    It is `None` if the compiler refused the program."""
    flops: int
    """The operations of a step's matrix products and convolutions, over all devices together."""
    seconds: float | None
    """A lower bound on the time of a step, or `None` on hardware whose peaks are unknown."""
    compiled: jax.stages.Compiled | None
    """The program that `fit` would run, or `None` if the compiler refused it as too large."""
    _title: str
    _bottleneck: str
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        total = sum(self.memory.values())
        rows = [("Memory of a device", f"{in_bytes(total)} of {in_bytes(self.capacity)}")]
        rows += _parts(self.memory)
        if self.sent is not None:
            rows += [("Sent by a device", in_bytes(sum(self.sent.values()))), *_parts(self.sent)]
        rows.append(("Arithmetic", with_prefix(self.flops, "FLOP")))
        if self.seconds is not None:
            rows.append(("Time", f"at least {in_seconds(self.seconds)}, by {self._bottleneck}"))
        verdict = "fits" if self.fits else "does not fit"
        table = (f"{label:<24}{value}" for label, value in rows)
        return "\n".join([f"A step on {self._title}: {verdict}", *table, *self._notes])


def _parts(sizes: Mapping[str, int]) -> list[tuple[str, str]]:
    """A row for each part that has a thousandth of the whole."""
    shown = {name: size for name, size in sizes.items() if 1000 * size > sum(sizes.values())}
    return [(f"  {name.replace('_', ' ')}", in_bytes(size)) for name, size in shown.items()]
