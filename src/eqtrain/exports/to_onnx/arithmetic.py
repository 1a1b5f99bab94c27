"""The elementwise rules. Where ONNX's operator loses digits or is undefined, JAX's is spelt out."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from eqtrain.exports.to_onnx.graph import TESTS, Graph, Tensor, Unsupported, Value

_ALIKE = {
    **{name: name.title() for name in ("abs", "neg", "floor", "ceil", "sqrt", "erf", "sign")},
    **{name: name.title() for name in ("add", "sub", "mul", "max", "min")},
    **{name: name.title() for name in ("exp", "log", "sin", "cos", "tanh")},
    "add_any": "Add",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_ERFC_TAIL = 2.5


class Operators:
    """Applies ONNX's operators to values of one shape, and to Python's numbers."""

    def __init__(self, graph: Graph, shape: Any, dtype: np.dtype) -> None:
        self.graph, self._shape, self.dtype = graph, shape, dtype

    def __call__(self, operator: str, *values: Any) -> Value:
        arrays = [np.array(x, self.dtype) if isinstance(x, int | float) else x for x in values]
        dtype = np.dtype(bool) if operator in TESTS else arrays[-1].dtype
        return self.graph.add(operator, *arrays, shape=self._shape, dtype=dtype)


def _formula(fn: Callable[..., Value], *used: str) -> Callable[..., Value]:
    """The rule for `fn(op, *operands)`, which also gets the parameters that are `used`."""

    def rule(graph: Graph, out: Any, *operands: Value, **params: Any) -> Value:
        dtype = np.dtype(np.float32) if out.dtype == np.float16 else out.dtype
        operands = tuple(graph.cast(x, dtype) if x.dtype == out.dtype else x for x in operands)
        result = fn(Operators(graph, out.shape, dtype), *operands, *(params[x] for x in used))
        return graph.cast(result, out.dtype)

    return rule


def _plain(operator: str) -> Callable[..., Value]:
    return _formula(lambda op, *operands: op(operator, *operands))


def _logical(operator: str) -> Callable[..., Value]:
    return _formula(lambda op, *x: op(operator if op.dtype == bool else f"Bitwise{operator}", *x))


def _log1p(op: Operators, x: Value) -> Value:
    """Corrects for the rounding of 1 + x (Goldberg, 1991)."""
    near = op("Add", x, 1)
    plain = op("Log", near)
    small = op("Where", op("Equal", near, 1), x, op("Mul", plain, op("Div", x, op("Sub", near, 1))))
    return op("Where", op("Less", op("Abs", x), 0.5), small, plain)


def _expm1(op: Operators, x: Value) -> Value:
    near = op("Exp", x)
    plain = op("Sub", near, 1)
    small = op("Where", op("Equal", near, 1), x, op("Mul", plain, op("Div", x, op("Log", near))))
    return op("Where", op("Less", op("Abs", x), 0.5), small, plain)


def _erfc(op: Operators, x: Value) -> Value:
    """In the tail, where 1 - erf cancels, this is Laplace's continued fraction."""
    fraction = x
    for numerator in 2.0, 1.5, 1.0, 0.5:
        fraction = op("Add", x, op("Div", numerator, fraction))
    height = op("Exp", op("Sub", -math.log(math.pi) / 2, op("Mul", x, x)))
    is_far = op("Greater", x, _ERFC_TAIL)
    return op("Where", is_far, op("Div", height, fraction), op("Sub", 1, op("Erf", x)))


def _divide(op: Operators, x: Value, y: Value) -> Value:
    if op.dtype.kind == "f" or (not isinstance(y, Tensor) and (np.asarray(y) > 0).all()):
        return op("Div", x, y)
    # Dividing an integer by 0, or the lowest by -1, would crash the runtime.
    ones = np.array(-1).astype(op.dtype)
    is_zero = op("Equal", y, 0)
    if op.dtype.kind == "i":
        flips = op("Equal", y, -1)
        x, y = op("Where", flips, op("Neg", x), x), op("Where", flips, 1, y)
    return op("Where", is_zero, ones, op("Div", x, op("Where", is_zero, 1, y)))


def _power(op: Operators, x: Value, y: Value) -> Value:
    return op("Pow", x, op.graph.cast(y, op.dtype))


def _integer_power(op: Operators, x: Value, y: int) -> Value:
    if y < 0:
        return op("Div", 1, _integer_power(op, x, -y))
    if y < 2:
        return x if y else op("Where", op("Equal", x, x), 1, 1)
    half = _integer_power(op, op("Mul", x, x), y // 2)
    return op("Mul", half, x) if y % 2 else half


def _round(op: Operators, x: Value, method: Any) -> Value:
    if method != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Unsupported(" with halves away from zero")
    return op("Round", x)


def _select(op: Operators, which: Value, *cases: Value) -> Value:
    if which.dtype != bool:
        raise Unsupported(" with an integer index")
    return op("Where", which, *cases[::-1])


def _convert(graph: Graph, out: Any, x: Value, **_: Any) -> Value:
    if x.dtype.kind != "f" or out.dtype.kind not in "iu":
        return graph.cast(x, out.dtype)
    # JAX takes the nearest integer of the type, and 0 for NaN. ONNX leaves those undefined.
    x = graph.cast(x, np.promote_types(x.dtype, np.float32))
    op, limits = Operators(graph, out.shape, x.dtype), np.iinfo(out.dtype)
    is_over = op("GreaterOrEqual", x, float(limits.max))
    x = op("Where", op("Or", op("IsNaN", x), is_over), 0, op("Max", x, float(limits.min)))
    return op("Where", is_over, np.array(limits.max, out.dtype), graph.cast(x, out.dtype))


RULES: dict[str, Callable[..., Value]] = {
    **{name: _plain(operator) for name, operator in _ALIKE.items()},
    **{name: _logical(name.title()) for name in ("and", "or", "xor", "not")},
    "ne": _formula(lambda op, x, y: op("Not", op("Equal", x, y))),
    "square": _formula(lambda op, x: op("Mul", x, x)),
    "rsqrt": _formula(lambda op, x: op("Div", 1, op("Sqrt", x))),
    "logistic": _formula(lambda op, x: op("Div", 1, op("Add", 1, op("Exp", op("Neg", x))))),
    "clamp": _formula(lambda op, low, x, high: op("Min", op("Max", x, low), high)),
    "erfc": _formula(_erfc),
    "log1p": _formula(_log1p),
    "expm1": _formula(_expm1),
    "div": _formula(_divide),
    "pow": _formula(_power),
    "integer_pow": _formula(_integer_power, "y"),
    "round": _formula(_round, "rounding_method"),
    "select_n": _formula(_select),
    "convert_element_type": _convert,
}


def keeping_nan(graph: Graph, x: Value, extreme: Callable[[Value], Value]) -> Value:
    """`extreme(x)`, such as a maximum, which is NaN wherever it has seen one, as in JAX."""
    result = extreme(x)
    if x.dtype.kind != "f":
        return result
    op = Operators(graph, x.shape, x.dtype)
    marks = extreme(op("Where", op("IsNaN", x), 1, 0))
    op = Operators(graph, result.shape, x.dtype)
    return op("Where", op("Greater", marks, 0), math.nan, result)
