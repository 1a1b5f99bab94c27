"""Where the time of a run goes."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal, TypeAlias, get_args

Activity: TypeAlias = Literal["compiling", "validating", "saving", "waiting_for_data"]


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self.work = dict.fromkeys(("steps", "examples", "flops"), 0)
        self._start = time.perf_counter()
        self._lap = 0.0, dict(self.work)

    @contextlib.contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - start

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    @property
    def training(self) -> float:
        """The seconds spent on steps, and on waiting for their data."""
        aside = self.seconds["compiling"] + self.seconds["validating"] + self.seconds["saving"]
        return max(self.elapsed - aside, 1e-9)

    def count(self, steps: int, examples: int, flops: int) -> None:
        """Adds so many steps, each of which has these examples and floating-point operations."""
        self.work["steps"] += steps
        self.work["examples"] += steps * examples
        self.work["flops"] += steps * flops

    def lap(self) -> tuple[float, dict[str, int]]:
        """The seconds of training since the last lap, and the work that was done in them."""
        start, earlier = self._lap
        self._lap = self.training, dict(self.work)
        return max(self._lap[0] - start, 1e-9), {k: x - earlier[k] for k, x in self.work.items()}

    def __str__(self) -> str:
        parts = (f"{name.replace('_', ' ')} {total:.1f} s" for name, total in self.seconds.items())
        speed = self.work["examples"] / self.training
        return f"{self.elapsed:.1f} s ({', '.join(parts)}), {speed:,.0f} examples/s"
