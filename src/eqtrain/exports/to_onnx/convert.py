"""Walking through a traced function, and applying a rule to each of its operations."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.jaxprs import CALLS, Literal, opened, pruned
from eqtrain.exports.to_onnx.graph import Graph, Tensor, Unsupported, Value, is_static
from eqtrain.exports.to_onnx.rules import RULES

_MOST_ITERATIONS = 1024


def to_onnx(fn: Callable[[PyTree], PyTree], spec: PyTree, properties: Mapping[str, str]) -> bytes:
    """The ONNX file of `fn`. The shapes of `spec` may have symbolic sizes.

    Inputs and outputs are named by their paths, or `input` and `output` if they are lone arrays.
    """
    traced, results = jax.make_jaxpr(fn, return_shape=True)(spec)
    inputs = [Tensor(path or "input", x.shape, x.dtype) for path, x in trees.named_leaves(spec)]
    names = {x.name for x in inputs}
    graph = Graph(inputs)
    paths = [path or "output" for path, _ in trees.named_leaves(results)]
    # Inputs and outputs share one space of names.
    paths = [f"output.{path}" if path in names else path for path in paths]
    return graph.serialize(dict(zip(paths, _call(graph, traced, inputs), strict=True)), properties)


def _call(graph: Graph, traced: Any, arguments: Sequence[Value]) -> list[Value]:
    """Adds the nodes of a jaxpr, which may be a closed one, and returns its results."""
    (jaxpr, is_read), (_, constants) = pruned(traced), opened(traced)  # Unused parts need no rule.
    given = [*constants, *itertools.compress(arguments, is_read)]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Value:
        aval = atom.aval
        return np.asarray(atom.val, aval.dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        try:
            results = _convert(graph, equation, [read(atom) for atom in equation.invars])
        except Unsupported as how:
            raise InputError(
                f"The model cannot be written as ONNX, because it uses {equation.primitive}{how}. "
                "Export it as .jaxexport, or leave that operation out of the function."
            ) from None
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _convert(graph: Graph, equation: Any, operands: list[Value]) -> Sequence[Value]:
    primitive, params = equation.primitive, equation.params
    outs = [variable.aval for variable in equation.outvars]
    if primitive.name in CALLS:
        return _call(graph, params[CALLS[primitive.name]], operands)
    if primitive.name == "cond":
        return _branch(graph, *operands, **params)
    if primitive.name == "scan":
        return _unroll(graph, outs, operands, **params)
    is_known = not any(isinstance(x, Tensor) for x in operands) and not equation.effects
    if is_known and all(is_static(out.shape) for out in outs) and primitive.name != "dim_as_value":
        # What depends on the weights alone is computed now, so it needs no rule.
        results = primitive.bind(*operands, **params)
    elif primitive.name in RULES:
        out = outs if primitive.multiple_results else outs[0]
        results = RULES[primitive.name](graph, out, *operands, **params)
    else:
        raise Unsupported
    return results if primitive.multiple_results else [results]


def _branch(
    graph: Graph,
    index: Value,
    *operands: Value,
    branches: Sequence[Any],
    branches_platforms: Sequence[Any] | None = None,
) -> list[Value]:
    """Takes the branch that is known to run. Of the forms for platforms, that is the default."""
    if isinstance(index, Tensor):
        raise Unsupported(" on a value that depends on the input")
    if branches_platforms is not None and None in branches_platforms:
        index = branches_platforms.index(None)
    return _call(graph, branches[int(index)], operands)


def _unroll(
    graph: Graph,
    outs: Sequence[Any],
    operands: list[Value],
    *,
    jaxpr: Any,
    length: Any,
    reverse: bool,
    **_: Any,
) -> list[Value]:
    """Repeats the body of a `scan`."""
    if not is_static([length]) or not 0 < length <= _MOST_ITERATIONS:
        raise Unsupported(f" for {length} iterations, rather than 1 to {_MOST_ITERATIONS}")
    # What is scanned over has one more axis outside the body than inside. Versions of JAX differ
    # in how the parameters say so.
    whole = sum(len(x.shape) == y.ndim for x, y in zip(operands, jaxpr.in_avals, strict=True))
    carried = sum(x.ndim == y.ndim for x, y in zip(outs, jaxpr.out_avals, strict=True))
    constants, carry = operands[: whole - carried], operands[whole - carried : whole]
    rows: list[Any] = [None] * length
    for index in range(length)[:: -1 if reverse else 1]:
        parts = [graph.row(x, index) for x in operands[whole:]]
        results = _call(graph, jaxpr, [*constants, *carry, *parts])
        carry, rows[index] = results[:carried], results[carried:]
    return [*carry, *(graph.stack(column, 0) for column in zip(*rows, strict=True))]
