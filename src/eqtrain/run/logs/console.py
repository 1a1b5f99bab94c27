"""A progress bar on a terminal, plain lines elsewhere, and the same lines in `log.txt`."""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

from eqtrain._base.units import in_bytes, with_prefix
from eqtrain.run.logs.columns import numbered_parts
from eqtrain.run.pictures import Pixels
from eqtrain.store.folder import RunFolder

_LEAST_CELLS = 10


class _Bar(tqdm):
    monitor_interval = 0  # Its monitor thread would outlive the run.

    @property
    def format_dict(self) -> dict[str, Any]:
        """Metrics that would squeeze the bar are left out, the last ones first."""
        values: Any = super().format_dict
        metrics, room = (values["postfix"] or "").split("  "), values["ncols"] or math.inf
        unfitted = values | {"ncols": None, "bar_format": "{l_bar}{r_bar}"}
        while metrics:
            line = self.format_meter(**unfitted | {"postfix": "  ".join(metrics)})
            if len(line) + _LEAST_CELLS <= room:
                break
            metrics.pop()
        return values | {"postfix": "  ".join(metrics)}


class Console:
    """Prints on standard error, and writes the same to the run's log, even if it is quiet."""

    def __init__(self, folder: RunFolder | None, *, steps: int | None, quiet: bool) -> None:
        self._folder = folder
        self._steps = steps
        self._quiet = quiet
        self._bar: _Bar | None = None
        self._speed = ""
        self._waiting: list[str] = []

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        if not self._quiet and sys.stderr.isatty():
            start = resumed_step or 0
            self._bar = _Bar(total=self._steps, initial=start, unit="step", dynamic_ncols=True)

    def tick(self, step: int) -> None:
        self._print()
        if self._bar is not None:
            with _ignoring_a_lost_terminal():
                self._bar.update(step - self._bar.n)

    def say(self, message: str, *, even_if_quiet: bool = False) -> None:
        self.record(message)
        if even_if_quiet or not self._quiet:
            self._print(message)

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        if split == "speed":
            self._speed = _describe_speed(values)
            return
        shown = _describe_row(values)
        position = f"step {step}" + (f"/{self._steps}" if self._steps else "")
        line = f"{position}  {split}  {shown}{self._speed if split == 'train' else ''}"
        if split == "train" and self._bar is not None:
            self._bar.set_postfix_str(shown + self._speed, refresh=False)
            self.record(line)
        elif self._bar is None and step > 0 and not self._quiet:
            # A validation is logged before the training row of its step, but reads better after.
            self.record(line)
            self._waiting.insert(0 if split == "train" else len(self._waiting), line)
            if split == "train":
                self._print()
        else:
            self.say(line)

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        pass

    def close(self) -> None:
        self._print()
        if self._bar is not None:
            with _ignoring_a_lost_terminal():
                self._bar.close()

    def record(self, message: str) -> None:
        """Writes to the run's log without printing."""
        if self._folder is not None:
            line = f"{message}\n".encode(errors="backslashreplace")
            self._folder.append(self._folder.log_file, line)

    def _print(self, *lines: str) -> None:
        """Prints the lines that were waiting, and then these."""
        waiting, self._waiting = self._waiting, []
        for line in (*waiting, *lines):
            with _ignoring_a_lost_terminal():
                _Bar.write(line, file=sys.stderr)


@contextlib.contextmanager
def above_the_bar() -> Iterator[None]:
    """Lets other code print without tearing a progress bar."""
    with _ignoring_a_lost_terminal(), _Bar.external_write_mode(file=sys.stderr):
        yield


def _ignoring_a_lost_terminal() -> contextlib.suppress:
    """Ctrl-C also kills a `| tee`, and a hang-up closes the terminal. The run must still save."""
    return contextlib.suppress(OSError)


def _describe_speed(speed: Mapping[str, float]) -> str:
    text = ""
    for name, value in speed.items():
        if name == "flops_per_second":
            text += f"  {with_prefix(value, 'FLOP/s')}"
        elif name == "utilization":
            text += f" ({value:.0%} of the peak)"
        elif name == "peak_memory_bytes":
            text += f"  memory {in_bytes(value)}"
        elif name.endswith("_per_second"):
            text += f"  {value:,.0f} {name.removesuffix('_per_second')}/s"
    return text


def _describe_row(values: Mapping[str, float]) -> str:
    """The metrics. Those of an ensemble's members are shown as a range beside their mean."""
    members = numbered_parts(values)
    folded = {part for name, parts in members.items() for part in parts if "skipped" not in name}
    words = []
    for name, value in values.items():
        if name not in folded and _is_worth_showing(name, value):
            parts = [values[part] for part in members.get(name, ()) if part in folded]
            spread = f" ({np.min(parts):.4g} to {np.max(parts):.4g})" if parts else ""
            words.append(f"{name} {value:.4g}{spread}")
    return "  ".join(words)


def _is_worth_showing(name: str, value: float) -> bool:
    if "skipped" in name.split("/"):
        return value > 0
    return name != "epoch" and not name.startswith(("grad_norm/", "weight_norm/"))
