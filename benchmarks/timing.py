"""Timing contenders in turns, so that a busy machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import jax


def race(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, list[float]]:
    """Each contender's seconds in each round. A first round, which compiles, is left out."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            time.sleep(0.25)  # XLA frees the memory of the turn before in the background.
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def report(title: str, seconds: Mapping[str, list[float]], steps: int) -> None:
    """Prints the time per step, and its ratio to the first contender's with the rounds' range."""
    print(title)
    baseline = next(iter(seconds.values()))
    for name, times in seconds.items():
        ratios = [own / base for own, base in zip(times, baseline, strict=True)]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        milliseconds = 1000 * statistics.median(times) / steps
        print(f"  {name:24}{milliseconds:10.2f} ms {statistics.median(ratios):6.2f}× {spread}")
