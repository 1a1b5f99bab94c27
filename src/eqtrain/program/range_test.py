"""`--find-rate`: the loss while the learning rate rises (Smith, 2017). Nothing is kept."""

import dataclasses

import numpy as np
from jaxtyping import Float

from eqtrain._base.errors import InputError
from eqtrain.program.optimizer import OptimizerConfig
from eqtrain.run.config import FitConfig
from eqtrain.run.events import Event
from eqtrain.run.fit import fit
from eqtrain.run.phases import Stage
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState

_LOWEST, _HIGHEST, _STEPS, _SMOOTHED = 1e-6, 10.0, 140, 9
_ROWS, _STEPS_IN_A_COLUMN = 12, 2


def rising(optimizer: OptimizerConfig) -> OptimizerConfig:
    return dataclasses.replace(
        optimizer,
        learning_rate=_LOWEST,
        reference_batch_size=None,
        schedule="exponential",
        warmup=0,
        horizon=_STEPS,
        final_rate=0.0,
        decay_factor=_HIGHEST / _LOWEST,
    )


def print_rate(stage: Stage, state: TrainState, config: FitConfig, *, scale: float) -> None:
    """`scale` turns the rate of a step into the value of the flag."""
    losses: list[float] = []

    def watch(event: Event) -> None:
        # Later steps may be skipped as non-finite, and the rate then stays.
        share = np.max(np.asarray(event.metrics.get("learning_rate", 0))) / _rate_at(len(losses))
        if len(losses) < _SMOOTHED and not 0.2 < share < 1.2:
            raise InputError(
                "find_rate needs a step from the configuration's make_step, with its optimiser."
            )
        losses.append(float(event.metrics["loss"]))
        if _has_diverged(np.array(losses)):
            event.stop("diverged")

    start = {"init_weights": config.init_weights, "init_only": config.init_only}
    trial = FitConfig(_STEPS, quiet=True, max_nonfinite=None, **start)
    fit(stage.step, state, stage.batches, trial, callbacks=[watch], retry=stage.retry)
    curve = _smoothed(np.array(losses))
    if not len(curve) or curve.argmin() < _SMOOTHED:
        raise InputError("The loss did not fall at any rate. Check the model and the data.")
    lowest = scale * _rate_at(int(curve.argmin()))
    advice = (
        f"The loss is lowest at {lowest:.1g}, where training is about to diverge.\n"
        f"Try a tenth of that: --optimizer.learning-rate {lowest / 10:.1g}"
    )
    # Weights that start at 0 before a norm, for one, learn as much at the tiniest rate as at any.
    if len(curve) - curve.argmin() > _STEPS // 2:
        advice = (
            f"The loss is lowest at {lowest:.1g}, thousands of times below where it diverges.\n"
            "So this suggests no rate. Compare short runs instead."
        )
    if processes.is_first():
        print(*_drawn(curve, scale), advice, sep="\n")


def _rate_at(step: int) -> float:
    return _LOWEST * (_HIGHEST / _LOWEST) ** (step / _STEPS)


def _has_diverged(losses: Float[np.ndarray, " steps"]) -> bool:
    """Whether the latest losses all lie well above the first ones."""
    first, latest = losses[: 2 * _SMOOTHED], losses[2 * _SMOOTHED :][-5:]
    limit = first.max() + 2 * (first.max() - np.nanmin(losses, initial=np.inf))
    return len(latest) == 5 and not (latest <= limit).any()


def _smoothed(losses: Float[np.ndarray, " steps"]) -> Float[np.ndarray, " finite"]:
    """The running mean, centred so that it does not lag."""
    finite = losses[: np.isfinite(np.append(losses, np.nan)).argmin()]
    starts = (np.arange(len(finite)) - _SMOOTHED // 2).clip(0)
    return np.array([finite[x : n + 1 + _SMOOTHED // 2].mean() for n, x in enumerate(starts)])


def _drawn(curve: Float[np.ndarray, " steps"], scale: float) -> list[str]:
    """The curve as lines of text. What lies far above its start is cut off."""
    low, start = curve.min(), curve[: curve.argmin()].max()
    levels = np.linspace(start + 0.2 * (start - low), low, _ROWS)
    rows = np.abs(curve[::_STEPS_IN_A_COLUMN, None] - levels).argmin(1)
    lines = [
        f"{level:8.3g} |{''.join('*' if row == number else ' ' for row in rows)}".rstrip()
        for number, level in enumerate(levels)
    ]
    ticks = (f"{scale * _rate_at(x * _STEPS_IN_A_COLUMN):<10.0e}" for x in range(0, len(rows), 10))
    return ["    loss", *lines, f"{'':9}+{'-' * len(rows)}", f"{'rate':>8}  {''.join(ticks)}"]
