"""A module whose matrices have low-rank updates.

An adapted module is of a subclass of its own class, not inside a wrapper. So it keeps its methods,
passes `isinstance` checks, and has its arrays at the same paths. Equinox flattens a module from its
`__dict__`, which holds the original matrices. Reading the attribute instead goes through a property
of the subclass, which adds the update.
"""

import copy
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.promotion import usual_promotion


class Adapter(eqx.Module):
    """The update `lora_scale * lora_b @ lora_a` of a matrix, or of each in a stack."""

    lora_a: Float[Array, "*stack rank inputs"]
    lora_b: Float[Array, "*stack outputs rank"]
    lora_scale: float = eqx.field(static=True)


class InputsFirst:
    """The base class of a dense layer whose call uses its weight only as `x @ self.weight`."""


class Adapted:
    """The base class of adapted modules.

    The fields of the adapter of `weight` are the module's own. Any other matrix has its adapter in
    a field named after it, such as `table_adapter`.
    """

    lora_base: ClassVar[type]
    """The class that the module had before."""
    lora_paths: ClassVar[tuple[str, ...]]
    """The paths of the adapted matrices, from the module on."""

    def __check_init__(self) -> None:
        # `dataclasses.replace` would read the updated matrix, and then keep the adapter as well.
        raise InputError(
            f"A {type(self).__name__} cannot be built by its constructor or by "
            "`dataclasses.replace`. Use `eqx.tree_at`, or change the module before `et.lora`."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and these classes are made on demand.
        return attach, detach(self)


def attach(module: Any, adapters: Mapping[str, Adapter]) -> Any:
    """`module` with `adapters`, whose keys are the paths of its matrices."""
    if not adapters:
        return module
    fields = dict(vars(module))
    for path, adapter in adapters.items():
        fields |= vars(adapter) if path == "weight" else {_field_for(path): adapter}
    return _instance(_subclass(type(module), tuple(sorted(adapters))), fields)


def detach(module: Any) -> tuple[Any, dict[str, Adapter]]:
    """Undoes `attach`. A module without adapters is returned as it is."""
    if not isinstance(module, Adapted):
        return module, {}
    fields, adapters = dict(vars(module)), {}
    for path in module.lora_paths:
        if path == "weight":
            adapters[path] = _instance(Adapter, {name: fields.pop(name) for name in _ADAPTER})
        else:
            adapters[path] = fields.pop(_field_for(path))
    return _instance(module.lora_base, fields), adapters


def is_transposed(module: Any, path: str) -> bool:
    """Whether a matrix has a row for each input. In Equinox's layers it has one for each output."""
    return isinstance(module, InputsFirst) and path == "weight"


@functools.partial(jax.jit, static_argnames="transposed")
def updated(
    matrix: Float[Array, "*stack rows columns"], adapter: Adapter, *, transposed: bool
) -> Float[Array, "*stack rows columns"]:
    """`matrix` plus its update, in the wider of their types, so that a small update survives."""
    dtype = _common_type(matrix, adapter.lora_a, adapter.lora_b)
    a, b = adapter.lora_a.astype(dtype), adapter.lora_b.astype(dtype)
    update = jnp.matmul(adapter.lora_scale * b, a, precision="highest")
    return matrix.astype(dtype) + (update.mT if transposed else update)


@dataclasses.dataclass(frozen=True)
class _Factored:
    """Stands in for a dense layer's weight, and multiplies by the two factors one after the other.

    Neither the update nor its gradient is ever formed, and both have the size of the weight.
    """

    weight: Float[Array, "rows columns"]
    adapter: Adapter

    __array_ufunc__ = None  # This makes a NumPy array leave `@` to us.

    def __matmul__(self, x: Float[Array, "inputs ..."]) -> Float[Array, "outputs ..."]:
        wide, a, b = self._in_one_type(x)
        return _add(self.weight @ x, b @ (self.adapter.lora_scale * (a @ wide)))

    def __rmatmul__(self, x: Float[Array, "*places inputs"]) -> Float[Array, "*places outputs"]:
        wide, a, b = self._in_one_type(x)
        return _add(x @ self.weight, (self.adapter.lora_scale * (wide @ a.T)) @ b.T)

    def _in_one_type(self, x: Float[Array, "..."]) -> list[Float[Array, "..."]]:
        arrays = x, self.adapter.lora_a, self.adapter.lora_b
        return [jnp.astype(array, _common_type(*arrays)) for array in arrays]


def _add(y: Float[Array, "*shape"], change: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`y + change` in the type of `y`, which is what the layer returned before it was adapted."""
    dtype = _common_type(y, change)
    return (y.astype(dtype) + change.astype(dtype)).astype(y.dtype)


def _common_type(*arrays: Any) -> np.dtype:
    with usual_promotion():
        return jnp.result_type(*arrays)


_ADAPTER = [field.name for field in dataclasses.fields(Adapter)]


@functools.cache
def _subclass(base: Any, paths: tuple[str, ...]) -> type:
    """The class of a `base` whose matrices at `paths` are adapted."""
    namespace: dict[str, Any] = {"lora_base": base, "lora_paths": paths}
    added = _added_fields(paths)
    taken = [name for name in added if name in base.__dataclass_fields__ or hasattr(base, name)]
    if taken:
        raise InputError(f"LoRA needs the name {taken[0]}, which {base.__name__} uses. Rename it.")
    for name in added:
        namespace[name] = eqx.field(static=name == "lora_scale", kw_only=True)
    for path in paths:
        name = path.partition(".")[0]
        namespace[name] = _updating_property(name)
    if "weight" in paths and _is_dense(base):
        namespace["__call__"] = _call_factored
    namespace |= {"__annotations__": dict.fromkeys(added, Any), "__module__": __name__}
    cls: Any = type(base)(f"LoRA{base.__name__}", (Adapted, base), namespace)
    # `jax.vmap` prints the module that it is given, and that should not compute the updates.
    for name in {path.partition(".")[0] for path in paths}:
        field = cls.__dataclass_fields__[name] = copy.copy(cls.__dataclass_fields__[name])
        field.repr = False
    return cls


def _added_fields(paths: Iterable[str]) -> list[str]:
    return [
        name for path in paths for name in (_ADAPTER if path == "weight" else [_field_for(path)])
    ]


def _field_for(path: str) -> str:
    return re.sub(r"\W", "_", path) + "_adapter"


def _updating_property(name: str) -> property:
    """Reads the field `name`, a matrix or a container of them, with the updates added."""

    def read(self: Any) -> Any:
        _, adapters = detach(self)

        def update(path: str, leaf: Any) -> Any:
            if path not in adapters or not _are_matrices(leaf, adapters[path]):
                return leaf
            return updated(leaf, adapters[path], transposed=is_transposed(self, path))

        return trees.map_children(update, {name: vars(self)[name]})[name]

    def write(self: Any, value: Any) -> None:
        vars(self)[name] = value

    return property(read, write)


def _are_matrices(matrix: Any, adapter: Adapter) -> bool:
    """False in a tree that only has the model's structure, such as a mask or half a partition."""
    arrays = matrix, adapter.lora_a, adapter.lora_b
    return all(eqx.is_inexact_array(array) and array.ndim >= 2 for array in arrays)


def _is_dense(cls: type) -> bool:
    """Whether a call is known to do nothing with the weight but to multiply by it."""
    caller = next((parent for parent in cls.__mro__ if "__call__" in vars(parent)), object)
    return caller is eqx.nn.Linear or InputsFirst in caller.__bases__


def _call_factored(self: Any, *args: Any, **kwargs: Any) -> Any:
    layer, adapters = detach(self)
    is_stack = layer.weight.ndim > 2
    weight = self.weight if is_stack else _Factored(layer.weight, adapters["weight"])
    return _instance(type(layer), vars(layer) | {"weight": weight})(*args, **kwargs)


def _instance(cls: type, fields: Mapping[str, Any]) -> Any:
    """An instance with these fields, made without its constructor, as unflattening does."""
    instance: Any = object.__new__(cls)
    vars(instance).update(fields)
    return instance
