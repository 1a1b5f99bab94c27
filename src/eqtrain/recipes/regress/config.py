"""The options of the regression recipe."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated, Any, ClassVar

from tyro.conf import arg

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes import _finetuning


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentConfig:
    """RandAugment on the device. Leave out any operation that would change the target."""

    layers: int = 0
    """How many operations are applied in a row. Each is skipped one time in 11."""
    magnitude: float = 5.0
    """The strength of the operations, up to 10."""
    operations: Annotated[tuple[str, ...], arg(metavar="NAME ...")] = ()
    """The operations to draw from. By default all: flip, translate, desaturate, autocontrast,
    equalize, contrast, brightness, cutout and rotate."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(kit.BackboneTrainConfig):
    """Predicts numbers from an image: by default, the angle by which a digit was turned.

    Repeating the command resumes the run.

    Examples:
        eqtrain regress train
        eqtrain regress train --data ages.csv --target-column age --run-dir runs/a
        eqtrain regress train --data ages.csv --preset finetune --run-dir runs/b
    """

    recipe: ClassVar[str] = "regress"
    _usual_model: ClassVar[str] = "resnet8_v2"

    target_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column or array that gives each image's number, if it is not called target."""
    target_columns: Annotated[tuple[str, ...], arg(metavar="COLUMN ...")] = ()
    """The columns or arrays that give several numbers for each image. * stands for any text."""
    target_names: tuple[str, ...] | None = None
    """Which of several targets the model puts out, in order. By default all that the data has."""
    target_range: Annotated[tuple[float, float] | None, arg(metavar="LOW HIGH")] = None
    """The lowest and the highest valid target."""
    target_mean: float | tuple[float, ...] | None = None
    """Subtracted from the targets to standardise them: one value, or one for each target.
    By default their mean in training."""
    target_std: float | tuple[float, ...] | None = None
    """What the centred targets are divided by. By default their deviation in training."""
    model: kit.BackboneConfig = kit.BackboneConfig(name="auto")
    head_width: int = 256
    """The width of the head's dense layers."""
    head_dropout: float = 0.25
    """The dropout rate in the head's dense layers."""
    augment: AugmentConfig = AugmentConfig()

    steps: int | str | None = 1500
    run_dir: Path | None = Path("runs/regress")
    eval_every: int | str | None = 250
    best_metric: str | None = "rmse"
    patience: int | None = 10
    batch_size: int = 64
    optimizer: et.OptimizerConfig = et.OptimizerConfig(
        name="sgd",
        learning_rate=0.02,
        reference_batch_size=64,
        schedule="cosine",
        warmup=100,
        weight_decay=4e-5,
        no_decay=("norms",),
        clip_norm=1.0,
    )

    def __post_init__(self) -> None:
        # All scores are errors. From the name alone, `rmse/psnr` would be taken for a PSNR.
        if self.best_mode is None and "/" in str(self.best_metric):
            object.__setattr__(self, "best_mode", "min")
        super().__post_init__()
        if not all(map(math.isfinite, _values(self.target_mean))):
            raise et.InputError(f"target_mean must be finite, but is {self.target_mean}.")
        if not all(0 < std < math.inf for std in _values(self.target_std)):
            raise et.InputError(f"target_std must be positive, but is {self.target_std}.")
        if self.target_names and len(set(self.target_names)) < len(self.target_names):
            raise et.InputError(f"target_names has one twice: {self.target_names}. Name each once.")
        if self.batch_size < 2 * self.accumulate:
            raise et.InputError(
                "The head's BatchNorm needs two examples a microbatch. Raise batch_size."
            )
        kit.require_at_least(1, head_width=self.head_width)
        if not 0 <= self.head_dropout < 1:
            raise et.InputError(f"head_dropout must lie in [0, 1), but is {self.head_dropout}.")

    @property
    def target_options(self) -> dict[str, Any]:
        """The arguments of `open_images` that say where the targets are, and which are valid."""
        names = "target_column", "target_columns", "target_range"
        return {name: getattr(self, name) for name in names}


def _values(option: float | tuple[float, ...] | None) -> tuple[float, ...]:
    return () if option is None else option if isinstance(option, tuple) else (option,)


# The original's learning rate and L2 penalty are for a loss in years². Ours is in standardised
# units, and so is smaller by the variance of the ages. The preset converts both by this factor.
_AGE_VARIANCE = 16.6**2

PRESETS = {
    "finetune": Config(
        channels=3,
        model=kit.BackboneConfig(pretrained=_finetuning.USUAL_BACKBONE),
        steps="10ep",
        eval_every="1ep",
        batch_size=32,
        optimizer=_finetuning.OPTIMIZER,
    ),
    "original": Config(
        target_column="Patient Age",
        target_range=(0, 120),
        read=kit.ReadConfig(
            image_column="Image Index", group_column="Patient ID", skip_bad_rows=True
        ),
        image_size=256,
        channels=3,
        model=kit.BackboneConfig(
            name="resnet34_v2", mean=(126.52482573 / 255,), std=(42.48881573 / 255,)
        ),
        augment=AugmentConfig(layers=3),
        steps="1000ep",
        eval_every=500,
        patience=100,
        batch_size=188,
        seed=42,
        optimizer=dataclasses.replace(
            Config.optimizer,
            learning_rate=1e-4 * _AGE_VARIANCE,
            weight_decay=4e-5 / _AGE_VARIANCE,
            reference_batch_size=256,
            warmup="5ep",
        ),
    ),
}
