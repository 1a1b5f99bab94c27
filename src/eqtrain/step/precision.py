"""The floating-point types in which a model is stored and run."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, suggest

_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_ROLES = {"p": "param", "params": "param", "c": "compute", "o": "output", "n": "norm"}
_NORMS = eqx.nn.BatchNorm, eqx.nn.GroupNorm, eqx.nn.LayerNorm, eqx.nn.RMSNorm, eqx.nn.SpectralNorm

CASTING = "Casting"
"""The start of the names of the subclasses that cast."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """A mixed-precision policy. Types are JAX's, or `"f32"`, `"bf16"`, `"f16"` and `"f64"`.

    Args:
        param: The type in which weights are stored and updated. By default float32.
        compute: The type to which weights are cast for the loss.
        output: The type of what calling the model returns: by default float32, and for a
            submodule the compute type around it.
        norm: The type in which normalisation layers compute: Equinox's, and others whose
            class name ends in `Norm`. By default float32.
        overrides: Policies for submodules, by class or by a pattern over their paths. Calling
            such a submodule casts its arguments to its own compute type.

    >>> Precision("f32", "bf16", overrides={"head": "f32"})
    Precision(p=f32,c=bf16,n=f32; head: p=f32,c=f32,n=f32)
    """

    param: Any = None
    compute: Any = "f32"
    output: Any = None
    norm: Any = None
    overrides: "Mapping[Any, Any]" = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        wide = jnp.promote_types(_as_dtype(self.compute), "f4")
        for role in ("param", "compute", "output", "norm"):
            dtype, default = getattr(self, role), None if role == "output" else wide
            object.__setattr__(self, role, default if dtype is None else _as_dtype(dtype))
        overrides = {key: Precision.parse(value) for key, value in self.overrides.items()}
        object.__setattr__(self, "overrides", overrides)

    @staticmethod
    def parse(policy: Any) -> "Precision":
        """Reads a compute type, such as `"bf16"`, or a policy, such as `"p=f32,c=f16,o=f32"`."""
        if isinstance(policy, Precision):
            return policy
        if not isinstance(policy, str) or "=" not in policy:
            return Precision(compute=policy)
        dtypes = {}
        for entry in policy.split(","):
            role, _, dtype = (word.strip() for word in entry.partition("="))
            if (role := _ROLES.get(role, role)) not in _ROLES.values():
                raise InputError(
                    f"The precision {policy!r} has the unknown part {role!r}. The parts are "
                    "p (parameters), c (compute), o (output) and n (normalisation)."
                )
            dtypes[role] = dtype
        return Precision(**dtypes)

    @property
    def half_types(self) -> set[np.dtype]:
        """The 16-bit types in which any part of the model computes."""
        own = {self.compute} if self.compute.itemsize == 2 else set()
        return own.union(*(policy.half_types for policy in self.overrides.values()))

    @property
    def uses_float16(self) -> bool:
        return np.dtype("float16") in self.half_types

    def cast(self, tree: PyTree) -> PyTree:
        """`tree` with its floating-point arrays in the compute type."""
        return tree if self == _UNTOUCHED else _cast(tree, self.compute)

    def require_fit(self, model: PyTree) -> None:
        if jax.dtypes.canonicalize_dtype(self.param) != self.param:
            raise InputError('float64 needs jax.config.update("jax_enable_x64", True).')
        modules = dict(_submodules(model, "")) if self.overrides else {}
        for target in self.overrides:
            if not any(_selects(target, path, module) for path, module in modules.items()):
                raise InputError(
                    f"The precision override {target!r} matches no submodule of the model. "
                    + suggest(str(target), modules)
                )

    def for_storage(self, model: PyTree) -> PyTree:
        """`model` with its weights in the types in which they are updated."""
        return model if self == _UNTOUCHED else self._convert(model, "", self, "param")

    def for_compute(self, model: PyTree) -> PyTree:
        """`model` as the loss sees it."""
        if self == _UNTOUCHED:
            return model
        output = _or(self.output, jnp.promote_types(self.param, "f4"))
        # The model may be several modules in a tuple or a dict.
        return jax.tree.map(
            lambda module: _with_casts(module, None, output),
            self._convert(model, "", self, "compute"),
            is_leaf=lambda node: isinstance(node, eqx.Module),
        )

    def _convert(self, node: PyTree, path: str, policy: "Precision", role: str) -> PyTree:
        def convert(key_path: Any, child: Any) -> Any:
            if not isinstance(child, eqx.Module):
                return _cast(child, getattr(policy, role))
            child_path = trees.join(path, trees.dotted(key_path))
            own = self._own_policy(child, child_path, policy)
            child = self._convert(child, child_path, own or policy, role)
            if own is None or role == "param":
                return child
            return _with_casts(child, own.compute, _or(own.output, policy.compute))

        return jax.tree.map_with_path(convert, node, is_leaf=trees.is_submodule_of(node))

    def _own_policy(self, module: Any, path: str, outer: "Precision") -> "Precision | None":
        for target, policy in self.overrides.items():
            if _selects(target, path, module):
                return policy
        if _is_norm(module):
            return Precision(jnp.promote_types(outer.param, outer.norm), outer.norm)
        return None

    def __str__(self) -> str:
        short = {name: abbreviation for abbreviation, name in _DTYPES.items()}
        dtypes = {"p": self.param, "c": self.compute, "o": self.output, "n": self.norm}
        own = ",".join(f"{k}={short[v.name]}" for k, v in dtypes.items() if v is not None)
        others = [f"{getattr(k, '__name__', k)}: {v}" for k, v in self.overrides.items()]
        return "; ".join([own, *others])

    def __repr__(self) -> str:
        return f"Precision({self})"


def _as_dtype(dtype: Any) -> np.dtype:
    name = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _DTYPES.values():
        raise InputError(f"{name!r} is no precision. {suggest(name, _DTYPES)}")
    return jnp.dtype(name)


# Plain "f32" casts nothing, so that a model in float64, or of mixed types, runs as it is.
_UNTOUCHED = Precision()


def _or(dtype: np.dtype | None, default: np.dtype) -> np.dtype:
    return default if dtype is None else dtype


def _cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    def cast(leaf: Any) -> Any:
        return leaf.astype(dtype) if trees.is_float(leaf) else leaf

    return jax.tree.map(cast, tree, is_leaf=trees.is_layer_state)


def _is_norm(module: Any) -> bool:
    """Equinox's, or one of that name that wraps no other layer, as a `PreNorm` would."""
    if isinstance(module, _NORMS):
        return True
    children = jax.tree.leaves(module, is_leaf=trees.is_submodule_of(module))
    wraps = any(isinstance(child, eqx.Module) and callable(child) for child in children)
    return trees.is_named_as_norm(module) and not wraps


def _selects(target: str | type, path: str, module: Any) -> bool:
    return trees.matches(path, target) if isinstance(target, str) else isinstance(module, target)


def _submodules(node: PyTree, path: str) -> Iterator[tuple[str, eqx.Module]]:
    for key_path, child in jax.tree.leaves_with_path(node, is_leaf=trees.is_submodule_of(node)):
        if isinstance(child, eqx.Module):
            child_path = trees.join(path, trees.dotted(key_path))
            yield child_path, child
            yield from _submodules(child, child_path)


def _with_casts(module: Any, inputs: np.dtype | None, outputs: np.dtype) -> Any:
    """`module`, casting what goes into and comes out of a call.

    It becomes an instance of a subclass, because a wrapper would fail the `isinstance` checks
    by which models tell their stateful layers from the others.
    """
    # Calling a `Shared` returns weights, which already have their types.
    if not (isinstance(module, eqx.Module) and callable(module)) or isinstance(
        module, eqx.nn.Shared
    ):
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

    return type(cls)(CASTING + cls.__name__, (cls,), {"__call__": call, "__module__": __name__})
