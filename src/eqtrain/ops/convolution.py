"""Convolution of one image with a square kernel.

`conv` and `depthwise_conv` only choose a form, by the shapes and the platform. Each form is a
function of its own, which takes the same arguments and, up to rounding, gives the same result as
XLA's convolution.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from eqtrain._base.errors import InputError
from eqtrain.ops.target import by_platform
from eqtrain.ops.windows import Margins, pad_widths, shifted_views

_MANY_WEIGHTS = 128 * 128
"""With this many in each entry of a kernel, a product for each entry is worth its call."""


def conv(
    x: Float[Array, "h w inputs"],
    weight: Float[Array, "size size inputs outputs"],
    stride: int,
    padding: Margins,
) -> Float[Array, "new_h new_w outputs"]:
    """Convolves `x` with `weight`, in the form that is fastest for these shapes and the platform.

    As usual in deep learning, the kernel is not flipped, and the padding is zeros.
    """
    size = len(weight)
    if size == stride == 1:
        return _conv_by_matmul(x, weight, stride, padding)
    if size == 1:
        # The GPU's compiler can fail on a product that is fused with a strided slice.
        return _choose(x, weight, stride, padding, cpu=_conv_by_matmul, tpu=_conv_by_matmul)
    if any(map(jax.export.is_symbolic_dim, x.shape)):  # It is being exported for any size.
        return _choose(x, weight, stride, padding)
    longest = max(x.shape[:2])
    if longest == 1 or (longest < size and x.shape[2] * weight.shape[3] >= _MANY_WEIGHTS):
        return _choose(x, weight, stride, padding, cpu=_conv_by_taps)
    if min(x.shape[:2]) <= (size - 1) * stride:
        return _choose(x, weight, stride, padding, cpu=_conv_by_matmul)
    if stride > 1 and x.shape[2] <= 4:
        return _choose(x, weight, stride, padding, cpu=_conv_by_space_to_depth)
    return _conv_by_xla(x, weight, stride, padding)


def depthwise_conv(
    x: Float[Array, "h w inputs"],
    weight: Float[Array, "size size 1 kernels"],
    stride: int,
    padding: Margins,
) -> Float[Array, "new_h new_w outputs"]:
    """Convolves each channel of `x` with kernels of its own. A single kernel serves them all."""
    inputs, kernels = x.shape[2], weight.shape[3]
    # The forms agree only if there is one kernel for each channel.
    if kernels % inputs == 0:
        x = x if kernels == inputs else x.repeat(kernels // inputs, axis=2)
    elif kernels == 1:
        weight = weight.repeat(inputs, axis=3)
    else:
        raise InputError(
            f"A depthwise convolution cannot make {kernels} channels out of {inputs}. "
            "Make its outputs a multiple of its inputs."
        )
    forms = {"cpu": _depthwise_conv_by_shifts, "default": _depthwise_conv_by_xla}
    return _choose(x, weight, stride, padding, **forms)


def _choose(
    x: Array, weight: Array, stride: int, padding: Margins, **forms: Callable[..., Array]
) -> Array:
    """Convolves in the form that is named for the platform, and by default in XLA's own."""
    forms = {"default": _conv_by_xla} | forms
    bound = {platform: _bind(form, stride, padding) for platform, form in forms.items()}
    # XLA's convolution takes only one type, whereas the other forms would promote by themselves.
    dtype = jnp.result_type(x, weight)
    return by_platform(x.astype(dtype), weight.astype(dtype), **bound)


@functools.cache
def _bind(form: Callable[..., Array], stride: int, padding: Margins) -> Callable[..., Array]:
    """Always the same object, so that like layers share a trace."""
    return functools.partial(form, stride=stride, padding=padding)


def _conv_by_xla(
    x: Float[Array, "h w inputs"],
    weight: Float[Array, "size size inputs outputs"],
    stride: int,
    padding: Margins,
    groups: int = 1,
) -> Float[Array, "new_h new_w outputs"]:
    """XLA's own convolution, on a batch of one."""
    return jax.lax.conv_general_dilated(
        x[None],
        weight,
        (stride, stride),
        pad_widths(x, len(weight), stride, padding)[:2],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )[0]


def _depthwise_conv_by_xla(
    x: Float[Array, "h w channels"],
    weight: Float[Array, "size size 1 channels"],
    stride: int,
    padding: Margins,
) -> Float[Array, "new_h new_w channels"]:
    """XLA's grouped convolution, with a group for each channel."""
    return _conv_by_xla(x, weight, stride, padding, groups=x.shape[2])


