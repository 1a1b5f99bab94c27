"""What a function is being traced for: the platform, and how the model's weights are split.

A step knows both, and says so while it traces the loss. Anywhere else, the operations work without
knowing.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from eqtrain._base import trees
from eqtrain.sharding.layout import Layout, axis_names, trimmed
from eqtrain.sharding.modes import spec_of

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Weight:
    path: str
    shape: tuple[int, ...]
    in_use: PartitionSpec
    """How it is split while a device computes with it: as stored, but not over the batch's axes."""


@dataclasses.dataclass(frozen=True)
class _Target:
    layout: Layout
    # A frozen set remembers its hash, which JAX asks for at every call of a jitted function.
    weights: frozenset[_Weight]
    """The model's arrays if any of them needs gathering, and otherwise none."""


# Unlike a plain context variable, this one is part of the key of JAX's caches. So a jitted function
# inside a model is traced again for another target.
_target = jax.make_user_context(None)


def tracing_for(layout: Layout | None, model: PyTree) -> AbstractContextManager[Any]:
    """A context in which the operations know that `model` runs under `layout`."""
    return _target(layout and _Target(layout, _weights_to_gather(layout, model)))


def layout_on(platform: str) -> Layout | None:
    """The layout of the step that is being traced, if there is one and it runs on `platform`."""
    target = _target.value
    return target.layout if target is not None and target.layout.platform == platform else None


def by_platform(*args: Any, default: Callable[..., T], **forms: Callable[..., T]) -> T:
    """Calls the form for the platform that is compiled for: `cpu=`, `tpu=`, or else `default=`.

    Inside a step the platform is known, so only its form is traced. That keeps start-up quick, and
    lets the step see which operations will really run. Elsewhere, as in an export for several
    platforms, all forms are traced and JAX keeps the right one when it compiles.
    """
    if _target.value is not None:
        return forms.get(_target.value.layout.platform, default)(*args)
    return jax.lax.platform_dependent(*args, default=default, **forms)


def gather(part: Array, *, shape: tuple[int, ...], path: str = "", stacked: bool = False) -> Array:
    """Has each device fetch `part` of a weight that FSDP splits, at this point of the computation.

    Left to itself, the compiler may move the activations to the weights instead, which sends far
    more. A split over other axes than the batch's, as in tensor parallelism, is kept.

    Args:
        part: The array to compute with.
        shape: The shape in which the model holds the weight.
        path: The end of the weight's path. Together with `shape`, it identifies the weight.
        stacked: Whether `part` is one entry along the weight's first axis.
    """
    target = _target.value
    # Inside a `shard_map`, the caller decides where arrays lie.
    if target is None or not target.weights or jax.sharding.get_abstract_mesh().manual_axes:
        return part
    if jax.sharding.get_abstract_mesh().explicit_axes:  # There, its type says how it is split.
        return jax.sharding.reshard(part, _in_use(spec_of(part), target.layout))
    specs = {
        weight.in_use
        for weight in target.weights
        if weight.shape == shape and (not path or f".{weight.path}".endswith(f".{path}"))
    }
    # An array that was computed from the weights, such as a transpose, matches none of them.
    specs = specs or {weight.in_use for weight in target.weights}
    if len(specs) > 1:
        return part
    spec = PartitionSpec(*tuple(specs.pop())[stacked:])
    if len(spec) > part.ndim:
        return part
    return jax.lax.with_sharding_constraint(part, NamedSharding(target.layout.mesh, spec))


def _weights_to_gather(layout: Layout, model: PyTree) -> frozenset[_Weight]:
    if layout.batch_shards == 1 or model is None:
        return frozenset()
    stored = list(zip(trees.named_arrays(model), layout.specs_of_model(model), strict=True))
    batch_axes = set(axis_names(layout.batch_axis))
    if not any(batch_axes.intersection(axis_names(entry)) for _, spec in stored for entry in spec):
        return frozenset()
    return frozenset(_Weight(path, x.shape, _in_use(spec, layout)) for (path, x), spec in stored)


def _in_use(stored: PartitionSpec, layout: Layout) -> PartitionSpec:
    batch_axes = axis_names(layout.batch_axis)
    return trimmed([x for x in axis_names(entry) if x not in batch_axes] for entry in stored)
