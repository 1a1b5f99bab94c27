"""Casting a model, module by module, to the types that a `Precision` gives it."""

import functools
from collections.abc import Set
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, suggest
from eqtrain._base.promotion import usual_promotion, wide_type
from eqtrain.step.precision.policy import Precision

CASTING = "Casting"
"""The prefix of the class names that `_with_casts` makes, as in `CastingLinear`."""

_NORMS = eqx.nn.BatchNorm, eqx.nn.GroupNorm, eqx.nn.LayerNorm, eqx.nn.RMSNorm, eqx.nn.SpectralNorm

# Plain "f32" only widens trained weights, so that a model in float64, or of mixed types, runs.
_UNTOUCHED = Precision()


def require_applicable(policy: Precision, model: PyTree) -> None:
    """Refuses a type that JAX has turned off, and an override that matches no submodule."""
    if jax.dtypes.canonicalize_dtype(policy.param) != policy.param:
        raise InputError('float64 needs jax.config.update("jax_enable_x64", True).')
    if not policy.overrides:
        return
    paths = [path for path, array in trees.named_arrays(model) if trees.is_float(array)]
    for target in _array_overrides(policy, model):
        if not any(_selects(target, path, None) for path in paths):
            known = [*dict(trees.submodules(model)), *paths]
            raise InputError(
                f"The precision override {target!r} matches no submodule or array of the model. "
                + suggest(str(target), known)
            )


def for_storage(policy: Precision, model: PyTree, frozen: Set[str]) -> PyTree:
    """`model` with its weights in the types in which they are stored. `frozen` has paths."""
    if policy != _UNTOUCHED:
        return _convert(policy, model, frozen, "param")

    def with_room_for_updates(path: str, x: Any) -> Any:
        is_coarse = trees.is_float(x) and x.dtype.itemsize < 4 and path not in frozen
        return x.astype(np.float32) if is_coarse else x

    return trees.map_named(with_room_for_updates, model)


def for_compute(policy: Precision, model: PyTree, frozen: Set[str] = frozenset()) -> PyTree:
    """`model` as the loss sees it."""
    if policy == _UNTOUCHED:
        return model
    output = policy.output or wide_type(policy.param)
    # The model may be several modules in a tuple or a dict.
    return jax.tree.map(
        lambda module: _with_casts(module, None, output),
        _convert(policy, model, frozen, "compute"),
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )


def cast_inputs(policy: Precision, tree: PyTree) -> PyTree:
    """`tree` with its floating-point arrays in the compute type."""
    return tree if policy == _UNTOUCHED else _cast(tree, policy.compute)


def _convert(
    root: Precision, model: PyTree, frozen: Set[str], role: Literal["param", "compute"]
) -> PyTree:
    """Casts each weight to the type that the innermost policy around it has for `role`."""
    of_arrays = _array_overrides(root, model)

    def cast_leaf(leaf: Any, path: str, outer: Precision) -> Any:
        named = (policy for target, policy in of_arrays.items() if _selects(target, path, None))
        policy = next(named, outer)
        if path in frozen and isinstance(policy.frozen, str):  # It is "keep".
            return leaf
        if path in frozen and policy.frozen is not None and role == "param":
            return _cast(leaf, policy.frozen)
        return _cast(leaf, getattr(policy, role))

    def own_policy(module: eqx.Module, path: str, outer: Precision) -> Precision | None:
        for target, policy in root.overrides.items():
            if _selects(target, path, module):
                return policy
        if _is_norm(module):
            with usual_promotion():
                stored = jnp.promote_types(outer.param, outer.norm)
            return Precision(stored, outer.norm, frozen=outer.frozen)
        return None

    def convert(path: str, node: Any, outer: Precision) -> Any:
        if not isinstance(node, eqx.Module):
            return cast_leaf(node, path, outer)
        own = own_policy(node, path, outer)
        node = trees.map_children(functools.partial(convert, outer=own or outer), node, path)
        if own is None or role == "param":
            return node
        return _with_casts(node, own.compute, own.output or outer.compute)

    return trees.map_children(functools.partial(convert, outer=root), model)


def _array_overrides(policy: Precision, model: PyTree) -> dict[Any, Precision]:
    """The overrides that select no submodule, and so are meant for single arrays."""
    modules = list(trees.submodules(model)) if policy.overrides else []
    return {
        target: override
        for target, override in policy.overrides.items()
        if not any(_selects(target, path, module) for path, module in modules)
    }


def _cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    def cast(leaf: Any) -> Any:
        return leaf.astype(dtype) if trees.is_float(leaf) else leaf

    return jax.tree.map(cast, tree, is_leaf=trees.is_layer_state)


def _is_norm(module: Any) -> bool:
    """Whether `module` is one of Equinox's norms, or is named like a norm and wraps no layer.

    The second condition leaves out wrappers such as a transformer's `PreNorm`.
    """
    if isinstance(module, _NORMS):
        return True
    wraps = any(isinstance(x, eqx.Module) and callable(x) for _, x in trees.children(module))
    return trees.is_named_as_norm(module) and not wraps


def _selects(target: str | type, path: str, module: Any) -> bool:
    return trees.matches(path, target) if isinstance(target, str) else isinstance(module, target)


def _with_casts(module: Any, inputs: np.dtype | None, outputs: np.dtype) -> Any:
    """`module`, casting what goes into and comes out of a call.

    It becomes an instance of a subclass, because a wrapper would fail the `isinstance` checks
    by which models tell their stateful layers from the others.
    """
    # Calling a `Shared` returns weights, which already have their types.
    is_layer = isinstance(module, eqx.Module) and not isinstance(module, eqx.nn.Shared)
    if not (is_layer and callable(module)):
        return module
    casting = object.__new__(_casting_subclass(type(module), inputs, outputs))
    vars(casting).update(vars(module))
    return casting


@functools.cache
def _casting_subclass(cls: Any, inputs: np.dtype | None, outputs: np.dtype) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if inputs is not None:
            args, kwargs = _cast((args, kwargs), inputs)
        return _cast(cls.__call__(self, *args, **kwargs), outputs)

    members = {"__call__": call, "__module__": __name__}
    if inputs is None:  # It was taken for a whole model, but `scan_layers` knows better.
        members["_as_inner_layer"] = lambda self, *args: cls.__call__(self, *args)
    return type(cls)(CASTING + cls.__name__, (cls,), members)
