"""An ONNX graph while it is being built, and the operations that only move numbers about."""

import ast
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from eqtrain._base.errors import InputError, import_extra

Shape: TypeAlias = Sequence[Any]
"""Each size is an integer, or an expression in the inputs' sizes."""

_OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**24
"""A protocol buffer holds 2 GiB, of which some is left for the graph."""


_MOVES = {"Cast", "Concat", "Expand", "Gather", "Reshape", "Shape", "Slice", "Transpose"}
_OF_SIZES = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_LOGIC = {"And", "Or", "Xor", "Not"}
TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}
_ONLY_FLOAT32 = {"AveragePool", "Conv", "ConvTranspose", "Erf", "MaxPool"}


class Unsupported(Exception):
    """ONNX cannot express this use of an operation. The message completes "it uses NAME"."""


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A value that depends on the input. All other values are arrays, which are known already."""

    name: str
    shape: Shape
    dtype: np.dtype
    before_reshaping: "Tensor | None" = None


Value: TypeAlias = Any
"""A `Tensor`, or an array."""


class _Node(NamedTuple):
    operator: str
    inputs: Sequence[Value]
    output: str
    attributes: Mapping[str, Any]


class Graph:
    """Collects nodes. Each symbolic size is that of an input's axis, or follows from those."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._onnx = import_extra("onnx", extra="onnx")
        self._inputs = inputs
        self._sizes: dict[str, Value] = {}
        self._nodes: list[_Node] = []
        self._names = (f"_{number}" for number in itertools.count())

    def add(
        self, operator: str, *inputs: Value, shape: Shape, dtype: Any = None, **attributes: Any
    ) -> Tensor:
        """Adds a node, and returns its result. That has the first input's type by default.

        Runtimes compute in only a few types. Others are widened, and the result is narrowed again.
        """
        dtype = dtype or inputs[0].dtype
        for own in (*(x.dtype for x in inputs), dtype):
            if not _is_plain(own):
                raise Unsupported(f" in {own}")
        wide = dtype
        if operator not in _LOGIC | _MOVES:
            kept = 1 if operator == "Where" else 0
            inputs = *inputs[:kept], *(self.cast(x, _widened(x.dtype)) for x in inputs[kept:])
            wide = dtype if operator in TESTS else _widened(dtype)
            own = inputs[kept].dtype
            if own == np.uint64 or (own != np.float32 and operator in _ONLY_FLOAT32):
                raise Unsupported(f" in {own}")
        result = Tensor(next(self._names), tuple(shape), wide)
        self._nodes.append(_Node(operator, inputs, result.name, attributes))
        return self.cast(result, dtype)

    def sizes(self, sizes: Shape) -> Value:
        """`sizes` as a vector, which is computed from the input's shape where they depend on it."""
        if is_static(sizes):
            return np.array(sizes, np.int64)
        parts = (
            self._size(ast.parse(str(size).replace("^", "**"), mode="eval").body) for size in sizes
        )
        return self.add("Concat", *parts, shape=(len(sizes),), axis=0)

    def reshape(self, x: Value, shape: Shape) -> Value:
        if not isinstance(x, Tensor):
            return np.reshape(x, shape)
        # `vmap` surrounds each convolution with reshapes that cancel out. Left in, they would keep
        # a runtime from fusing the layers.
        x = x.before_reshaping or x
        if tuple(x.shape) == tuple(shape):
            return x
        known = [size if is_static([size]) else -1 for size in shape]
        if known.count(-1) <= 1 and 0 not in known:
            y = self.add("Reshape", x, self.sizes(known), shape=shape)
        else:  # By default a size of 0 would stand for the old one.
            y = self.add("Reshape", x, self.sizes(shape), shape=shape, allowzero=1)
        return dataclasses.replace(y, before_reshaping=x)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        axes = [int(axis) for axis in axes]
        if not isinstance(x, Tensor):
            return np.transpose(x, axes)
        if axes == sorted(axes):
            return x
        return self.add("Transpose", x, shape=[x.shape[axis] for axis in axes], perm=axes)

    def cast(self, x: Value, dtype: Any) -> Value:
        if not isinstance(x, Tensor):
            return x if x.dtype == dtype else np.asarray(x, dtype)
        if x.dtype == dtype:
            return x
        dtype = np.dtype(dtype)
        return self.add("Cast", x, shape=x.shape, dtype=dtype, to=self._type(dtype))

    def row(self, x: Value, index: int) -> Value:
        if not isinstance(x, Tensor):
            return np.asarray(x)[index, ...]
        return self.add("Gather", x, np.array(index, np.int64), shape=x.shape[1:])

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        before, after = parts[0].shape[:axis], parts[0].shape[axis:]
        slabs = [self.reshape(part, (*before, 1, *after)) for part in parts]
        return self.add("Concat", *slabs, shape=(*before, len(parts), *after), axis=axis)

    def serialize(self, outputs: Mapping[str, Value], properties: Mapping[str, str]) -> bytes:
        """The file of a model that computes `outputs`. It leaves out what they do not need."""
        helper, constants, nodes, needed = self._onnx.helper, {}, [], set(outputs)

        def name_of(value: Value) -> str:
            if isinstance(value, Tensor):
                return value.name
            return constants.setdefault(id(value), (next(self._names), np.asarray(value)))[0]

        last = [_Node("Identity", [value], name, {}) for name, value in outputs.items()]
        for operator, inputs, output, attributes in reversed(self._nodes + last):
            if output in needed:
                names = [name_of(value) for value in inputs]
                needed.update(names)
                nodes.append(helper.make_node(operator, names, [output], **attributes))
        if (size := sum(array.nbytes for _, array in constants.values())) > _MOST_BYTES:
            raise InputError(
                f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2 GiB. "
                "Export to another format."
            )
        graph = helper.make_graph(
            nodes[::-1],
            "model",
            [self._declare(value.name, value) for value in self._inputs],
            [self._declare(name, value) for name, value in outputs.items()],
            [self._onnx.numpy_helper.from_array(array, name) for name, array in constants.values()],
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(
            graph, producer_name="eqtrain", opset_imports=opsets, ir_version=_IR_VERSION
        )
        helper.set_model_props(model, properties)
        return self._checked(model.SerializeToString())

    def _size(self, formula: ast.expr) -> Value:
        """The value of a symbolic size, of which JAX makes only the text public."""

        def apply(operator: str, *operands: Value) -> Value:
            return self.add(operator, *operands, shape=(1,))

        if (text := ast.unparse(formula)) in self._sizes:
            return self._sizes[text]
        match formula:
            case ast.Constant(value):
                size = np.array([value], np.int64)
            case ast.Name(name):
                x, axis = next(
                    (x, n) for x in self._inputs for n, s in enumerate(x.shape) if str(s) == name
                )
                size = self.add(
                    "Shape", x, shape=(1,), dtype=np.dtype(np.int64), start=axis, end=axis + 1
                )
            case ast.UnaryOp(ast.USub(), operand):
                size = apply("Neg", self._size(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _OF_SIZES:
                size = apply(_OF_SIZES[type(operator)], self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):  # ONNX's Div rounds towards zero.
                above, below = self._size(left), self._size(right)
                size = apply("Div", apply("Sub", above, apply("Mod", above, below)), below)
            case ast.Call(ast.Name("mod" | "max" | "min" as name), operands):
                size = apply(name.title(), *map(self._size, operands))
            case _:
                raise Unsupported(f" with the size {text}")
        return self._sizes.setdefault(text, size)

    def _checked(self, content: bytes) -> bytes:
        checker = self._onnx.checker
        try:
            checker.check_model(content, full_check=True)
        except (checker.ValidationError, self._onnx.shape_inference.InferenceError) as error:
            raise InputError(
                f"The model cannot be written as ONNX: {str(error).strip().splitlines()[0]}. "
                "Export it as .jaxexport."
            ) from error
        return content

    def _declare(self, name: str, value: Value) -> Any:
        if not _is_plain(value.dtype):
            raise InputError(
                f"ONNX cannot have an input or an output in {value.dtype}, as {name} is. "
                "Convert it, or export the model as .jaxexport."
            )
        shape = [int(size) if is_static([size]) else str(size) for size in value.shape]
        return self._onnx.helper.make_tensor_value_info(name, self._type(value.dtype), shape)

    def _type(self, dtype: np.dtype) -> int:
        if not _is_plain(dtype):
            raise Unsupported(f" in {dtype}")
        return self._onnx.helper.np_dtype_to_tensor_dtype(dtype)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _widened(dtype: np.dtype) -> np.dtype:
    if dtype.itemsize < 4:
        return np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def is_static(shape: Shape) -> bool:
    """Whether no size in `shape` depends on those of the inputs."""
    return not any(jax.export.is_symbolic_dim(size) for size in shape)
