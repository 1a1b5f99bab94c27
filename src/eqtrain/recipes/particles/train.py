"""Training a simulator."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax

import eqtrain as et
from eqtrain.recipes.particles.case import Case
from eqtrain.recipes.particles.config import Config
from eqtrain.recipes.particles.data import (
    LEARNED_WITH,
    float_width,
    make_case,
    measure_capacity,
    open_split,
    settle,
)
from eqtrain.recipes.particles.loss import make_loss
from eqtrain.recipes.particles.model import create_model
from eqtrain.recipes.particles.neighbours import grown
from eqtrain.recipes.particles.outputs import write_rollouts
from eqtrain.recipes.particles.pictures import draw_frames
from eqtrain.recipes.particles.rollout import Roller, Rollout
from eqtrain.recipes.particles.scoring import Curves, measure, sinkhorn_divergence, summarize
from eqtrain.recipes.particles.trajectories import Pieces, Trajectory, Windows, fingerprint

_MEASURED_WINDOWS = 32


def train(config: Config, data: str | Path | None = None) -> et.Result:
    """Trains, or resumes. The folder `data` replaces `config.data`."""
    config = dataclasses.replace(config, data=data or config.data)
    config = settle(config.inherit(*(f"scene.{name}" for name in LEARNED_WITH)))
    config.make_layout()
    with float_width(config):
        result = _fit(config, make_case(config))
    config.announce(f"Simulate with: eqtrain particles rollout {config.run_dir} --save h5 gif")
    return result


def _fit(config: Config, case: Case) -> et.Result:
    length = case.features.history + 1 + max(config.pushforward.unrolls)
    windows = Windows(open_split(config.data, "train", case), length)
    loader = config.make_loader(windows)
    capacity = measure_capacity(case, windows.sample(_MEASURED_WINDOWS), config.spare_capacity)

    def make_step(needs: Mapping[str, int]) -> et.Step:
        return _on_filled_devices(config).make_step(
            make_loss(config, case, grown(capacity, needs)), loader
        )

    step = make_step({})
    state = step.init_from(
        lambda key: create_model(config, case, key=key), key=jax.random.key(config.seed)
    )
    valid = None
    if config.data is None or (config.data / "valid.h5").exists():
        valid = Validation(config, case, step, open_split(config.data, "valid", case))
    draw = valid and valid.log_pictures
    return config.fit(step, state, loader, valid=valid, pictures=draw, retry=make_step)


def _on_filled_devices(config: Config) -> Config:
    """Batches are often of one example, so by default only as many devices work as they fill."""
    if config.devices is not None or config.model_axis_size > 1 or jax.process_count() > 1:
        return config
    devices = math.gcd(config.batch_size // config.accumulate, jax.device_count())
    return dataclasses.replace(config, devices=devices)


class Validation:
    """Rolls out the first pieces of the trajectories, and reports the means of their errors."""

    def __init__(
        self, config: Config, case: Case, step: et.Step, trajectories: Sequence[Trajectory]
    ) -> None:
        self._config, self._case, options = config, case, config.rollout
        self._pieces = Pieces(trajectories, case.features.history, options.frames, options.count)
        self.fingerprint = fingerprint(self._pieces.sample())
        roller = Roller(case, self._pieces.sample(), options.batch_size)
        self._roll = functools.partial(roller, step, ema=config.use_ema)
        if "sinkhorn" in options.metrics:  # A missing extra should stop the run at its start.
            sinkhorn_divergence(case.box)

    def __call__(self, state: et.TrainState) -> dict[str, float]:
        config, writes = self._config, self._config.run_dir and jax.process_index() == 0
        folder = (config.run_dir or Path()) / "rollouts" / f"step{int(state.step):07}"
        formats = config.rollout.save if writes else ()
        curves = write_rollouts(folder, formats, self._case, self._results(state))
        return {name: float(values.mean()) for name, values in summarize(curves).items()}

    def log_pictures(self, event: et.Event) -> None:
        (picture,) = draw_frames(self._case, self._first, [len(self._first.truth) - 1])
        event.log_image("rollout", picture)

    def _results(self, state: et.TrainState) -> Iterator[tuple[Rollout, Curves]]:
        options = self._config.rollout
        for number, rollout in enumerate(self._roll(state, self._pieces)):
            if number == 0:
                self._first = rollout
            yield rollout, measure(self._case, rollout, options.metrics, options.stride)
