"""ResNet: v1 (He et al., 2015), and v2 with pre-activation (He et al., 2016)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.ops.pooling import max_pool
from eqtrain.ops.windows import Padding
from eqtrain.vision.layers import BatchNorm, Conv, NormedConv
from eqtrain.vision.model import Backbone


def _padding(size: int, symmetric: bool) -> Padding:
    return size // 2 if symmetric else "same"


def _branch(
    inputs: int, width: int, stride: int, bottleneck: bool, symmetric: bool, key: PRNGKeyArray
) -> Iterator[dict[str, Any]]:
    """The arguments of each convolution in a block's residual branch."""
    layers = [(width, 3, stride), (width, 3, 1)]
    if bottleneck:
        layers = [(width // 4, 1, 1), (width // 4, 3, stride), (width, 1, 1)]
    for (outputs, size, stride), own in zip(layers, jax.random.split(key, 3), strict=False):
        sizes = {"inputs": inputs, "outputs": outputs, "size": size, "stride": stride}
        yield sizes | {"padding": _padding(size, symmetric), "use_bias": False, "key": own}
        inputs = outputs


class BlockV1(eqx.Module):
    """Its `layers` take and return the layer state. A `gate` acts on what the last puts out."""

    layers: list[Any]
    gate: Callable[[Array], Array] | None
    shortcut: NormedConv | None
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        width: int,
        stride: int,
        *,
        bottleneck: bool,
        symmetric: bool,
        gate: Callable[[Array], Array] | None = None,
        activation: Callable[[Array], Array] = jax.nn.relu,
        key: PRNGKeyArray,
    ) -> None:
        self.gate, self.activation = gate, activation
        first, second = jax.random.split(key)
        *inner, last = _branch(inputs, width, stride, bottleneck, symmetric, first)
        self.layers = [NormedConv(**layer) for layer in inner]
        self.layers.append(NormedConv(**last, gain=0 if bottleneck else 1))
        reshapes = (inputs, stride) != (width, 1)
        self.shortcut = (
            NormedConv(inputs, width, 1, stride=stride, key=second) if reshapes else None
        )

    def __call__(
        self, x: Float[Array, "h w inputs"], state: eqx.nn.State
    ) -> tuple[Float[Array, "new_h new_w width"], eqx.nn.State]:
        y, state = self.layers[0](x, state)
        for layer in self.layers[1:]:
            y, state = layer(self.activation(y), state)
        if self.shortcut is not None:
            x, state = self.shortcut(x, state)
        return self.activation(x + (y if self.gate is None else self.gate(y))), state


class BlockV2(eqx.Module):
    norms: list[BatchNorm]
    convs: list[Conv]
    shortcut: Conv | None

    def __init__(
        self,
        inputs: int,
        width: int,
        stride: int,
        *,
        bottleneck: bool,
        symmetric: bool,
        key: PRNGKeyArray,
    ) -> None:
        first, second = jax.random.split(key)
        layers = list(_branch(inputs, width, stride, bottleneck, symmetric, first))
        self.norms = [BatchNorm(layer["inputs"]) for layer in layers]
        self.convs = [Conv(**layer) for layer in layers]
        reshapes = (inputs, stride) != (width, 1)
        self.shortcut = (
            Conv(inputs, width, 1, stride=stride, use_bias=False, key=second) if reshapes else None
        )

    def __call__(
        self, x: Float[Array, "h w inputs"], state: eqx.nn.State
    ) -> tuple[Float[Array, "new_h new_w width"], eqx.nn.State]:
        y = x
        for number, (norm, conv) in enumerate(zip(self.norms, self.convs, strict=True)):
            y, state = norm(y, state)
            y = jax.nn.relu(y)
            if number == 0 and self.shortcut is not None:
                x = self.shortcut(y)
            y = conv(y)
        return x + y, state


class ResNet(Backbone):
    """A residual network, which takes images of any size.

    Args:
        image_shape: Height, width and channels. Only the channels matter.
        depths: The blocks in each stage.
        widths: The channels that each stage puts out.
        bottleneck: Whether a block is 1×1, 3×3, 1×1, rather than twice 3×3.
        version: 1 or 2.
        stem_stride: 4 is a 7×7 convolution of stride 2 and a max-pool. For small images, 2 leaves
            out the pool, and 1 is a 3×3 convolution.
        symmetric_padding: Whether to pad as PyTorch does, rather than with the odd pixel last.
    """

    stem: Conv
    norm: BatchNorm
    """After the stem in v1, and after the last stage in v2."""
    stages: list[list[BlockV1 | BlockV2]]
    pool_padding: Padding | None = eqx.field(static=True)
    version: int = eqx.field(static=True)
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        depths: Sequence[int],
        widths: Sequence[int],
        bottleneck: bool = False,
        version: Literal[1, 2] = 1,
        stem_stride: Literal[1, 2, 4] = 4,
        symmetric_padding: bool = False,
        key: PRNGKeyArray,
    ) -> None:
        keys = iter(jax.random.split(key, 1 + sum(depths)))
        inputs, size = min(64, widths[0]), 3 if stem_stride == 1 else 7
        self.stem = Conv(
            image_shape[2],
            inputs,
            size,
            stride=min(stem_stride, 2),
            padding=_padding(size, symmetric_padding),
            use_bias=False,
            key=next(keys),
        )
        self.pool_padding = _padding(3, symmetric_padding) if stem_stride == 4 else None
        self.norm = BatchNorm(inputs if version == 1 else widths[-1])
        block = BlockV1 if version == 1 else BlockV2
        options: dict[str, Any] = {"bottleneck": bottleneck, "symmetric": symmetric_padding}
        self.stages = []
        for depth, width in zip(depths, widths, strict=True):
            first = block(inputs, width, 2 if self.stages else 1, **options, key=next(keys))
            rest = [block(width, width, 1, **options, key=next(keys)) for _ in range(depth - 1)]
            self.stages.append([first, *rest])
            inputs = width
        self.version, self.features = version, widths[-1]

    @typechecked
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        x = self.stem(image)
        if self.version == 1:
            x, state = self._activate(x, state)
        if self.pool_padding is not None:
            x = max_pool(x, 3, 2, self.pool_padding)
        for stage in self.stages:
            for block in stage:
                x, state = block(x, state)
        if self.version == 2:
            x, state = self._activate(x, state)
        return x.mean((0, 1)), state

    def _activate(self, x: Array, state: eqx.nn.State) -> tuple[Array, eqx.nn.State]:
        x, state = self.norm(x, state)
        return jax.nn.relu(x), state


def _sizes() -> Iterator[tuple[str, dict[str, Any]]]:
    depths = {4: (1,), 6: (1, 1), 8: (1, 1, 1), 10: (1, 1, 1, 1), 18: (2, 2, 2, 2)}
    depths |= {34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
    depths |= {152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}
    for layers, blocks in depths.items():
        first = 32 if layers <= 10 else 64 if layers <= 34 else 256
        widths = tuple(first * 2**stage for stage in range(len(blocks)))
        options = {"depths": blocks, "widths": widths, "bottleneck": layers >= 50}
        yield f"resnet{layers}", options
        yield f"resnet{layers}_v2", options | {"version": 2}


SIZES = dict(_sizes())
