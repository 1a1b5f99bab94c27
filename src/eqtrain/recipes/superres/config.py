"""The options of the super-resolution recipe."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from tyro.conf import arg

import eqtrain as et
from eqtrain import kit


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(kit.ModelOptions):
    """The backbone, its tail and the heat field."""

    backbone: Literal["edsr", "rdn"] = "edsr"
    """EDSR-baseline, or the Residual Dense Network."""
    width: int = 64
    """The backbone's channels."""
    depth: int = 16
    """The number of the backbone's residual or dense blocks."""
    dense_layers: int = 8
    """The number of convolutions in each dense block of RDN."""
    growth: int = 64
    """The channels that each convolution in a dense block adds."""
    tail: Literal["air", "plus", "pro"] = "air"
    """What follows the backbone: nothing (air), ConvNeXt blocks (plus), or SwinIR (pro)."""
    convnext_widths: tuple[int, ...] = (64,) * 6 + (96,) * 7 + (128,) * 3
    """The channels of each ConvNeXt block, for the plus tail."""
    swin_width: int = 180
    """The channels inside SwinIR, for the pro tail."""
    swin_depths: tuple[int, ...] = (7, 6)
    """The number of blocks in each of SwinIR's groups."""
    swin_heads: int = 6
    """The number of SwinIR's attention heads."""
    swin_window: int = 8
    """The side of SwinIR's attention windows, which must be even."""
    swin_mlp_ratio: int = 2
    """How many times wider SwinIR's MLPs are than their input."""
    swin_outputs: int = 64
    """The channels that SwinIR puts out."""
    drop_path: float = 0.1
    """The rate of stochastic depth in SwinIR's last block. It rises from 0 in the first."""
    components: int | None = None
    """The number of sines in each pixel's field. By default 32 for air, and otherwise 512."""
    max_frequency: float = 16.0
    """The largest initial frequency, in half turns per source pixel."""
    initial_amplitude: float = 1.0
    """Scales the initial weights that give the sines' amplitudes."""
    initial_diffusivity: float = math.sqrt(math.log(4)) / (2 * math.pi**2)
    """The initial value of Thera's k, which is learned. The larger it is, the sooner high
    frequencies fade at small magnifications."""
    add_mean: bool = True
    """Add the mean colour to the output, so that the field must learn to take it away again.
    The published weights depend on this."""

    def __post_init__(self) -> None:
        others = "builder", "backbone", "tail", "drop_path", "initial_diffusivity", "add_mean"
        for name, value in vars(self).items():
            if name not in others and value is not None:
                smallest = min(value, default=0) if isinstance(value, tuple) else value
                if not smallest > 0:
                    raise et.InputError(f"{name} must be positive, but is {value}.")
        kit.require_at_least(0, initial_diffusivity=self.initial_diffusivity)
        if self.swin_window % 2:
            raise et.InputError(f"swin_window must be even, but is {self.swin_window}.")
        if not 0 <= self.drop_path < 1:
            raise et.InputError(f"drop_path must lie in [0, 1), but is {self.drop_path}.")

    @property
    def num_components(self) -> int:
        return self.components or (32 if self.tail == "air" else 512)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchConfig:
    """How an example is drawn from an image."""

    size: int = 48
    """The side of the source patch."""
    scales: Annotated[tuple[float, float], arg(metavar="LOW HIGH")] = (1.2, 4.0)
    """The least and the greatest magnification. A small image limits them to what fits."""
    shrink_probability: float = 0.5
    """The probability that the target is itself shrunk from a larger crop."""
    max_shrink: float = 2.0
    """The greatest factor by which the target is shrunk."""
    samples: int | None = None
    """How many target pixels the loss sees. By default as many as the source patch has."""

    def __post_init__(self) -> None:
        if self.size < 1 or (self.samples is not None and self.samples < 1):
            raise et.InputError(
                f"--patch.size is {self.size} and --patch.samples is {self.samples}, but both "
                "must be positive."
            )
        if not (1 <= self.scales[0] <= self.scales[1] and self.max_shrink >= 1):
            raise et.InputError(
                f"--patch.scales is {self.scales} and --patch.max-shrink is {self.max_shrink}. "
                "Give the smaller scale first, and make each at least 1."
            )
        if not 0 <= self.shrink_probability <= 1:
            raise et.InputError(
                f"shrink_probability must lie in [0, 1], but is {self.shrink_probability}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(kit.SplitTrainConfig):
    """Trains a model that enlarges images by any factor.

    Repeating the command resumes the run.

    Examples:
        eqtrain superres train
        eqtrain superres train --data photos --model.tail plus --run-dir runs/plus
    """

    recipe: ClassVar[str] = "superres"
    # The data may move between resumptions, because its contents are compared instead of its path.
    free_on_resume: ClassVar[frozenset[str]] = et.TrainConfig.free_on_resume.union(
        ("data", "valid_data", "cache_megabytes")
    )

    data: Path | None = None
    """A folder of images, or a packed store. By default scikit-image's photographs."""
    valid_data: Path | None = None
    """The validation images. By default the data's own, or a part of it."""
    valid_patches: int = 256
    """The number of validation patches, which are the same each time."""
    cache_megabytes: int = 1024
    """The memory for keeping decoded images."""
    patch: PatchConfig = PatchConfig(size=24)
    model: ModelConfig = ModelConfig(
        width=32, depth=4, max_frequency=2.0, initial_amplitude=0.01, add_mean=False
    )
    loss: Literal["mae", "mse"] = "mae"
    """The error of a pixel: absolute (mae) or squared (mse)."""
    tv_weight: float = 1e-4
    """The weight of the field's total variation, which keeps it smooth at large scales."""

    steps: int | str | None = 3000
    run_dir: Path | None = Path("runs/superres")
    eval_every: int | str | None = 1000
    best_metric: str | None = "psnr"
    batch_size: int = 8
    optimizer: et.OptimizerConfig = et.OptimizerConfig(
        learning_rate=2e-3, schedule="cosine", warmup=50, clip_norm=10.0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        kit.require_at_least(1, valid_patches=self.valid_patches)
        kit.require_at_least(0, cache_megabytes=self.cache_megabytes, tv_weight=self.tv_weight)


PRESETS = {
    "original": Config(
        patch=PatchConfig(),
        model=ModelConfig(tail="pro"),
        steps=5_000_000,
        batch_size=16,
        seed=42,
        log_every=1000,
        eval_every=1000,
        checkpoint_every=100_000,
        optimizer=et.OptimizerConfig(
            learning_rate=1e-4, schedule="cosine", weight_decay=1e-4, clip_norm=10.0
        ),
    )
}
