"""RandAugment (Cubuk et al., 2019)."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt8

from eqtrain._base.errors import InputError, require_at_least, suggest
from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.augment import edits
from eqtrain.vision.augment.operations import IMAGENET, XRAY, Given


class _Style(NamedTuple):
    """A list of operations, and how they are applied."""

    operations: dict
    probability: float
    """The chance that a layer applies an operation, rather than being skipped."""
    fill: int
    bilinear: bool


_STYLES = {
    "imagenet": _Style(dict(IMAGENET), probability=1.0, fill=128, bilinear=False),
    "xray": _Style(dict(XRAY), probability=10 / 11, fill=0, bilinear=True),
}


@dataclasses.dataclass(frozen=True)
class RandAugment:
    """Applies `layers` operations, each drawn uniformly from a list, to one uint8 image.

    Use it for strong augmentation that has only two numbers to tune (Cubuk et al., 2020).

    Args:
        layers: How many operations are applied, one after another.
        magnitude: Their strength, on the paper's scale: usually up to 10, but more is allowed.
        style: Which list to draw from. `"imagenet"` has the paper's 16 operations, and fills gaps
            with grey. `"xray"` has nine operations of random strength, fills gaps with black, and
            skips one layer in 11.
        operations: The names of the operations to draw from. By default the style's whole list.

    >>> invert = et.vision.RandAugment(layers=1, operations=("invert",))
    >>> int(invert(jnp.zeros((8, 8, 3), jnp.uint8), jax.random.key(0)).min())
    255

    See also: `et.vision.Augmentation`, `et.vision.color_jitter`.
    """

    layers: int = 2
    magnitude: float = 5
    style: Literal["imagenet", "xray"] = "imagenet"
    operations: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(0, layers=self.layers, magnitude=self.magnitude)
        if self.style not in _STYLES:
            raise InputError(f"There is no style {self.style!r}. {suggest(self.style, _STYLES)}")
        known = _STYLES[self.style].operations
        object.__setattr__(self, "operations", tuple(self.operations or known))
        for name in self.operations:
            if name not in known:
                raise InputError(f"There is no operation {name!r}. {suggest(name, known)}")

    @typechecked
    @in_either_mode
    def __call__(self, image: UInt8[Array, "h w c"], key: PRNGKeyArray) -> UInt8[Array, "h w c"]:
        def layer(planes: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            choice_key, key = jax.random.split(key)
            return self._apply(self._draw(choice_key), planes, key), None

        # With `scan` the layer is compiled only once, and XLA cannot fuse one layer into the next,
        # which would make it recompute pixels.
        planes, _ = jax.lax.scan(
            layer, image.transpose(2, 0, 1), jax.random.split(key, self.layers)
        )
        return planes.transpose(1, 2, 0)

    def _draw(self, key: PRNGKeyArray) -> Int[Array, ""]:
        """A random index into `operations`, or `len(operations)` if the layer is to be skipped."""
        count = len(self.operations)
        scaled = jax.random.uniform(key) / _STYLES[self.style].probability
        return jnp.minimum(scaled * count, count).astype(jnp.int32)

    def _apply(
        self, index: Int[Array, ""], planes: UInt8[Array, "c h w"], key: PRNGKeyArray
    ) -> UInt8[Array, "c h w"]:
        """Applies operation `index`, which may be traced, to an image with its channels first."""
        style, uniform = _STYLES[self.style], jax.random.uniform(key, (4,), jnp.float32)
        given = Given(
            planes.shape[1:], jax.vmap(edits.histogram)(planes), self.magnitude / 10, uniform
        )
        candidates = [style.operations[name](given) for name in self.operations]
        edit = edits.choose(index, [*candidates, edits.Edit()])  # The empty edit skips the layer.
        return edits.apply(edit, planes, fill=style.fill, bilinear=style.bilinear)
