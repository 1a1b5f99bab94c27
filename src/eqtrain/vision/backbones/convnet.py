"""A shallow convolutional network that learns small images quickly, as in Jordan's airbench."""

import math
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import NormedConv
from eqtrain.vision.model import Backbone

_LARGEST_MAP = 4


class ConvNet(Backbone):
    """Convolutions that halve the image, with a residual one after the first.

    Its features are the whole last map, so they keep their places.

    Args:
        image_shape: Height, width and channels.
        width: The channels of the stem. Each halving doubles them, up to eight times as many.
    """

    stem: NormedConv
    layers: list[NormedConv]
    features: int = eqx.field(static=True)

    def __init__(
        self, image_shape: tuple[int, int, int], *, width: int = 16, key: PRNGKeyArray
    ) -> None:
        *sides, channels = image_shape
        halvings = max(2, math.ceil(math.log2(max(sides) / _LARGEST_MAP)))
        keys = iter(jax.random.split(key, halvings + 3))
        size, stride = (4, 2) if halvings > 2 else (3, 1)
        self.stem = NormedConv(channels, width, size, stride=stride, key=next(keys))
        self.layers, inputs = [], width
        for number in range(halvings + 1 - stride):
            outputs = min(2 * inputs, 8 * width)
            self.layers.append(NormedConv(inputs, outputs, 3, stride=2, key=next(keys)))
            if number == 0:
                self.layers.append(NormedConv(outputs, outputs, 3, key=next(keys)))
            inputs = outputs
        self.features = inputs * math.prod(math.ceil(side / 2**halvings) for side in sides)

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        x, state = self.stem(image, state)
        x = jax.nn.relu(x)
        for layer in self.layers:
            y, state = layer(x, state)
            x = jax.nn.relu(y if layer.conv.stride > 1 else x + y)
        return x.reshape(-1), state


SIZES: dict[str, dict[str, Any]] = {"convnet": {}}
