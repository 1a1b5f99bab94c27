"""The augmentations of classification, in their order."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt8

from eqtrain._base.errors import InputError, require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain.vision.augment import mixing, regions
from eqtrain.vision.augment.edits import to_bytes
from eqtrain.vision.augment.randaugment import RandAugment
from eqtrain.vision.preprocessing import Preprocessing

_POLICY = re.compile(
    r"(?P<cutmix>_cutmix)?(?P<mixup>_mixup(_(?P<alpha>\d*\.?\d+))?)?(?(cutmix)|(?P<late>_cutmix)?)"
    r"(_randaugment_(?P<code>\d+))?"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Crop, flip, colour jitter, RandAugment, mixing, normalisation and erasing. All are optional.

    Args:
        crop_area: The least and the greatest share of an image that a random crop covers.
        flip: Whether to swap left and right, half of the time.
        jitter: The strength of `color_jitter`.
        randaugment: What to apply next.
        mixup: The alpha of mixup.
        cutmix: Whether to use CutMix. With mixup too, half of each batch gets each.
        mix_first: Whether mixing comes before colour jitter and RandAugment.
        erase: The probability of `random_erase`.
    """

    crop_area: tuple[float, float] | None = None
    flip: bool = False
    jitter: float = 0.0
    randaugment: RandAugment | None = None
    mixup: float | None = None
    cutmix: bool = False
    mix_first: bool = False
    erase: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(0, jitter=self.jitter)
        if self.crop_area is not None and not 0 < self.crop_area[0] <= self.crop_area[1] <= 1:
            raise InputError(f"crop_area is two rising shares in (0, 1], not {self.crop_area}.")
        if self.mixup is not None and not self.mixup > 0:
            raise InputError(f"Mixup's alpha must be positive, but is {self.mixup}.")
        if not 0 <= self.erase <= 1:
            raise InputError(f"erase is a probability, but is {self.erase}.")

    @staticmethod
    def parse(policy: str, **options: Any) -> "Augmentation":
        """Reads `none`, or any of `cutmix`, `mixup[_ALPHA]` and `randaugment_K`, joined by `_`.

        K is the magnitude for two layers. Above 100, its hundreds are the number of layers.

        >>> parsed = Augmentation.parse("cutmix_mixup_0.4_randaugment_415")
        >>> parsed.mixup, parsed.randaugment.layers, parsed.randaugment.magnitude
        (0.4, 4, 15)
        """
        if not (match := _POLICY.fullmatch("" if policy.lower() == "none" else f"_{policy}")):
            raise InputError(
                f"The augmentation cannot be {policy!r}. Give none, or join any of cutmix, "
                "mixup[_ALPHA] and, last, randaugment_K, as in cutmix_mixup_randaugment_405."
            )
        if match["code"]:
            code = int(match["code"])
            options["randaugment"] = RandAugment(*(divmod(code, 100) if code > 100 else (2, code)))
        alpha = float(match["alpha"] or 0.2) if match["mixup"] else None
        return Augmentation(mixup=alpha, cutmix=bool(match["cutmix"] or match["late"]), **options)

    @typechecked
    def __call__(
        self,
        image: UInt8[Array, "h w c"],
        target: Float[Array, "*target"],
        key: PRNGKeyArray,
        preprocessing: Preprocessing,
        *,
        aspect: Float[ArrayLike, ""] | None = None,
    ) -> tuple[Float[Array, "new_h new_w c"], Float[Array, "*target"]]:
        """One example's input and its target, such as a one-hot label. Use it in `per_example`.

        `aspect` is as for `random_crop`. Without a crop, `image` has the model's size already.
        """
        crop_key, flip_key, colour_key, mix_key, erase_key = jax.random.split(key, 5)
        if self.crop_area is not None:
            size, area = preprocessing.size, self.crop_area
            image = regions.random_crop(image, crop_key, size, area=area, aspect=aspect)
        if self.flip:
            image = regions.random_flip(image, flip_key)
        if self.mix_first:
            mixed, target = self._mix(image, target, mix_key)
            pixels = self._distort(to_bytes(mixed), colour_key)
        else:
            pixels, target = self._mix(self._distort(image, colour_key), target, mix_key)
        x = preprocessing.normalize(pixels)
        return regions.random_erase(x, erase_key, self.erase) if self.erase else x, target

    def _distort(self, image: UInt8[Array, "h w c"], key: PRNGKeyArray) -> UInt8[Array, "h w c"]:
        first, second = jax.random.split(key)
        if self.jitter:
            image = regions.color_jitter(image, first, self.jitter)
        return image if self.randaugment is None else self.randaugment(image, second)

    def _mix(
        self, image: UInt8[Array, "h w c"], target: Float[Array, "*target"], key: PRNGKeyArray
    ) -> tuple[Float[Array, "h w c"], Float[Array, "*target"]]:
        if self.mixup is None and not self.cutmix:
            return image.astype(jnp.float32), target
        other, other_target = mixing.partner((image, target))
        pair = image.astype(jnp.float32), other.astype(jnp.float32)
        mixtures = [mixing.mixup(*pair, key, self.mixup)] if self.mixup else []
        mixtures += [mixing.cutmix(*pair, key)] if self.cutmix else []
        mixed, share = mixtures[0]
        if len(mixtures) == 2:
            is_early = 2 * jax.lax.axis_index("batch") < jax.lax.axis_size("batch")
            mixed, share = jax.tree.map(lambda a, b: jnp.where(is_early, a, b), *mixtures)
        return mixed, share * target + (1 - share) * other_target
