"""The options of the classification recipe."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, ClassVar

from tyro.conf import arg

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes import _finetuning


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentConfig:
    """Random changes to the training images. They run on the device."""

    policy: str = "none"
    """Any of cutmix, mixup[_ALPHA] and autoaugment or randaugment_K, joined by _. For example,
    K = 405 means four layers of magnitude 5."""
    crop_area: Annotated[tuple[float, float] | None, arg(metavar="LOW HIGH")] = None
    """Train on random crops that cover between these shares of an image, such as 0.08 1."""
    canvas: int | None = None
    """The side to which images are resized before the device crops them. By default the images'
    own size, up to 1.5 times the model's."""
    flip: bool = False
    """Swap left and right, half of the time."""
    jitter: float = 0.0
    """Scale brightness, contrast and saturation by up to 1 ± this."""
    erase: float = 0.0
    """The probability that a random box is filled with noise."""
    mix_first: bool = False
    """Mix images before RandAugment, rather than after it."""

    def __post_init__(self) -> None:
        kit.require_at_least(1, canvas=self.canvas)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(kit.BackboneTrainConfig):
    """Trains an image classifier, by default on digits.

    Repeating the command resumes the run.

    Examples:
        eqtrain classify train
        eqtrain classify train --data photos --model.name resnet18 --run-dir runs/a
        eqtrain classify train --data photos --preset finetune --run-dir runs/b
    """

    recipe: ClassVar[str] = "classify"

    label_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column or array that gives each image's class, if it is not called label or class."""
    label_columns: Annotated[tuple[str, ...], arg(metavar="COLUMN ...")] = ()
    """One-hot columns, of which one marks each image's class. * stands for any text."""
    tag_columns: Annotated[tuple[str, ...], arg(metavar="COLUMN ...")] = ()
    """For several labels an image: one column that lists them, or a column of 0 and 1 for each."""
    tag_separator: str | None = None
    """What stands between the tags in a cell. By default "|", ";" or ",", whichever does."""
    true_values: tuple[str, ...] = ()
    """The values that mark a tag in its column, such as 1 and -1. All others mean no."""
    multilabel: bool = False
    """Answer yes or no to each class, and not with one of them. Data with tags turns this on."""
    classes: Annotated[tuple[str, ...] | None, arg(metavar="NAME ...")] = None
    """The names of the model's outputs. By default the data's classes, which must be among them."""
    balance: bool = False
    """Draw the training images so that every class comes equally often."""
    model: kit.BackboneConfig = kit.BackboneConfig(name="auto")
    augment: AugmentConfig = AugmentConfig()
    label_smoothing: float = 0.1
    """The share of each target that is spread evenly over all classes."""

    steps: int | str | None = 3000
    run_dir: Path | None = Path("runs/classify")
    best_metric: str | None = "top1"
    batch_size: int = 64
    optimizer: et.OptimizerConfig = et.OptimizerConfig(
        learning_rate=3e-3,
        reference_batch_size=64,
        schedule="cosine",
        warmup=100,
        final_rate=1e-5,
        weight_decay=0.05,
        no_decay=("norms", "biases"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.label_smoothing < 1:
            raise et.InputError(
                f"label_smoothing must lie in [0, 1), but is {self.label_smoothing}."
            )
        if self.classes is not None and len(set(self.classes)) < len(self.classes):
            raise et.InputError(f"classes names one twice: {self.classes}. Name each once.")

    @property
    def label_options(self) -> dict[str, Any]:
        """The arguments of `open_images` that say where the labels or tags are."""
        names = "label_column", "label_columns", "tag_columns", "tag_separator", "true_values"
        return {name: getattr(self, name) for name in names}


PRESETS = {
    "finetune": Config(
        channels=3,
        model=kit.BackboneConfig(pretrained=_finetuning.USUAL_BACKBONE),
        augment=AugmentConfig(crop_area=(0.35, 1.0), flip=True),
        steps="10ep",
        eval_every="1ep",
        batch_size=32,
        optimizer=_finetuning.OPTIMIZER,
    ),
    "original": Config(
        image_size=224,
        channels=3,
        model=kit.BackboneConfig(
            name="vit_b_patch16",
            mean=(0.485, 0.456, 0.406),
            std=(0.229, 0.224, 0.225),
            crop="crop_resize",
        ),
        augment=AugmentConfig(
            policy="cutmix_mixup_randaugment_405", crop_area=(0.08, 1.0), flip=True
        ),
        steps="300ep",
        eval_every="5ep",
        checkpoint_every="10ep",
        batch_size=32,
        seed=42,
        precision="bf16",
        optimizer=et.OptimizerConfig(
            learning_rate=5e-4,
            reference_batch_size=512,
            schedule="cosine",
            warmup="5ep",
            final_rate=1e-5,
            weight_decay=1e-4,
        ),
    ),
}
