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

from eqtrain.exports.to_onnx import windows
from eqtrain.exports.to_onnx.graph import Graph, Shape, Tensor, Unsupported, Value, is_static

Rule = Callable[..., Any]

_ELEMENTWISE = {
    **{name: name.title() for name in ("abs", "neg", "sign", "floor", "ceil", "sqrt", "erf")},
    **{name: name.title() for name in ("add", "sub", "mul", "div", "pow", "max", "min")},
    **{name: name.title() for name in ("exp", "log", "sin", "cos", "tanh")},
    "add_any": "Add",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _apply(operator: str, graph: Graph, out: Any, *operands: Value, **_: Any) -> Value:
    """An operator that takes the same operands as the primitive, and no attributes."""
    return graph.add(operator, *operands, shape=out.shape, dtype=out.dtype)


def _logical(operator: str, graph: Graph, out: Any, *operands: Value) -> Value:
    return _apply(operator if out.dtype == bool else f"Bitwise{operator}", graph, out, *operands)


def _formula(fn: Callable[..., Value]) -> Rule:
    """The rule for `fn(op, *operands)`, in which `op` applies an operator to values or numbers."""

    def rule(graph: Graph, out: Any, *operands: Value, **_: Any) -> Value:
        def op(operator: str, *values: Any) -> Value:
            values = tuple(np.array(x, out.dtype) if isinstance(x, int) else x for x in values)
            return _apply(operator, graph, out, *values)

        return fn(op, *operands)

    return rule


def _integer_pow(graph: Graph, out: Any, x: Value, *, y: int) -> Value:
    if y == 2:
        return _apply("Mul", graph, out, x, x)
    return _apply("Pow", graph, out, x, np.array(y, out.dtype))


def _round(graph: Graph, out: Any, x: Value, *, rounding_method: Any) -> Value:
    if rounding_method != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Unsupported(" with halves away from zero")
    return _apply("Round", graph, out, x)


def _select(graph: Graph, out: Any, which: Value, *cases: Value) -> Value:
    if which.dtype != bool:
        raise Unsupported(" with an integer index")
    # ONNX Runtime has no `Where` for booleans.
    dtype = np.dtype(np.int32) if out.dtype == bool else out.dtype
    no, yes = (graph.cast(case, dtype) for case in cases)
    return graph.cast(graph.add("Where", which, yes, no, shape=out.shape, dtype=dtype), out.dtype)


def _reduce(operator: str, graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    return graph.add(operator, x, graph.sizes(axes), shape=out.shape, keepdims=0) if axes else x


def _arg(operator: str, graph: Graph, out: Any, x: Value, *, axes: Shape, **_: Any) -> Value:
    dtype = np.dtype(np.int64)
    index = graph.add(operator, x, shape=out.shape, dtype=dtype, axis=int(axes[0]), keepdims=0)
    return graph.cast(index, out.dtype)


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
    """Indexing one axis with an array, as an embedding does."""
    axis, *others = map(int, dimension_numbers.start_index_map)
    if (
        others
        or dimension_numbers.operand_batching_dims
        or tuple(dimension_numbers.collapsed_slice_dims) != (axis,)
        or tuple(slice_sizes) != (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        or mode == jax.lax.GatherScatterMode.FILL_OR_DROP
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
    return _apply("Add", graph, out, x, padded)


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


def _same(graph: Graph, out: Any, x: Value, **_: Any) -> Value:
    return x


RULES: dict[str, Rule] = {
    **{name: functools.partial(_apply, operator) for name, operator in _ELEMENTWISE.items()},
    **{name: functools.partial(_logical, name.title()) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("copy", "name", "sharding_constraint", "stop_gradient"), _same),
    "ne": _formula(lambda op, x, y: op("Not", op("Equal", x, y))),
    "square": _formula(lambda op, x: op("Mul", x, x)),
    "rsqrt": _formula(lambda op, x: op("Reciprocal", op("Sqrt", x))),
    "erfc": _formula(lambda op, x: op("Sub", 1, op("Erf", x))),
    "log1p": _formula(lambda op, x: op("Log", op("Add", x, 1))),
    "expm1": _formula(lambda op, x: op("Sub", op("Exp", x), 1)),
    "clamp": _formula(lambda op, low, x, high: op("Min", op("Max", x, low), high)),
    "integer_pow": _integer_pow,
    "round": _round,
    "select_n": _select,
    "convert_element_type": lambda graph, out, x, **_: graph.cast(x, out.dtype),
    "dim_as_value": lambda graph, out, *, dim: graph.cast(
        graph.reshape(graph.sizes([dim]), ()), out.dtype
    ),
    "reduce_sum": functools.partial(_reduce, "ReduceSum"),
    "reduce_prod": functools.partial(_reduce, "ReduceProd"),
    "reduce_max": functools.partial(_reduce, "ReduceMax"),
    "reduce_min": functools.partial(_reduce, "ReduceMin"),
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
