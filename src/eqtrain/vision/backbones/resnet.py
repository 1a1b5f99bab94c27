"""ResNet: v1 (He et al., 2015), and v2 with pre-activation (He et al., 2016)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.ops.pooling import max_pool
from eqtrain.ops.windows import Padding
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import BatchNorm, Conv, NormedConv
from eqtrain.vision.model import Backbone


def _padding(size: int, symmetric: bool) -> Padding:
    """PyTorch's padding if `symmetric`, else TensorFlow's, which puts an extra pixel last."""
    return size // 2 if symmetric else "same"


def _conv_arguments(
    inputs: int, width: int, stride: int, bottleneck: bool, symmetric: bool, key: PRNGKeyArray
) -> Iterator[dict[str, Any]]:
    """Yields the keyword arguments of each `Conv` on a block's residual branch."""
    # Each layer is (output channels, kernel size, stride).
    layers = [(width, 3, stride), (width, 3, 1)]
    if bottleneck:
        layers = [(width // 4, 1, 1), (width // 4, 3, stride), (width, 1, 1)]
    for (outputs, size, stride), layer_key in zip(layers, jax.random.split(key, 3), strict=False):
        yield {
            "inputs": inputs,
            "outputs": outputs,
            "size": size,
            "stride": stride,
            "padding": _padding(size, symmetric),
            "use_bias": False,
            "key": layer_key,
        }
        inputs = outputs


class BlockV1(eqx.Module):
    """A residual block with a BatchNorm after each convolution, and an activation after the sum.

    Each of its `layers` is called as `y, state = layer(x, state)`, so BoTNet can replace one by
    attention. The optional `gate`, such as squeeze-and-excitation, acts on the last layer's output.
    """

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
        *inner, last = _conv_arguments(inputs, width, stride, bottleneck, symmetric, first)
        # With a last scale of zero, a bottleneck block starts out as its shortcut alone.
        self.layers = [
            *(NormedConv(**layer) for layer in inner),
            NormedConv(**last, gain=0 if bottleneck else 1),
        ]
        changes_shape = (inputs, stride) != (width, 1)
        self.shortcut = (
            NormedConv(inputs, width, 1, stride=stride, key=second) if changes_shape else None
        )

    @in_either_mode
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
    """A pre-activation residual block, with a BatchNorm and a ReLU before each convolution."""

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
        layers = list(_conv_arguments(inputs, width, stride, bottleneck, symmetric, first))
        self.norms = [BatchNorm(layer["inputs"]) for layer in layers]
        self.convs = [Conv(**layer) for layer in layers]
        changes_shape = (inputs, stride) != (width, 1)
        self.shortcut = (
            Conv(inputs, width, 1, stride=stride, use_bias=False, key=second)
            if changes_shape
            else None
        )

    @in_either_mode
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
        depths: The number of blocks in each stage.
        widths: The output channels of each stage.
        bottleneck: Whether a block's convolutions are 1×1, 3×3 and 1×1, rather than two of 3×3.
        version: 1 for the original blocks, or 2 for those with pre-activation.
        stem_stride: How much the stem shrinks the image. With 4 it is a 7×7 convolution of stride
            2 and a max-pool. For small images, 2 leaves out the pool, and 1 makes the stem a
            single 3×3 convolution.
        symmetric_padding: Whether to pad both sides equally, as PyTorch does. Otherwise the
            padding is `"same"`, which puts an extra pixel at the end.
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

    @property
    def runs_last(self) -> tuple[str, ...]:
        """The fields that follow the stages, which layer-wise decay of the rate must know."""
        return ("norm",) if self.version == 2 else ()

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        x = self.stem(image)
        if self.version == 1:
            x, state = self._norm_and_relu(x, state)
        if self.pool_padding is not None:
            x = max_pool(x, 3, 2, self.pool_padding)
        for stage in self.stages:
            for block in stage:
                x, state = block(x, state)
        if self.version == 2:
            x, state = self._norm_and_relu(x, state)
        return x.mean((0, 1)), state

    def _norm_and_relu(self, x: Array, state: eqx.nn.State) -> tuple[Array, eqx.nn.State]:
        x, state = self.norm(x, state)
        return jax.nn.relu(x), state


# For each number of layers: the blocks in each stage, and the width of the first stage.
_SHAPES = {
    4: ((1,), 32),
    6: ((1, 1), 32),
    8: ((1, 1, 1), 32),
    10: ((1, 1, 1, 1), 32),
    18: ((2, 2, 2, 2), 64),
    34: ((3, 4, 6, 3), 64),
    50: ((3, 4, 6, 3), 256),
    101: ((3, 4, 23, 3), 256),
    152: ((3, 8, 36, 3), 256),
    200: ((3, 24, 36, 3), 256),
}
SIZES: dict[str, dict[str, Any]] = {
    f"resnet{layers}{suffix}": {
        "depths": depths,
        "widths": tuple(width * 2**stage for stage in range(len(depths))),
        "bottleneck": layers >= 50,
        "version": version,
    }
    for layers, (depths, width) in _SHAPES.items()
    for suffix, version in (("", 1), ("_v2", 2))
}
