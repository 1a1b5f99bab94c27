"""The augmentations for image classification, combined in their usual order."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt8

from eqtrain._base.errors import InputError, require_at_least, warn
from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.augment import mixing, regions
from eqtrain.vision.augment.autoaugment import autoaugment
from eqtrain.vision.augment.edits import to_bytes
from eqtrain.vision.augment.randaugment import RandAugment
from eqtrain.vision.preprocessing import Preprocessing

# Matches a policy with `_` put in front. `cutmix` may stand before `mixup` or after it (the group
# `late`), but not in both places.
_POLICY = re.compile(
    r"(?P<cutmix>_cutmix)?(?P<mixup>_mixup(_(?P<alpha>\d*\.?\d+))?)?(?(cutmix)|(?P<late>_cutmix)?)"
    r"(_randaugment_(?P<code>\d+)|(?P<auto>_autoaugment))?"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Crop, flip, colour jitter, RandAugment, mixing, normalisation and erasing, in that order.

    Call it inside the loss, so that it runs on the devices and draws from the step's key. All but
    the normalisation are optional, and are off by default.

    Args:
        crop_area: The least and the greatest share of an image that a random crop covers.
        flip: Whether to swap left and right, half of the time.
        jitter: The strength of `color_jitter`.
        randaugment: The `RandAugment` to apply after the colour jitter.
        autoaugment: Whether to apply AutoAugment's policy for ImageNet in its place.
        mixup: The alpha of mixup, or `None` for no mixup.
        cutmix: Whether to use CutMix. If mixup is on too, the first half of each batch gets mixup
            and the second half CutMix.
        mix_first: Whether mixing comes before colour jitter and RandAugment.
        erase: The probability of `random_erase`.

    >>> augment = et.vision.Augmentation(flip=True)
    >>> preprocessing = et.vision.Preprocessing((8, 8), mean=(0.5,), std=(0.25,))
    >>> white, label = jnp.full((8, 8, 3), 255, jnp.uint8), jnp.array([1.0, 0.0])
    >>> x, target = augment(white, label, jax.random.key(0), preprocessing)
    >>> float(x[0, 0, 0]), target.tolist()
    (2.0, [1.0, 0.0])

    See also: `et.vision.Preprocessing`, `et.vision.RandAugment`, `et.per_example`.
    """

    crop_area: tuple[float, float] | None = None
    flip: bool = False
    jitter: float = 0.0
    randaugment: RandAugment | None = None
    autoaugment: bool = False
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
        if self.autoaugment and self.randaugment is not None:
            raise InputError("autoaugment takes the place of randaugment. Give only one.")
        if not 0 <= self.erase <= 1:
            raise InputError(f"erase is a probability, but is {self.erase}.")

    @staticmethod
    def parse(policy: str, **options: Any) -> "Augmentation":
        """Builds an augmentation from a policy string. `options` set the other fields.

        The policy is `none`, or any of `cutmix`, `mixup[_ALPHA]` and `randaugment_K`, joined by
        `_`. `autoaugment` may replace the last. Up to 100, K is the magnitude of a RandAugment with
        two layers. Above 100, its hundreds are the number of layers, and the rest is the magnitude.

        >>> parsed = et.vision.Augmentation.parse("cutmix_mixup_0.4_randaugment_415")
        >>> parsed.mixup, parsed.randaugment.layers, parsed.randaugment.magnitude
        (0.4, 4, 15)
        """
        match = _POLICY.fullmatch("" if policy.lower() == "none" else f"_{policy}")
        if not match:
            raise InputError(
                f"The augmentation cannot be {policy!r}. Give none, or join any of cutmix, "
                "mixup[_ALPHA] and, last, autoaugment or randaugment_K, as in "
                "cutmix_mixup_randaugment_405."
            )
        if match["code"]:
            if options.get("randaugment") is not None:
                warn(f"The policy {policy!r} replaces the option randaugment. Give only one.")
            code = int(match["code"])
            options["randaugment"] = RandAugment(*(divmod(code, 100) if code > 100 else (2, code)))
        if match["auto"]:
            options["autoaugment"] = True
        alpha = float(match["alpha"] or 0.2) if match["mixup"] else None
        return Augmentation(mixup=alpha, cutmix=bool(match["cutmix"] or match["late"]), **options)

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: UInt8[Array, "h w c"],
        target: Float[Array, "*target"],
        key: PRNGKeyArray,
        preprocessing: Preprocessing,
        *,
        aspect: Float[ArrayLike, ""] | None = None,
    ) -> tuple[Float[Array, "new_h new_w c"], Float[Array, "*target"]]:
        """Augments one example, and returns the model's input and the mixed target.

        Call it under `per_example`, because mixing takes a second example from the batch.

        Args:
            image: The image. Without `crop_area`, it must have the model's size already.
            target: A target that can be blended, such as a one-hot label.
            key: Determines all random choices.
            preprocessing: Gives the size of the crop, and the normalisation.
            aspect: As for `random_crop`.
        """
        crop_key, flip_key, colour_key, mix_key, erase_key = jax.random.split(key, 5)
        if self.crop_area is not None:
            image = regions.random_crop(
                image, crop_key, preprocessing.size, area=self.crop_area, aspect=aspect
            )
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
        """Applies the colour jitter and RandAugment."""
        jitter_key, randaugment_key = jax.random.split(key)
        if self.jitter:
            image = regions.color_jitter(image, jitter_key, self.jitter)
        if self.autoaugment:
            return autoaugment(image, randaugment_key)
        return image if self.randaugment is None else self.randaugment(image, randaugment_key)

    def _mix(
        self, image: UInt8[Array, "h w c"], target: Float[Array, "*target"], key: PRNGKeyArray
    ) -> tuple[Float[Array, "h w c"], Float[Array, "*target"]]:
        """Mixes the example with its partner in the batch. The image comes back as float32."""
        if self.mixup is None and not self.cutmix:
            return image.astype(jnp.float32), target
        other, other_target = mixing.partner((image, target))
        pair = image.astype(jnp.float32), other.astype(jnp.float32)
        mixtures = [mixing.mixup(*pair, key, self.mixup)] if self.mixup else []
        mixtures += [mixing.cutmix(*pair, key)] if self.cutmix else []
        mixed, share = mixtures[0]
        if len(mixtures) == 2:
            in_first_half = mixing.is_in_first_half(image)
            mixed, share = jax.tree.map(lambda a, b: jnp.where(in_first_half, a, b), *mixtures)
        return mixed, share * target + (1 - share) * other_target
