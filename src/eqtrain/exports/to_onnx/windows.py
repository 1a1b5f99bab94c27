"""The rules for convolution and pooling, for which ONNX wants the channels before the pixels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eqtrain.exports.to_onnx.graph import Graph, Shape, Tensor, Unsupported, Value, is_static

Padding = Sequence[tuple[int, int]]


def convolution(
    graph: Graph,
    out: Any,
    x: Value,
    kernel: Value,
    *,
    dimension_numbers: Any,
    window_strides: Shape,
    padding: Padding,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Value:
    x_axes, kernel_axes, out_axes = dimension_numbers
    if not is_static([batch_group_count, feature_group_count]) or batch_group_count != 1:
        raise Unsupported(" with a kernel for each example")
    x = graph.transpose(graph.cast(x, out.dtype), x_axes)
    kernel = graph.transpose(graph.cast(kernel, out.dtype), kernel_axes)
    options = {"shape": [out.shape[axis] for axis in out_axes], "dilations": rhs_dilation}
    if max(lhs_dilation) == 1:
        options |= {"strides": window_strides, "group": feature_group_count}
        y = graph.add("Conv", x, kernel, pads=_pads(padding), **options)
    else:
        if max(*window_strides, feature_group_count) > 1 or isinstance(kernel, Tensor):
            raise Unsupported(" transposed, with strides, groups or a computed kernel")
        # ONNX flips the kernel of a transposed convolution, and counts its padding as what it
        # removes from the full result.
        reach = (np.array(kernel.shape[2:]) - 1) * rhs_dilation
        kernel = np.flip(kernel, tuple(range(2, kernel.ndim))).swapaxes(0, 1)
        removed = reach[:, None] - np.array(padding)
        added, removed = (-removed).clip(0), removed.clip(0)
        options["shape"][2:] = (options["shape"][2:] - added.sum(1)).tolist()
        options |= {"strides": lhs_dilation, "pads": _pads(removed.tolist())}
        y = graph.add("ConvTranspose", x, kernel, **options)
        if added.any():  # Beyond the kernel's reach, the result is zero.
            widths = graph.sizes(_pads([(0, 0), (0, 0), *added.tolist()]))
            y = graph.add("Pad", y, widths, shape=[out.shape[axis] for axis in out_axes])
    return graph.transpose(y, np.argsort(out_axes).tolist())


def max_pool(graph: Graph, out: Any, x: Value, **window: Any) -> Value:
    return _pool(graph, out, x, "MaxPool", {}, **window)


def sum_pool(graph: Graph, out: Any, x: Value, **window: Any) -> Value:
    means = _pool(graph, out, x, "AveragePool", {"count_include_pad": 1}, **window)
    count = np.array(math.prod(window["window_dimensions"]), out.dtype)
    return graph.add("Mul", means, count, shape=out.shape)


def _pool(
    graph: Graph,
    out: Any,
    x: Value,
    operator: str,
    attributes: dict[str, Any],
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> Value:
    windows = list(zip(window_dimensions, window_strides, map(tuple, padding), strict=True))
    pooled = [axis for axis, window in enumerate(windows) if window != (1, 1, (0, 0))]
    others = [axis for axis in range(out.ndim) if axis not in pooled]
    if not pooled:
        return x
    sizes, strides, margins = zip(*(windows[axis] for axis in pooled), strict=True)
    if max(*base_dilation, *window_dilation) > 1 or len(pooled) > 3:
        raise Unsupported(" with dilation, or over more than three axes")
    if any(max(margin) >= size for size, margin in zip(sizes, margins, strict=True)):
        raise Unsupported(" with a padding as wide as the window")
    x = graph.transpose(x, others + pooled)
    *rows, channels = x.shape[: len(others)] or (1,)
    x = graph.reshape(x, (math.prod(rows), channels, *x.shape[len(others) :]))
    shape = *x.shape[:2], *(out.shape[axis] for axis in pooled)
    attributes = attributes | {"kernel_shape": sizes, "strides": strides, "pads": _pads(margins)}
    y = graph.add(operator, x, shape=shape, **attributes)
    y = graph.reshape(y, [out.shape[axis] for axis in others + pooled])
    return graph.transpose(y, np.argsort(others + pooled).tolist())


def _pads(padding: Padding) -> list[int]:
    """All the starts, and then all the ends."""
    pads = [int(pair[end]) for end in (0, 1) for pair in padding]
    if min(pads) < 0:
        raise Unsupported(" with a padding that is negative")
    return pads
