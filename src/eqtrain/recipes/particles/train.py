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
    complete_config,
    make_case,
    measure_capacity,
    open_split,
    x64_if_requested,
)
from eqtrain.recipes.particles.loss import make_loss
from eqtrain.recipes.particles.model import create_model
from eqtrain.recipes.particles.neighbours import grow_capacity
from eqtrain.recipes.particles.outputs import write_rollouts
from eqtrain.recipes.particles.pictures import draw_frames
from eqtrain.recipes.particles.rollout import Rollout, RolloutRunner
from eqtrain.recipes.particles.scoring import Curves, measure, sinkhorn_divergence, summarize
from eqtrain.recipes.particles.trajectories import Pieces, Trajectory, Windows, fingerprint

_MEASURED_WINDOWS = 32


def train(config: Config, data: str | Path | None = None) -> et.Result:
    """Trains a simulator, or resumes its run. The folder `data` replaces `config.data`."""
    if data is not None:
        config = dataclasses.replace(config, data=data)
    scene = (f"scene.{name}" for name in LEARNED_WITH)
    config = complete_config(config.inherit("model", "features", *scene, but=("features.noise",)))
    # Making the layout connects the processes, if there are several. That must happen before
    # anything uses a device, as measuring the capacity does.
    config.make_layout()
    with x64_if_requested(config):
        result = _fit(config, make_case(config))
    config.announce(f"Simulate with: eqtrain particles rollout {config.run_dir} --save h5 gif")
    return result


def _fit(config: Config, case: Case) -> et.Result:
    # A window holds the history, the frames that pushforward may unroll, and the target.
    length = case.features.history + 1 + max(config.pushforward.unrolls)
    windows = Windows(open_split(config.data, "train", case), length)
    loader = config.make_loader(windows)
    capacity = measure_capacity(case, windows.sample(_MEASURED_WINDOWS), config.spare_capacity)

    def make_step(needs: Mapping[str, int]) -> et.Step:
        """The training step, with room for `needs`. `fit` calls this again after an overflow."""
        return _limit_devices_to_batch(config).make_step(
            make_loss(config, case, grow_capacity(capacity, needs)), loader
        )

    step = make_step({})
    state = step.init_from(
        lambda key: create_model(config, case, key=key), key=jax.random.key(config.seed)
    )
    valid = None
    if config.data is None or (config.data / "valid.h5").exists():
        valid = Validation(config, case, step, open_split(config.data, "valid", case))
    return config.fit(
        step, state, loader, valid=valid, pictures=valid and valid.log_pictures, retry=make_step
    )


def _limit_devices_to_batch(config: Config) -> Config:
    """Unless the user chose a layout, uses only as many devices as divide a microbatch evenly.

    Batches here often hold a single example, which cannot be split over several devices.
    """
    is_chosen = config.devices or config.fsdp_within or config.model_axis_size > 1
    if is_chosen or jax.process_count() > 1:
        return config
    devices = math.gcd(config.batch_size // config.accumulate, config.make_layout().batch_shards)
    return dataclasses.replace(config, devices=devices)


class Validation:
    """Rolls out the first pieces of the validation trajectories, and reports their mean errors."""

    def __init__(
        self, config: Config, case: Case, step: et.Step, trajectories: Sequence[Trajectory]
    ) -> None:
        self._config, self._case, options = config, case, config.rollout
        self._pieces = Pieces(trajectories, case.features.history, options.frames, options.count)
        self.fingerprint = fingerprint(self._pieces.sample())
        runner = RolloutRunner(case, self._pieces.sample(), options.batch_size)
        self._roll = functools.partial(runner, step, ema=config.use_ema)
        if "sinkhorn" in options.metrics:  # A missing extra should stop the run at its start.
            sinkhorn_divergence(case.box)

    def __call__(self, state: et.TrainState) -> dict[str, float]:
        config = self._config
        folder = (config.run_dir or Path()) / "rollouts" / f"step{int(state.step):07}"
        formats = config.rollout.save if config.run_dir and jax.process_index() == 0 else ()
        curves = write_rollouts(folder, formats, self._case, self._results(state))
        return {name: float(values.mean()) for name, values in summarize(curves).items()}

    def log_pictures(self, event: et.Event) -> None:
        """Draws the last frame of the first rollout of the latest validation."""
        (picture,) = draw_frames(
            self._case, self._first_rollout, [len(self._first_rollout.truth) - 1]
        )
        event.log_image("rollout", picture)

    def _results(self, state: et.TrainState) -> Iterator[tuple[Rollout, Curves]]:
        options = self._config.rollout
        for number, rollout in enumerate(self._roll(state, self._pieces)):
            if number == 0:
                self._first_rollout = rollout
            yield rollout, measure(self._case, rollout, options.metrics, options.stride)
