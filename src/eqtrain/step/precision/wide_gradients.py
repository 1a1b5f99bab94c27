"""Computing the gradients of half-precision weights directly in float32.

A weight that is cast to bfloat16 has a bfloat16 gradient, which is cast back afterwards. The
compiler adds up the devices' gradients before that cast. If it also moves this all-reduce out of
the loop over microbatches, as we want it to, the microbatches are then added up in bfloat16 too.

So the last operations of each such gradient, usually a matrix product and a transposition, are
taken out of the traced function, and done again with a float32 result. The hardware accumulates a
product in float32 anyway, so this only leaves out a rounding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from eqtrain._base.jaxprs import CALLS, ClosedJaxpr, Literal, Var, jaxpr_as_fun, opened

_Recipe: TypeAlias = Callable[[Sequence[Array]], Array]
"""Computes a value in float32 from the outputs of a traced function."""

# These only move or add up the elements of their floating-point inputs.
_LINEAR = {
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "pad", "slice", "concatenate"),
    *("add", "add_any", "sharding_constraint", "name"),
}
# These add up over the examples, which is where the compiler puts the all-reduce.
_SUMS = {"reduce_sum", "scatter-add"}


def call_with_wide_gradients(fn: Callable[..., Any], *arguments: Any) -> tuple[PyTree, PyTree]:
    """Calls `fn`, which returns gradients in float32 and something else."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
    count, total = len(jax.tree.leaves(shapes[0])), len(traced.jaxpr.outvars)
    jaxpr, recipes = _split_off(traced.jaxpr, range(count))
    outputs = jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts))(*jax.tree.leaves(arguments))
    leaves = [recipe(outputs) for recipe in recipes] + list(outputs[count:total])
    return jax.tree.structure(shapes).unflatten(leaves)


def _split_off(jaxpr: Any, places: Sequence[int]) -> tuple[Any, list[_Recipe]]:
    """`jaxpr` with more outputs, and for each output at `places` a recipe that uses them."""
    operations, outvars = list(jaxpr.eqns), list(jaxpr.outvars)
    producers = {var: n for n, operation in enumerate(operations) for var in operation.outvars}

    def as_it_is(var: Any) -> _Recipe:
        if isinstance(var, Literal):
            return lambda outputs: jnp.asarray(var.val, var.aval.dtype)  # pyright: ignore
        place = len(outvars)
        outvars.append(var)
        return lambda outputs: outputs[place]

    def widened(var: Any) -> _Recipe:
        recipe = as_it_is(var)
        return (lambda outputs: recipe(outputs).astype(jnp.float32)) if _is_half(var) else recipe

    def wide(var: Any) -> _Recipe:
        if isinstance(var, Literal) or var not in producers:
            return widened(var)
        operation = operations[producers[var]]
        name, params = operation.primitive.name, operation.params
        if CALLS.get(name) == "jaxpr":  # A call without a derivative of its own.
            return from_call(producers[var], operation.outvars.index(var))
        if name == "convert_element_type" and _is_half(operation.invars[0]):
            is_to_float32 = var.aval.dtype == jnp.float32
            return wide(operation.invars[0]) if is_to_float32 or _is_half(var) else widened(var)
        if name == "convert_element_type" and operation.invars[0].aval.dtype == jnp.float32:
            return wide(operation.invars[0])  # A float32 sum, which was cast to half and back.
        is_reshape = name == "reduce_sum" and operation.invars[0].aval.size == var.aval.size
        if name in _LINEAR or is_reshape:
            parts = list(map(wide, operation.invars))
        elif not _is_half(var):
            return as_it_is(var)
        elif name in _SUMS:
            parts = list(map(widened, operation.invars))
        elif name == "dot_general":
            parts = list(map(as_it_is, operation.invars))
            params = params | {"preferred_element_type": jnp.dtype(jnp.float32)}
        else:
            # A convolution, for example. The barrier keeps its all-reduce inside the loop.
            recipe = widened(var)
            return lambda outputs: jax.lax.optimization_barrier(recipe(outputs))
        bind = functools.partial(operation.primitive.bind, **params)
        if name == "scatter-add":  # Its parameters hold an addition for the half type.
            bind = functools.partial(_scatter_add, params)
        return lambda outputs: bind(*(part(outputs) for part in parts))

    def from_call(number: int, place: int) -> _Recipe:
        operation = operations[number]
        callee = operation.params["jaxpr"]
        body, constants = opened(callee)
        inner, (recipe,) = _split_off(body, [place])
        added = [Var(var.aval) for var in inner.outvars[len(operation.outvars) :]]
        params = operation.params | {"jaxpr": inner}
        if callee is not body:
            params["jaxpr"] = ClosedJaxpr(inner, constants)
        for per_output in params.keys() & {"out_shardings", "out_layouts"}:
            params[per_output] += params[per_output][place : place + 1] * len(added)
        results = [*operation.outvars, *added]
        operations[number] = operation.replace(outvars=results, params=params)
        known = len(operation.outvars)
        parts = list(map(as_it_is, added))
        return lambda outputs: recipe([None] * known + [part(outputs) for part in parts])  # pyright: ignore[reportArgumentType]

    recipes = [wide(jaxpr.outvars[place]) for place in places]
    unnamed = jaxpr.debug_info._replace(result_paths=None)
    return jaxpr.replace(eqns=operations, outvars=outvars, debug_info=unnamed), recipes


def _is_half(var: Any) -> bool:
    return var.aval.dtype in (jnp.bfloat16, jnp.float16)


def _scatter_add(params: dict[str, Any], *operands: Array) -> Array:
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
    return jax.lax.scatter_add(*operands, params["dimension_numbers"], **options)  # pyright: ignore
