"""The options of the VAE recipe."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.vae import minivae_yaml


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(kit.ModelOptions):
    """The encoder and the decoder. Each has one residual block for each width and stride."""

    encoder_widths: tuple[int, ...] = (32, 32, 32)
    """The channels of the encoder's blocks."""
    encoder_strides: tuple[int, ...] = (2, 2, 2)
    """The strides of the encoder's blocks, each 1 or 2. The latent grid is smaller than the
    image by their product."""
    decoder_widths: tuple[int, ...] = (32, 32, 32)
    """The channels of the decoder's blocks."""
    decoder_strides: tuple[int, ...] = (2, 2, 2)
    """The strides of the decoder's blocks, each 1 or 2, with the same product as the encoder's."""
    latent_channels: int = 4
    """The channels of the latent grid."""
    dropout: float = 0.0
    """The dropout rate after each convolution of a block."""

    def __post_init__(self) -> None:
        for half in ("encoder", "decoder"):
            widths, strides = getattr(self, f"{half}_widths"), getattr(self, f"{half}_strides")
            if len(widths) != len(strides) or min(widths, default=0) < 1 or set(strides) - {1, 2}:
                raise et.InputError(
                    f"--model.{half}-widths is {widths} and --model.{half}-strides is {strides}, "
                    "but each block needs one positive width and one stride of 1 or 2."
                )
        if math.prod(self.decoder_strides) != math.prod(self.encoder_strides):
            raise et.InputError(
                f"The encoder shrinks images by {self.stride}, but the decoder enlarges them by "
                f"{math.prod(self.decoder_strides)}. Give --model.encoder-strides and "
                "--model.decoder-strides equally many strides of 2."
            )
        kit.require_at_least(1, latent_channels=self.latent_channels)
        if not 0 <= self.dropout < 1:
            raise et.InputError(f"dropout must lie in [0, 1), but is {self.dropout}.")

    @property
    def stride(self) -> int:
        """The factor by which the latent grid's sides are smaller than the image's."""
        return 1 if self.builder else math.prod(self.encoder_strides)

    def require_size(self, height: int, width: int) -> None:
        """Raises unless the total stride divides both sides, and suggests the nearest sizes."""
        stride = self.stride
        if min(height, width) < 1 or height % stride or width % stride:
            nearest = (
                " ".join(str(max(1, rounded(side / stride)) * stride) for side in (height, width))
                for rounded in (math.floor, math.ceil)
            )
            raise et.InputError(
                f"The image size {height}×{width} is no multiple of the model's total stride, "
                f"{stride}. Use --image-size {' or '.join(dict.fromkeys(nearest))}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(kit.ImageTrainConfig):
    """Trains a variational autoencoder on images, by default on digits.

    Repeating the command resumes the run.

    Examples:
        eqtrain vae train
        eqtrain vae train --data photos --image-size 64 --run-dir runs/photos
    """

    recipe: ClassVar[str] = "vae"

    model: ModelConfig = ModelConfig(latent_channels=8)
    alpha: float = 0.95
    """The loss is alpha × mean squared error + (1 - alpha) × mean KL divergence."""
    kl_warmup: int = 0
    """Steps over which the KL term's weight rises from 0."""

    steps: int | str | None = 500
    run_dir: Path | None = Path("runs/vae")
    eval_every: int | str | None = 250
    batch_size: int = 64
    optimizer: et.OptimizerConfig = et.OptimizerConfig(
        name="muon",
        learning_rate=8e-3,
        schedule="wsd",
        warmup=30,
        decay_share=0.8,
        momentum=0.85,
        beta2=0.95,
        final_rate=3e-5,
        weight_decay=0.01,
    )
    loss_scale: kit.LossScaleConfig = kit.LossScaleConfig(period=100)

    _earlier_defaults: ClassVar[Mapping[str, Any]] = {
        "steps": 1200,
        "eval_every": 400,
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule": "cosine",
        "optimizer.warmup": 100,
        "optimizer.momentum": 0.9,
        "optimizer.beta2": 0.999,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.alpha <= 1:
            raise et.InputError(f"alpha must lie in [0, 1], but is {self.alpha}.")
        kit.require_at_least(0, kl_warmup=self.kl_warmup)

    @classmethod
    def translate(cls, values: Mapping[str, Any], path: Path) -> Mapping[str, Any] | None:
        """Lets `--config` read MiniVAE's YAML files."""
        return minivae_yaml.translate(values, path) if minivae_yaml.is_minivae(values) else None


PRESETS = {
    "original": Config(
        image_size=16,
        channels=1,
        model=ModelConfig(),
        alpha=0.8,
        steps=10_000,
        batch_size=512,
        log_every=10,
        eval_every=400,
        checkpoint_every=1000,
        optimizer=et.OptimizerConfig(
            learning_rate=2e-4, schedule="cosine", warmup=100, final_rate=2e-5, weight_decay=0.01
        ),
    )
}
