"""The options of the particle recipe. Velocities and accelerations are per frame."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles.lagrangebench import options as lagrangebench

Vector: TypeAlias = tuple[float, ...]
Measure: TypeAlias = Literal["mse", "mae", "e_kin", "sinkhorn"]
Format: TypeAlias = Literal["h5", "vtk", "pkl", "gif"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SceneConfig:
    """The box and the data's statistics. Each option defaults to the data's metadata.json."""

    low: Vector | None = None
    """The corner of the box with the lowest coordinates."""
    high: Vector | None = None
    """The corner of the box with the highest coordinates."""
    periodic: bool | None = None
    """Whether a particle that leaves on one side enters on the other."""
    radius: float | None = None
    """Particles nearer than this are neighbours."""
    force: Vector | None = None
    """A constant external force. It takes the place of the data's force.py."""
    force_file: str | None = None
    """The checksum of the data's force.py, if that gives the force. It is always computed."""
    velocity_mean: Vector | None = None
    """The mean velocity, for each axis."""
    velocity_std: Vector | None = None
    """The standard deviation of the velocity, for each axis."""
    acceleration_mean: Vector | None = None
    """The mean acceleration, for each axis."""
    acceleration_std: Vector | None = None
    """The standard deviation of the acceleration, for each axis."""
    spacing: float | None = None
    """The usual distance between particles. Only the kinetic energy needs it."""
    frame_time: float | None = None
    """The time between frames. Only the kinetic energy and EGNN need it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureConfig:
    """The model's input features."""

    history: int = 6
    """How many of each particle's latest positions the model sees."""
    noise: float = 3e-4
    """The standard deviation of the random walk that training adds to the velocities, at the
    newest one. The model learns to undo it."""
    isotropic: bool = False
    """Normalise all axes alike, as equivariant models need."""
    magnitudes: bool = False
    """Also give the model each particle's speeds."""

    def __post_init__(self) -> None:
        kit.require_at_least(2, history=self.history)
        kit.require_at_least(0, noise=self.noise)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(kit.ModelOptions):
    """The network."""

    name: Literal["gns", "segnn", "egnn", "painn", "linear"] = "gns"
    """The architecture."""
    depth: int = 10
    """The number of rounds of message passing."""
    width: int = 128
    """The number of hidden features."""
    mlp_layers: int = 2
    """The dense layers in each MLP of GNS."""
    embedding: int = 16
    """The size of the embedding of a particle's type, in GNS."""
    steer_by: Literal["mean", "newest"] = "mean"
    """The velocity by which SEGNN orients each particle."""
    instance_norm: bool = False
    """Whether SEGNN normalises its features over the particles after each round."""
    batch_norm: bool = False
    """Whether SEGNN instead normalises over the whole batch, and keeps averages for rollouts."""
    lmax_attributes: int = 1
    """The highest degree of the spherical harmonics that steer SEGNN's layers."""
    lmax_hidden: int = 1
    """The highest degree of SEGNN's hidden features. Up to 1 they are scalars and vectors."""
    cutoff: float = 1.5
    """The distance at which PaiNN's filters fall to zero, in units of the neighbour radius."""
    variant: Literal["eqtrain", "lagrangebench"] = "eqtrain"
    """Whose details EGNN and PaiNN follow. Imported weights need those of LagrangeBench."""

    def __post_init__(self) -> None:
        kit.require_at_least(
            1,
            depth=self.depth,
            width=self.width,
            mlp_layers=self.mlp_layers,
            embedding=self.embedding,
            lmax_attributes=self.lmax_attributes,
            lmax_hidden=self.lmax_hidden,
        )
        if self.lmax_hidden > self.lmax_attributes + 1:
            raise et.InputError(
                f"The inputs are at most vectors, so --model.lmax-hidden {self.lmax_hidden} needs "
                f"--model.lmax-attributes {self.lmax_hidden - 1} or more."
            )
        if self.instance_norm and self.batch_norm:
            raise et.InputError("Choose one of --model.instance-norm and --model.batch-norm.")
        if not 0 < self.cutoff < math.inf:
            raise et.InputError(f"--model.cutoff must be positive, but is {self.cutoff}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The weights of the squared errors."""

    acceleration: float = 1.0
    """The weight of the error in the normalised acceleration."""
    velocity: float = 0.0
    """The weight of the error in the normalised velocity."""
    position: float = 0.0
    """The weight of the error in the position, which is in the data's own units."""

    def __post_init__(self) -> None:
        kit.require_at_least(0, **vars(self))
        if not any(vars(self).values()):
            raise et.InputError("All weights of the loss are 0. Make one positive.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PushforwardConfig:
    """Training on the model's own predictions. Each batch draws one of the active stages."""

    after: tuple[int, ...] = (-1, 20_000, 300_000, 400_000)
    """For each stage, the training step after which it is active."""
    unrolls: tuple[int, ...] = (0, 1, 2, 3)
    """For each stage, how many frames the model predicts without gradients, before the frame
    that the loss is taken on."""
    weights: Vector = (18, 2, 1, 1)
    """For each stage, how likely it is to be drawn, relative to the other active stages."""

    def __post_init__(self) -> None:
        stages = list(zip(self.after, self.unrolls, self.weights, strict=False))
        if not (
            len(self.after) == len(self.unrolls) == len(self.weights)
            and all(unrolls >= 0 and weight >= 0 for _, unrolls, weight in stages)
            and any(after < 0 and weight > 0 for after, _, weight in stages)
        ):
            raise et.InputError(
                f"{self} needs equally many values in each field, no negative unrolls or "
                "weights, and a stage that is active from the start (after -1)."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutConfig:
    """Validation, which simulates pieces of the validation trajectories."""

    frames: int = 20
    """The frames to predict, or -1 for whole trajectories."""
    count: int | None = 50
    """The most pieces to simulate, or None for all."""
    batch_size: int | None = None
    """How many pieces to simulate at once. By default one for each device."""
    metrics: tuple[Measure, ...] = ("mse",)
    """What to measure. The mse is always measured."""
    stride: int = 10
    """The frames between those at which e_kin and sinkhorn are measured."""
    save: tuple[Format, ...] = ()
    """The formats in which each validation writes its rollouts, to rollouts/ in the run folder."""

    def __post_init__(self) -> None:
        kit.require_at_least(1, count=self.count, batch_size=self.batch_size, stride=self.stride)
        if self.frames < 1 and self.frames != -1:
            raise et.InputError(f"frames must be positive or -1, but is {self.frames}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FinalTestConfig:
    """A test of the best weights after training, on pieces of --rollout.frames frames."""

    split: Literal["valid", "test"] | None = None
    """The part of the data to test on. Without one there is no test."""
    count: int | None = None
    """The most pieces to simulate. By default all."""
    batch_size: int | None = None
    """How many pieces to simulate at once. By default one for each device."""
    metrics: tuple[Measure, ...] = ("mse", "mae", "e_kin")
    """What to measure. The mse is always measured."""
    stride: int = 1
    """The frames between those at which e_kin and sinkhorn are measured."""
    beyond: int = 0
    """Further frames to simulate after those, without scoring. Walls then stand still."""
    save: tuple[Format, ...] = ("h5",)
    """The formats in which the rollouts are written, to rollouts/SPLIT in the run folder."""

    def __post_init__(self) -> None:
        kit.require_at_least(1, count=self.count, batch_size=self.batch_size, stride=self.stride)
        kit.require_at_least(0, beyond=self.beyond)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.TrainConfig):
    """Trains a simulator of particles, by default of tracers in a vortex.

    Repeating the command resumes the run.

    Examples:
        eqtrain particles train
        eqtrain particles train --data dam --model.name gns --run-dir runs/dam
    """

    recipe: ClassVar[str] = "particles"
    # The data may move between resumptions, because its contents are compared instead of its path.
    free_on_resume: ClassVar[frozenset[str]] = et.TrainConfig.free_on_resume.union(
        ("data", "run_force_file", "spare_capacity", "test")
    )
    launch_only: ClassVar[frozenset[str]] = et.TrainConfig.launch_only | {"run_force_file"}

    data: Path | None = None
    """A folder with train.h5, valid.h5 and metadata.json. By default generated trajectories."""
    run_force_file: bool = False
    """Allow the data's force.py to run. It is Python, and can do whatever you can."""
    scene: SceneConfig = SceneConfig()
    features: FeatureConfig = FeatureConfig()
    model: ModelConfig = ModelConfig(depth=3, width=48)
    loss: LossConfig = LossConfig()
    pushforward: PushforwardConfig = PushforwardConfig(
        after=(-1, 2000), unrolls=(0, 1), weights=(9, 1)
    )
    rollout: RolloutConfig = RolloutConfig()
    test: FinalTestConfig = FinalTestConfig()
    float64: bool = False
    """Keep positions and their differences in float64. The network follows --precision."""
    spare_capacity: float = 0.05
    """The share of spare room that the list of neighbours starts with. It grows as needed."""

    steps: int | str | None = 2000
    run_dir: Path | None = Path("runs/particles")
    log_every: int = 500
    eval_every: int | str | None = 2000
    batch_size: int = 1
    optimizer: et.OptimizerConfig = et.OptimizerConfig(
        name="muon",
        learning_rate=2e-3,
        schedule="wsd",
        warmup=30,
        decay_share=1.0,
        momentum=0.85,
        beta2=0.95,
        decay_factor=0.02,
        clip_norm=1.0,
    )

    _earlier_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 4000,
        "optimizer.name": "adamw",
        "optimizer.schedule": "exponential",
        "optimizer.warmup": 50,
        "optimizer.momentum": 0.9,
        "optimizer.beta2": 0.999,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not -1 < self.spare_capacity < math.inf:
            raise et.InputError(f"spare_capacity must exceed -1, but is {self.spare_capacity}.")

    @classmethod
    def translate(cls, values: Mapping[str, Any], path: Path) -> Mapping[str, Any] | None:
        """Lets `--config` read LagrangeBench's YAML files."""
        return lagrangebench.translate(values, path, dataclasses.asdict(cls()))


def _published_config(model: ModelConfig, rate: float, **options: Any) -> Config:
    """The training settings that all presets share, with this model and peak learning rate."""
    return Config(
        model=model,
        pushforward=PushforwardConfig(),
        float64=True,
        steps=500_000,
        log_every=1000,
        eval_every=10_000,
        checkpoint_every=10_000,
        optimizer=et.OptimizerConfig(
            learning_rate=rate,
            schedule="exponential",
            horizon=100_000,
            final_rate=1e-6,
            weight_decay=1e-8,
        ),
        **options,
    )


_ISOTROPIC = FeatureConfig(isotropic=True)
_WITH_SPEEDS = FeatureConfig(isotropic=True, magnitudes=True)

PRESETS = {
    "original": _published_config(ModelConfig(), 5e-4),
    "segnn": _published_config(ModelConfig(name="segnn", width=64), 5e-4, features=_ISOTROPIC),
    "painn": _published_config(ModelConfig(name="painn", depth=5), 1e-4, features=_WITH_SPEEDS),
    "egnn": _published_config(
        ModelConfig(name="egnn", depth=5),
        1e-4,
        features=_WITH_SPEEDS,
        loss=LossConfig(acceleration=0, position=1),
    ),
}
