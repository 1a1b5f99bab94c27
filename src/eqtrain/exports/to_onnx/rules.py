"""For each of JAX's primitives, the ONNX nodes that compute the same.

A rule takes the graph, the shape and type of the result, and then the primitive's operands and
parameters. For a primitive with several results, it takes a list of those, and returns one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from eqtrain.exports.to_onnx import arithmetic, windows
from eqtrain.exports.to_onnx.graph import Graph, Shape, Tensor, Unsupported, Value, is_static

Rule = Callable[..., Any]

_FILL = jax.lax.GatherScatterMode.FILL_OR_DROP


def _reduce(operator: str, graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    return graph.add(operator, x, graph.sizes(axes), shape=out.shape, keepdims=0) if axes else x


def _sum(graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    # ONNX Runtime adds integers up as floats, and would not let them wrap around.
    if x.dtype.kind in "iu" and x.dtype.itemsize > 4:
        raise Unsupported(f" in {x.dtype}")
    wide = x if x.dtype.kind == "f" else graph.cast(x, np.int64)
    return graph.cast(_reduce("ReduceSum", graph, out, wide, axes=axes), out.dtype)


def _product(graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    if x.dtype.kind != "f":
        raise Unsupported(f" in {x.dtype}")
    return _reduce("ReduceProd", graph, out, x, axes=axes)


def _max(graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    return arithmetic.keeping_nan(
        graph, x, lambda x: _reduce("ReduceMax", graph, out, x, axes=axes)
    )


def _min(graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    if x.dtype.kind != "f":
        return _reduce("ReduceMin", graph, out, x, axes=axes)
    highest = _max(graph, out, graph.add("Neg", x, shape=x.shape), axes=axes)
    return graph.add("Neg", highest, shape=out.shape)


def _arg(operator: str, graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    def find(operator: str, x: Value) -> Value:
        dtype = np.dtype(np.int64)
        index = graph.add(operator, x, shape=out.shape, dtype=dtype, axis=int(axes[0]), keepdims=0)
        return graph.cast(index, out.dtype)

    if x.dtype.kind != "f":
        return find(operator, x)
    # In JAX, the first NaN is both the highest and the lowest.
    is_nan = graph.add("IsNaN", x, shape=x.shape, dtype=np.dtype(bool))
    has_nan = _reduce("ReduceMax", graph, out, is_nan, axes=axes)
    choices = find("ArgMax", is_nan), find(operator, x)
    return graph.add("Where", has_nan, *choices, shape=out.shape, dtype=out.dtype)


def _reshape(graph: Graph, out: Any, x: Value, *, dimensions: Shape | None, **_: Any) -> Value:
    return graph.reshape(x if dimensions is None else graph.transpose(x, dimensions), out.shape)


def _broadcast(graph: Graph, out: Any, x: Value, *, broadcast_dimensions: Shape, **_: Any) -> Value:
    own = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = graph.transpose(x, np.argsort(broadcast_dimensions).tolist())
    x = graph.reshape(x, [own.get(axis, 1) for axis in range(out.ndim)])
    repeats = [1 if old == new else new for old, new in zip(x.shape, out.shape, strict=True)]
    if all(count == 1 for count in repeats):
        return x
    return graph.add("Expand", x, graph.sizes(repeats), shape=out.shape)


def _slice(
    graph: Graph,
    out: Any,
    x: Value,
    *,
    start_indices: Shape,
    limit_indices: Shape,
    strides: Shape | None = None,
) -> Value:
    axes = [axis for axis in range(out.ndim) if out.shape[axis] != x.shape[axis]]
    columns = start_indices, limit_indices, range(out.ndim), strides or [1] * out.ndim
    bounds = (graph.sizes([column[axis] for axis in axes]) for column in columns)
    return graph.add("Slice", x, *bounds, shape=out.shape) if axes else x


def _dynamic_slice(graph: Graph, out: Any, x: Value, *starts: Value, **_: Any) -> Value:
    for axis, (start, size) in enumerate(zip(starts, out.shape, strict=True)):
        if size != x.shape[axis]:
            start = graph.reshape(_within(graph, start, x.shape[axis] - size), (1,))
            end = graph.add("Add", start, graph.sizes([size]), shape=(1,))
            shape = *x.shape[:axis], size, *x.shape[axis + 1 :]
            x = graph.add("Slice", x, start, end, graph.sizes([axis]), shape=shape)
    return x


def _within(graph: Graph, indices: Value, last: Any) -> Value:
    """JAX takes the nearest index for one that is out of range, where ONNX would not."""
    bounds = (graph.reshape(graph.sizes([n]), ()) for n in (0, last))
    return graph.add("Clip", graph.cast(indices, np.int64), *bounds, shape=indices.shape)


def _split(graph: Graph, outs: Sequence[Any], x: Value, *, sizes: Shape, axis: int) -> list[Value]:
    def part(number: int) -> Value:
        bounds = (graph.sizes([n]) for n in (sum(sizes[:number]), sum(sizes[: number + 1]), axis))
        return graph.add("Slice", x, *bounds, shape=outs[number].shape)

    return [part(number) for number in range(len(sizes))]


def _unstack(graph: Graph, outs: Sequence[Any], x: Value, *, axis: int) -> list[Value]:
    parts = (np.array(index, np.int64) for index in range(len(outs)))
    return [graph.add("Gather", x, part, shape=outs[0].shape, axis=int(axis)) for part in parts]


def _reverse(graph: Graph, out: Any, x: Value, *, dimensions: Shape) -> Value:
    last, beyond_first = ([n] * len(dimensions) for n in (-1, np.iinfo(np.int64).min))
    bounds = map(graph.sizes, (last, beyond_first, dimensions, last))
    return graph.add("Slice", x, *bounds, shape=out.shape)


def _pad(graph: Graph, out: Any, x: Value, fill: Value, *, padding_config: Shape) -> Value:
    before, after, between = zip(*padding_config, strict=True)
    if any(gap != 0 for gap in between):
        raise Unsupported(" between the elements")
    if all(width == 0 for width in before + after):
        return x
    return graph.add("Pad", x, graph.sizes(before + after), fill, shape=out.shape)


def _gather(
    graph: Graph,
    out: Any,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    **_: Any,
) -> Value:
    """Indexing one axis with an array, as an embedding does, or taking one slice."""
    if len(indices.shape) == 1 and len(x.shape) == out.ndim and mode != _FILL:
        starts = {
            int(x): graph.row(indices, n) for n, x in enumerate(dimension_numbers.start_index_map)
        }
        zero = np.zeros((), np.int64)
        return _dynamic_slice(graph, out, x, *(starts.get(axis, zero) for axis in range(out.ndim)))
    axis, *others = map(int, dimension_numbers.start_index_map)
    if (
        others
        or dimension_numbers.operand_batching_dims
        or tuple(dimension_numbers.collapsed_slice_dims) != (axis,)
        or tuple(slice_sizes) != (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        or mode == _FILL
    ):
        raise Unsupported(" for more than plain indexing of one axis")
    indices = _within(graph, graph.reshape(indices, indices.shape[:-1]), x.shape[axis] - 1)
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    kept = list(dimension_numbers.offset_dims)
    indexed = [n for n in range(out.ndim) if n not in kept]
    places = kept[:axis] + indexed + kept[axis:]
    y = graph.add("Gather", x, indices, shape=shape, axis=axis)
    return graph.transpose(y, np.argsort(places).tolist())


def _scatter_add(
    graph: Graph,
    out: Any,
    x: Value,
    start: Value,
    update: Value,
    *,
    dimension_numbers: Any,
    **_: Any,
) -> Value:
    """Adding to one slice at a fixed place, as `x.at[1:].add(update)` does."""
    inserted, window = dimension_numbers.inserted_window_dims, iter(update.shape)
    if isinstance(start, Tensor) or start.ndim != 1:
        raise Unsupported(" for more than one fixed slice")
    shape = [1 if axis in inserted else next(window) for axis in range(out.ndim)]
    starts = dict(zip(dimension_numbers.scatter_dims_to_operand_dims, start.tolist(), strict=True))
    before = [starts.get(axis, 0) for axis in range(out.ndim)]
    after = [whole - n - part for whole, n, part in zip(out.shape, before, shape, strict=True)]
    if not is_static(after) or min(before + after) < 0:
        raise Unsupported(" for a slice that may be out of range")
    widths = graph.sizes(before + after)
    padded = graph.add("Pad", graph.reshape(update, shape), widths, shape=out.shape)
    return graph.add("Add", x, padded, shape=out.shape)


def _dot(graph: Graph, out: Any, a: Value, b: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    """Arranges both operands as stacks of matrices."""
    (a_summed, b_summed), (a_shared, b_shared) = dimension_numbers

    def matrices(x: Value, shared: Shape, summed: Shape, *, summed_first: bool) -> Value:
        free = [axis for axis in range(len(x.shape)) if axis not in (*shared, *summed)]
        rows, columns = (summed, free) if summed_first else (free, summed)
        groups = [*([axis] for axis in shared), rows, columns]
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        x = graph.transpose(graph.cast(x, out.dtype), [*shared, *rows, *columns])
        return graph.reshape(x, shape)

    a = matrices(a, a_shared, a_summed, summed_first=False)
    b = matrices(b, b_shared, b_summed, summed_first=True)
    return graph.reshape(graph.add("MatMul", a, b, shape=(*a.shape[:-1], b.shape[-1])), out.shape)


def _iota(graph: Graph, out: Any, *, dimension: int, **_: Any) -> Value:
    size = out.shape[dimension]
    bounds = (graph.reshape(graph.sizes([n]), ()) for n in (0, size, 1))
    numbers = graph.cast(graph.add("Range", *bounds, shape=(size,)), out.dtype)
    return _broadcast(graph, out, numbers, broadcast_dimensions=[dimension])


def _same(graph: Graph, out: Any, x: Value, **_: Any) -> Value:
    return x


RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **dict.fromkeys(("copy", "name", "sharding_constraint", "stop_gradient"), _same),
    "dim_as_value": lambda graph, out, *, dim: graph.cast(
        graph.reshape(graph.sizes([dim]), ()), out.dtype
    ),
    "iota": _iota,
    "reduce_sum": _sum,
    "reduce_prod": _product,
    "reduce_max": _max,
    "reduce_min": _min,
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "reshape": _reshape,
    "squeeze": lambda graph, out, x, **_: graph.reshape(x, out.shape),
    "transpose": lambda graph, out, x, *, permutation: graph.transpose(x, permutation),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, out, *parts, dimension: graph.add(
        "Concat", *parts, shape=out.shape, axis=int(dimension)
    ),
    "stack": lambda graph, out, *parts, axis: graph.stack(parts, int(axis)),
    "unstack": _unstack,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "rev": _reverse,
    "pad": _pad,
    "gather": _gather,
    "scatter-add": _scatter_add,
    "dot_general": _dot,
    "conv_general_dilated": windows.convolution,
    "reduce_window_max": windows.max_pool,
    "reduce_window_sum": windows.sum_pool,
}
