"""The operations that RandAugment draws from. Each describes its change as an `Edit`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from eqtrain.vision.augment.edits import LEVELS, Edit, to_grey


class Given(NamedTuple):
    """What an operation is given: facts about the image, the strength, and random numbers.

    Only one operation is applied in the end, so all of them can share the same random numbers.
    """

    shape: tuple[int, ...]
    """The image's height and width."""
    counts: Int[Array, "channels 256"]
    """The histogram of each channel."""
    strength: Any
    """RandAugment's magnitude divided by 10, so usually between 0 and 1."""
    uniform: Float[Array, " 4"]
    """Independent draws from [0, 1)."""

    @property
    def signed_strength(self) -> Float[Array, ""]:
        """The strength, with a random sign."""
        return jnp.where(self.uniform[0] < 0.5, -self.strength, self.strength)

    @property
    def offsets(self) -> Float[Array, " 4"]:
        """Four uniform draws between minus the strength and plus the strength."""
        return self.strength * (2 * self.uniform - 1)

    @property
    def enhancement(self) -> float:
        """The factor for colour, contrast, brightness and sharpness, where 1 changes nothing."""
        return 0.1 + 1.8 * self.strength

    @property
    def channel_means(self) -> Float[Array, " channels"]:
        return (self.counts.astype(jnp.float32) * LEVELS[None]).sum(-1) / (
            self.shape[0] * self.shape[1]
        )

    @property
    def size(self) -> Float[np.ndarray, " 2"]:
        return np.array(self.shape, np.float32)


Operation: TypeAlias = Callable[[Given], Edit]


def _translate(rows: ArrayLike, columns: ArrayLike) -> Edit:
    return Edit(matrix=jnp.array([[1, 0, rows], [0, 1, columns]], jnp.float32))


def _shear(rows: ArrayLike, columns: ArrayLike) -> Edit:
    return Edit(matrix=jnp.array([[1, rows, 0], [columns, 1, 0]], jnp.float32))


def _rotate(given: Given, degrees: Float[Array, ""]) -> Edit:
    """Rotates anticlockwise about the centre of the image."""
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    turn, centre = jnp.array([[cos, sin], [-sin, cos]]), given.size / 2
    return Edit(matrix=jnp.column_stack([turn, centre - (turn * centre[None]).sum(-1)]))


def _cut_out(given: Given, sides: Float[ArrayLike, "#2"]) -> Edit:
    """Fills a box with these `sides`, around a random pixel."""
    centre = jnp.floor(given.uniform[:2] * given.size)
    return Edit(box=jnp.stack([centre - sides / 2, centre + sides / 2]))


def _map_levels(values: ArrayLike) -> Edit:
    return Edit(table=jnp.atleast_2d(jnp.asarray(values, jnp.float32)))


def _scale_levels(about: ArrayLike, factor: ArrayLike) -> Edit:
    """Multiplies each level's distance from `about` by `factor`."""
    about = jnp.asarray(about)[..., None]
    return _map_levels(about + factor * (np.array(LEVELS, ndmin=about.ndim) - about))


def _autocontrast(counts: Int[Array, "channels 256"]) -> Edit:
    """Stretches each histogram so that its darkest level becomes 0, and its brightest 255."""
    low = jnp.where(counts > 0, LEVELS, 255).min(-1, keepdims=True)
    high = jnp.where(counts > 0, LEVELS, 0).max(-1, keepdims=True)
    return _map_levels(jnp.where(high > low, (LEVELS[None] - low) * 255 / (high - low), LEVELS))


def _equalize(given: Given) -> Edit:
    """Flattens each channel's histogram, with the integer arithmetic of Pillow's `equalize`."""
    counts = given.counts
    brightest = jnp.where(counts > 0, LEVELS, 0).max(-1, keepdims=True)
    step = jnp.where(brightest > LEVELS[None], counts, 0).sum(-1, keepdims=True) // 255
    darker = counts.cumsum(-1) - counts
    spread = (darker + step // 2) // jnp.maximum(step, 1)
    return _map_levels(jnp.where(step > 0, spread.astype(jnp.float32), LEVELS))


def _posterize(given: Given) -> Edit:
    """Keeps only the highest bits of each level: four of them at strength 1."""
    spacing = 2 ** (8 - min(int(4 * given.strength), 8))
    return _map_levels(LEVELS // spacing * spacing)


def _solarize(given: Given) -> Edit:
    """Inverts the levels at or above a threshold, which rises with the strength."""
    return _map_levels(np.where(int(256 * given.strength) <= LEVELS, 255 - LEVELS, LEVELS))


def _desaturate(given: Given) -> Edit:
    """Blends with the grey image, by a weight that is normally distributed around the strength."""
    normal = jax.scipy.special.ndtri(given.uniform[0])  # From a uniform draw to a normal one.
    return Edit(grey=jnp.clip(given.strength + 0.15 * normal, 0, 1))


# The operations of the RandAugment paper. It gives lengths for images of 224 pixels, so they are
# scaled to the size of the image at hand.
IMAGENET: Mapping[str, Operation] = {
    "autocontrast": lambda given: _autocontrast(given.counts),
    "equalize": _equalize,
    "invert": lambda given: _map_levels(255 - LEVELS),
    "rotate": lambda given: _rotate(given, 30 * given.signed_strength),
    "shear_x": lambda given: _shear(0, 0.3 * given.signed_strength),
    "shear_y": lambda given: _shear(0.3 * given.signed_strength, 0),
    "translate_x": lambda given: _translate(
        0, 100 * given.signed_strength * (given.shape[1] / 224)
    ),
    "translate_y": lambda given: _translate(
        100 * given.signed_strength * (given.shape[0] / 224), 0
    ),
    "posterize": _posterize,
    "solarize": _solarize,
    "solarize_add": lambda given: _map_levels(
        np.where(LEVELS < 128, LEVELS + int(110 * given.strength), LEVELS)
    ),
    "color": lambda given: Edit(grey=1 - given.enhancement),
    "contrast": lambda given: _scale_levels(
        jnp.rint(to_grey(list(given.channel_means))), given.enhancement
    ),
    "brightness": lambda given: _scale_levels(0, given.enhancement),
    "sharpness": lambda given: Edit(blur=1 - given.enhancement),
    "cutout": lambda given: _cut_out(given, 2 * np.floor(40 * given.strength * given.size / 224)),
}

# Operations for radiographs, whose amounts are mostly random up to the strength.
XRAY: Mapping[str, Operation] = {
    "flip": lambda given: Edit(matrix=np.array([[1, 0, 0], [0, -1, given.shape[1]]], np.float32)),
    "translate": lambda given: _translate(*(np.array([0.1, 0.3]) * given.size * given.offsets[:2])),
    "desaturate": _desaturate,
    "autocontrast": lambda given: _autocontrast(given.counts.sum(0, keepdims=True)),
    "equalize": _equalize,
    "contrast": lambda given: _scale_levels(given.channel_means, 1 + given.offsets[0]),
    "brightness": lambda given: _scale_levels(0, 1 + given.offsets[0]),
    "cutout": lambda given: _cut_out(given, given.uniform[2:] * given.shape[0] / 3),
    "rotate": lambda given: _rotate(given, 90 * given.offsets[0]),
}
