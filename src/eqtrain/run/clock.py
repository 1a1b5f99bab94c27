"""Where the time of a run goes."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal, TypeAlias, get_args

Activity: TypeAlias = Literal["compiling", "validating", "saving", "waiting_for_data"]


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self.examples = 0
        self._start = time.perf_counter()
        self._lap = 0.0, 0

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

    def lap(self) -> tuple[float, dict[str, float]]:
        """The seconds of training since the last lap, and a row with their speed.

        The row also has the seconds spent on each activity so far.
        """
        start, examples = self._lap
        self._lap = self.training, self.examples
        seconds = max(self._lap[0] - start, 1e-9)
        spent = {f"seconds_{activity}": total for activity, total in self.seconds.items()}
        return seconds, {"examples_per_second": (self.examples - examples) / seconds, **spent}

    def __str__(self) -> str:
        parts = (f"{name.replace('_', ' ')} {total:.1f} s" for name, total in self.seconds.items())
        speed = self.examples / self.training
        return f"{self.elapsed:.1f} s ({', '.join(parts)}), {speed:,.0f} examples/s"