def _conv_by_matmul(
    x: Float[Array, "h w inputs"],
    weight: Float[Array, "size size inputs outputs"],
    stride: int,
    padding: Margins,
) -> Float[Array, "new_h new_w outputs"]:
    """One matrix product of the flattened windows and the flattened kernel (im2col).

    On CPU, XLA's convolution is slow where the output is smaller than the kernel, as in the last
    stages of a network on small images. A 1×1 convolution is a matrix product in any case.
    """
    size = len(weight)
    views = shifted_views(jnp.pad(x, pad_widths(x, size, stride, padding)), size, stride)
    return jnp.concatenate(list(views), axis=-1) @ weight.reshape(-1, weight.shape[3])


def _conv_by_taps(
    x: Float[Array, "h w inputs"],
    weight: Float[Array, "size size inputs outputs"],
    stride: int,
    padding: Margins,
) -> Float[Array, "new_h new_w outputs"]:
    """A matrix product for each entry of the kernel, with only the pixels that it meets.

    On an image that is smaller than the kernel, the other forms mostly multiply the padding.
    """
    size = len(weight)

    def taps(side: int, margins: tuple[int, int]) -> Iterator[tuple[int, slice, tuple[int, int]]]:
        """Along one axis: each entry, its pixels, and the outputs that it misses at both ends."""
        count = (side + sum(margins) - size) // stride + 1
        for entry in range(size):
            start = entry - margins[0]
            if met := [n for n in range(count) if 0 <= start + n * stride < side]:
                pixels = slice(start + met[0] * stride, start + met[-1] * stride + 1, stride)
                yield entry, pixels, (met[0], count - 1 - met[-1])

    pairs = itertools.product(*map(taps, x.shape[:2], pad_widths(x, size, stride, padding)))
    products = [
        jnp.pad(x[rows, columns] @ weight[i, j], [down, across, (0, 0)])
        for (i, rows, down), (j, columns, across) in pairs
    ]
    if not products:  # A stride longer than the kernel can step over every pixel.
        return _conv_by_matmul(x, weight, stride, padding)
    return functools.reduce(operator.add, products)


def _conv_by_space_to_depth(
    x: Float[Array, "h w inputs"],
    weight: Float[Array, "size size inputs outputs"],
    stride: int,
    padding: Margins,
) -> Float[Array, "new_h new_w outputs"]:
    """A strided convolution, as one of stride 1 over `stride`² times as many channels.

    With as few channels as a photograph has, XLA's convolution leaves most of a CPU's vector
    lanes idle. Moving blocks of pixels into the channels, in image and kernel alike, fills them.
    """
    x = jnp.pad(x, pad_widths(x, len(weight), stride, padding))
    height, width = ((side - len(weight)) // stride + 1 for side in x.shape[:2])
    y = _conv_by_xla(_space_to_depth(x, stride), _space_to_depth(weight, stride), 1, 0)
    # Padding the image to whole blocks may have added a row or a column of outputs.
    return y[:height, :width]


def _depthwise_conv_by_shifts(
    x: Float[Array, "h w channels"],
    weight: Float[Array, "size size 1 channels"],
    stride: int,
    padding: Margins,
) -> Float[Array, "new_h new_w channels"]:
    """A depthwise convolution, as a weighted sum of shifted copies of the image.

    On CPU, this is eight times as fast as XLA's grouped convolution.
    """
    size = len(weight)
    views = shifted_views(jnp.pad(x, pad_widths(x, size, stride, padding)), size, stride)
    products = (view * w for view, w in zip(views, weight.reshape(size**2, 1, 1, -1), strict=True))
    return sum(products)  # pyright: ignore[reportReturnType]


def _space_to_depth(
    x: Float[Array, "h w channels *rest"], size: int
) -> Float[Array, "new_h new_w new_channels *rest"]:
    """Moves each block of `size`×`size` pixels into the channels. Zeros complete the blocks."""
    x = jnp.pad(x, [(0, -side % size) for side in x.shape[:2]] + [(0, 0)] * (x.ndim - 2))
    height, width = len(x) // size, x.shape[1] // size
    blocks = x.reshape(height, size, width, size, *x.shape[2:]).swapaxes(1, 2)
    return blocks.reshape(height, width, -1, *x.shape[3:])
