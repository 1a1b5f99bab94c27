"""Moving between JAX's two modes of sharding, while tracing.

Under Auto axes the compiler decides how arrays are split. Under Explicit ones, each array's type
says it. The step's own arithmetic always runs in the first mode, in which any optimiser works. The
user's functions run in the mode that their `Layout` asks for.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec, get_abstract_mesh, use_abstract_mesh
from jaxtyping import Array, PyTree

from eqtrain._base import jaxprs, trees
from eqtrain._base.errors import InputError
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.virtual import compiling_offline

P = ParamSpec("P")
T = TypeVar("T")

_ADVICE = (
    "The layout has explicit=True, and JAX cannot tell how to shard this result. Give the "
    "operation an `out_sharding=`: for an eqx.nn.Embedding that is `weight.at[ids].get("
    "out_sharding=...)`. Gather a weight that FSDP splits with `jax.sharding.reshard`. Or let "
    "the compiler decide for one layer, as eqx.nn.BatchNorm needs: `jax.sharding.auto_axes(lambda "
    "layer, x: layer(x), out_sharding=...)(layer, x)`."
)


def _under_mesh(layout: Layout) -> contextlib.AbstractContextManager[Any]:
    """Sets the layout's mesh. JAX lets a traced function set only its axes, not its devices."""
    if jaxprs.is_tracing():
        return jaxprs.tracing_under(layout.mesh.abstract_mesh)
    return jax.set_mesh(layout.mesh)


def in_auto_mode(fn: Callable[..., T], layout: Layout, out_specs: PyTree) -> Callable[..., T]:
    """`fn` under the layout's mesh with Auto axes. Its results have the types of the caller's."""

    def call(*arguments: Any) -> Any:
        with contextlib.nullcontext() if get_abstract_mesh().axis_names else _under_mesh(layout):
            if get_abstract_mesh().explicit_axes:
                return jax.sharding.auto_axes(fn, out_sharding=out_specs)(*arguments)
            return fn(*arguments)

    call.__name__ = getattr(fn, "__name__", "call")  # Profiles and compilers' logs show it.
    return call


def in_users_mode(
    layout: Layout, fn: Callable[..., T], arguments: tuple, specs: Callable[[], PyTree]
) -> T:
    """Calls a user's function from the step's Auto mode. `specs` gives one for each array."""
    with _explaining(layout):
        if not layout.explicit_axes:
            return _in_auto_mode_or_none(fn, arguments)
        arrays, skeleton = trees.split(arguments)
        packed: Any = jax.sharding.explicit_axes(
            lambda arrays: trees.Packed.of(fn(*skeleton.fill(arrays))),
            axes=layout.explicit_axes,
            in_sharding=(jax.tree.leaves(specs()),),
        )(arrays)
        return packed.unpack()


def spec_of(array: Any) -> PartitionSpec:
    """How the type of `array` says that it is split. In the Auto mode, that is not at all."""
    return jax.typeof(array).sharding.spec


def in_either_mode(fn: Callable[P, T]) -> Callable[P, T]:
    """Lets a layer or an operation work in the explicit mode too, however its inputs are split.

    Where JAX can tell how to split each intermediate result, the types follow as usual. Otherwise
    the whole of it is `left_to_the_compiler`.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not get_abstract_mesh().explicit_axes:
            return fn(*args, **kwargs)
        with contextlib.suppress(Exception):  # Any error that is not about the mode comes again.
            # This attempt gets a copy, since a layer invalidates the state that it updates.
            return _unpacked(fn, trees.Packed.of((args, kwargs)))
        return left_to_the_compiler(fn)(*args, **kwargs)

    return call


def left_to_the_compiler(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn` in the Auto mode. Only the first axis of its results stays split, like its input's."""

    def on_packed(packed: trees.Packed) -> trees.Packed:
        return trees.Packed.of(_unpacked(fn, packed))

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not get_abstract_mesh().explicit_axes:
            return fn(*args, **kwargs)
        packed, first = trees.Packed.of((args, kwargs)), next(filter(trees.is_array, args), None)
        in_auto: Any = jax.sharding.auto_axes(jax.jit(on_packed))
        shapes = jax.eval_shape(functools.partial(in_auto, out_sharding=PartitionSpec()), packed)
        specs = jax.tree.map(lambda result: _rows_like(first, result), shapes)
        return in_auto(packed, out_sharding=specs).unpack()

    return call


def _unpacked(fn: Callable[..., T], arguments: trees.Packed) -> T:
    args, kwargs = arguments.unpack()
    return fn(*args, **kwargs)


def like_rows_of(other: Any, rows: Array) -> Array:
    """`rows`, with a type that splits their first axis as that of `other` is split."""
    spec = _rows_like(other, rows)
    return jax.sharding.reshard(rows, spec) if any(spec) else rows


def _rows_like(other: Any, array: Any) -> PartitionSpec:
    has_same_rows = other is not None and jnp.shape(other)[:1] == array.shape[:1]
    return PartitionSpec(*tuple(spec_of(other))[:1]) if has_same_rows else PartitionSpec()


def as_built(build: Any, layout: Layout, key: Any) -> PyTree:
    """The shapes of what the jitted `build` returns, with any shardings that it asks for."""
    with jaxprs.tracing_under(layout.mesh.abstract_mesh):
        key = jax.ShapeDtypeStruct(key.shape, key.dtype, sharding=layout.replicated)
        traced = build.trace(key)
        shapes = trees.outline(traced.out_info)
        if not jaxprs.names_shardings(traced.jaxpr):
            return shapes
        # Only the compiler knows what becomes of a constraint on the way to the results.
        with compiling_offline() if layout.is_virtual else contextlib.nullcontext():
            shardings = traced.lower().compile().output_shardings
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)


def _in_auto_mode_or_none(fn: Callable[..., T], arguments: tuple) -> T:
    try:
        return fn(*arguments)
    except ValueError as error:
        if "cannot change the size of the mesh" not in str(error):
            raise
    # It closes over arrays on other devices, such as an earlier run's model. JAX takes those for
    # constants only while no mesh is set.
    with use_abstract_mesh(AbstractMesh((), ())):
        return fn(*arguments)


def advise_on_types(error: Exception, layout: Layout) -> None:
    """Says what to do if JAX has refused an operation in the explicit mode."""
    is_about_types = "shard" in f"{type(error).__name__} {error}".lower()
    if layout.explicit_axes and is_about_types and _ADVICE not in getattr(error, "__notes__", ()):
        error.add_note(_ADVICE)


@contextlib.contextmanager
def _explaining(layout: Layout) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # JAX has no class of its own for these errors.
        message = str(error)
        advise_on_types(error, layout)
        if not layout.explicit_axes and ("type Auto" in message or "(Explicit" in message):
            raise InputError(
                "This code uses JAX's explicit mode, by `out_sharding=`, `reshard`, or arrays that "
                "it closes over on a mesh with Explicit axes. Give the step "
                f"layout=eqtrain.Layout(mesh, explicit=True). JAX says: {error}"
            ) from error
        raise
