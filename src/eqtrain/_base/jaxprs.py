"""Reading traced programs, and the other things for which JAX promises no stable name.

When a new version of jax breaks eqtrain, look here first.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax._src import distributed
from jax.core import Tracer, eval_context
from jax.extend.core import ClosedJaxpr, Literal, Var, find_top_trace, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh

__all__ = ["ClosedJaxpr", "Literal", "Tracer", "Var", "eval_context", "jaxpr_as_fun"]

Jaxpr: TypeAlias = Any
"""A traced function. It may be closed, that is, carry its constants."""
Operation: TypeAlias = Any

CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""The operations that only call a function once, and the parameter that holds it."""
_SINGLED_OUT = {"eq": 0, "ne": 0, "gt": 0, "le": 0, "ge": -1, "lt": -1}
_CALLBACKS = {"pure_callback", "io_callback"}
_DEBUGGERS = {"debug_callback", "debug_print"}
_PLACERS = {"sharding_constraint", "shard_map", "device_put"}
_compile_time_eval = jax.ensure_compile_time_eval
with eval_context():
    _NO_TRACE = find_top_trace(())


def opened(traced: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The function itself, and its constants."""
    return getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())


def is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def functions_in(operation: Operation) -> list[Jaxpr]:
    """The function that an operation calls, the body of its loop, or its branches."""
    return list(filter(is_jaxpr, jax.tree.leaves(list(operation.params.values()))))


def operations(traced: Jaxpr) -> Iterator[Operation]:
    """All operations, also those inside calls, loops and branches."""
    for operation in traced.eqns:
        yield operation
        for inner in functions_in(operation):
            yield from operations(inner)


def convolves(traced: Jaxpr) -> bool:
    return any(op.primitive.name == "conv_general_dilated" for op in operations(traced))


def largest_epsilon(traced: Jaxpr) -> float:
    """That of the narrowest floating-point type among the results of its operations."""
    types = {getattr(x.aval, "dtype", bool) for op in operations(traced) for x in op.outvars}
    return max(
        (float(jnp.finfo(x).eps) for x in types if jnp.issubdtype(x, jnp.floating)), default=0
    )


def singled_out(traced: Jaxpr) -> set[int]:
    """The integers that its comparisons set apart from the others, as `labels >= 0` does -1."""
    return {
        int(x.val) + _SINGLED_OUT[op.primitive.name]
        for op in operations(traced)
        if op.primitive.name in _SINGLED_OUT
        for x in op.invars
        if isinstance(x, Literal)
        and jnp.ndim(x.val) == 0
        and jnp.issubdtype(jnp.result_type(x.val), jnp.integer)
    }


def scopes_of(operation: Operation) -> str:
    """The names of the `jax.named_scope`s around an operation. Equinox's layers have one each."""
    return str(operation.source_info.name_stack)


def pruned(traced: Jaxpr) -> tuple[Jaxpr, list[bool]]:
    """The function without what no result or effect needs, and which arguments it still reads."""
    jaxpr, _ = opened(traced)
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def gets_gradient(pullback: Any) -> list[bool]:
    """For each argument of a `jax.vjp`, whether its gradient can be anything but 0."""
    # This linear function takes the tangents last, after the values that the forward pass keeps.
    _, is_read = pruned(pullback.jaxpr)
    return is_read[len(is_read) - pullback.in_tree.num_leaves :]


def names_shardings(traced: Jaxpr) -> bool:
    """Whether the function says of any array how to split it."""

    def splits(operation: Operation) -> bool:
        shardings = (getattr(x.aval, "sharding", None) for x in operation.outvars)
        is_typed = any(any(x.spec) for x in shardings if x is not None)
        return is_typed or operation.primitive.name in _PLACERS

    return any(map(splits, operations(traced)))


def has_callbacks(traced: Jaxpr) -> bool:
    return any(operation.primitive.name in _CALLBACKS for operation in operations(traced))


def wrap_callbacks(traced: Jaxpr, wrap: Callable[[Any, Sequence[Any]], Any]) -> Jaxpr:
    """`traced` with `wrap(callback, the types of its results)` in the place of each callback."""

    def wrapped(operation: Operation) -> list[Operation]:
        callback = wrap(operation.params["callback"], [x.aval for x in operation.outvars])
        return [operation.replace(params=operation.params | {"callback": callback})]

    return _replacing(traced, _CALLBACKS, wrapped)


def reads_the_world(traced: Jaxpr) -> bool:
    """Whether it takes a result from an `io_callback`."""
    return any(op.primitive.name == "io_callback" and op.outvars for op in operations(traced))


def call_quietly(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `fn` without the prints and callbacks that return nothing."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*arguments)
    quiet = _replacing(traced, {*_DEBUGGERS, "io_callback"}, lambda x: [x] if x.outvars else [])
    return jax.tree.structure(shapes).unflatten(jaxpr_as_fun(quiet)(*jax.tree.leaves(arguments)))


def _replacing(
    traced: Jaxpr, names: set[str], replace: Callable[[Operation], list[Operation]]
) -> Jaxpr:
    """`traced`, with each operation that has one of these `names` replaced, at any depth."""

    def rewritten(operation: Operation) -> list[Operation]:
        if operation.primitive.name in names:
            return replace(operation)
        params = dict(operation.params)
        for name, value in params.items():
            if any(map(is_jaxpr, jax.tree.leaves(value))):
                params[name] = jax.tree.map(lambda x: _replacing(x, names, replace), value)
        return [operation.replace(params=params)]

    if not is_jaxpr(traced) or not any(x.primitive.name in names for x in operations(traced)):
        return traced
    jaxpr, constants = opened(traced)
    new = jaxpr.replace(eqns=[x for operation in jaxpr.eqns for x in rewritten(operation)])
    return new if jaxpr is traced else ClosedJaxpr(new, constants)


@contextlib.contextmanager
def tracing_under(mesh: AbstractMesh) -> Iterator[None]:
    """Sets the mesh for what is traced, but not for constants that are computed meanwhile.

    Rotary embeddings and Diffrax compute such constants, under `jax.ensure_compile_time_eval`. JAX
    would do that on the mesh's devices, which may be virtual. And Equinox keeps the results for
    good, so they would tie every later call of the model to those devices.
    JAX has no hook for this, so the function is replaced for the length of the trace.
    """
    previous = jax.ensure_compile_time_eval
    jax.ensure_compile_time_eval = _compile_time_eval_without_mesh
    try:
        with use_abstract_mesh(mesh):
            yield
    finally:
        if previous is not _compile_time_eval_without_mesh:
            jax.ensure_compile_time_eval = previous


@contextlib.contextmanager
def _compile_time_eval_without_mesh() -> Iterator[None]:
    mesh = get_abstract_mesh()
    # Inside a `shard_map`, the mesh's axes have a meaning of their own.
    with (
        use_abstract_mesh(mesh if mesh.manual_axes else AbstractMesh((), ())),
        _compile_time_eval(),
    ):
        yield


def is_tracing() -> bool:
    """Whether the caller runs under a transformation such as `jit`, with or without tracers."""
    return find_top_trace(()) is not _NO_TRACE


def is_eager() -> bool:
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def is_mapped(array: Any) -> bool:
    """Whether `array` stands for each row of a batch, as it does under `vmap`."""
    return hasattr(array, "batch_dim")


def coordinator() -> Any:
    """The client of the service through which processes talk. Orbax relies on it too."""
    return distributed.global_state.client
