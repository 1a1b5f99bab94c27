"""Training a simulator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from eqtrain.recipes.particles.job import rollout_hint
from eqtrain.recipes.particles.loss import make_loss
from eqtrain.recipes.particles.metrics import (
    Curves,
    measure,
    sinkhorn_divergence,
    summarize,
    tabulate,
)
from eqtrain.recipes.particles.model import create_with_state, warn_of_unused_options
from eqtrain.recipes.particles.neighbours import grow_capacity
from eqtrain.recipes.particles.outputs import (
    reserving,
    set_rollouts_aside,
    write_rollouts,
    write_summary,
)
from eqtrain.recipes.particles.pictures import draw_frames
from eqtrain.recipes.particles.rollout import Rollout, RolloutRunner
from eqtrain.recipes.particles.trajectories import (
    Pieces,
    Trajectory,
    Windows,
    digest_of,
    fingerprint,
)

_MEASURED_WINDOWS = 32


def train(
    config: Config, data: str | Path | None = None, *, model: Callable[..., Any] | None = None
) -> et.Result:
    """Trains a simulator, or resumes its run. The folder `data` replaces `config.data`.

    `model` builds a network of your own, as the recipe's page describes.
    """
    if data is not None:
        config = dataclasses.replace(config, data=data)
    scene = (f"scene.{name}" for name in LEARNED_WITH)
    config = complete_config(config.with_model(model).inherit("model", "features", *scene))
    warn_of_unused_options(config.model)
    # Making the layout connects the processes, if there are several. That must happen before
    # anything uses a device, as measuring the capacity does.
    config.make_layout()
    with x64_if_requested(config):
        result = _fit(config, make_case(config))
    config.announce(rollout_hint(config))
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
        lambda key: create_with_state(config, case, key=key), key=jax.random.key(config.seed)
    )
    valid = None
    if config.data is None or (config.data / "valid.h5").exists():
        valid = Validation(config, case, step, open_split(config.data, "valid", case))
    test = config.test.split and FinalTest(config, case, config.test.split)
    result = config.fit(
        step, state, loader, valid=valid, pictures=valid and valid.log_pictures, retry=make_step
    )
    if test and result.stopped != "stop_at":
        test(step, result)
    return result


def _limit_devices_to_batch(config: Config) -> Config:
    """Unless the user chose a layout, uses only as many devices as divide a microbatch evenly.

    Batches here often hold a single example, which cannot be split over several devices.
    """
    is_chosen = config.devices or config.fsdp_within or config.model_axis_size > 1
    if is_chosen or jax.process_count() > 1:
        return config
    devices = math.gcd(config.batch_size // config.accumulate, config.make_layout().batch_shards)
    return config.settle(devices=devices)


class Validation:
    """Rolls out the first pieces of the validation trajectories, and reports their mean errors."""

    def __init__(
        self, config: Config, case: Case, step: et.Step, trajectories: Sequence[Trajectory]
    ) -> None:
        self._config, self._case, options = config, case, config.rollout
        self._pieces = Pieces(trajectories, case.features.history, options.frames, options.count)
        self.fingerprint = fingerprint(self._pieces.sample())
        self.contents_digest = digest_of(trajectories)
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


class FinalTest:
    """Rolls out a split with a finished run's best weights, as the command `rollout` would.

    It is made before training, so that a missing file or extra stops the run at its start.
    """

    def __init__(self, config: Config, case: Case, split: str) -> None:
        self._config, self._case, self._split = config, case, split
        if config.data is not None and not (path := config.data / f"{split}.h5").exists():
            raise et.InputError(
                f"There is no {path} to test on. Add it, or give --test.split None."
            )
        trajectories, frames = open_split(config.data, split, case), config.rollout.frames
        self._pieces = Pieces(trajectories, case.features.history, frames, config.test.count)
        if "sinkhorn" in config.test.metrics:
            sinkhorn_divergence(case.box)

    def __call__(self, step: et.Step, result: et.Result) -> None:
        config, case, options = self._config, self._case, self._config.test
        state = result.best_state or result.state
        runner = RolloutRunner(case, self._pieces.sample(), options.batch_size)
        rollouts = runner(step, state, self._pieces, beyond=options.beyond, ema=config.use_ema)
        results = ((x, measure(case, x, options.metrics, options.stride)) for x in rollouts)
        folder = (config.run_dir or Path()) / "rollouts" / self._split
        is_first = jax.process_index() == 0
        if is_first and config.run_dir is not None:
            with reserving(folder):
                set_rollouts_aside(folder)
                means = summarize(write_rollouts(folder, options.save, case, results))
                write_summary(folder, means)
        else:
            means = summarize(write_rollouts(folder, (), case, results))
        if is_first and not config.quiet:
            print(f"The weights of step {int(state.step)} on the {self._split} split:", end=" ")
            print(tabulate(means))
