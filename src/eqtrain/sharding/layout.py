"""Which devices hold which part of each array."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge, suggest
from eqtrain._base.jaxprs import Tracer, is_tracing
from eqtrain._base.typecheck import typechecked
from eqtrain.sharding import hardware
from eqtrain.sharding.mesh import Within, make_mesh

Devices: TypeAlias = int | Iterable[Any] | None
"""Devices, or how many of them to take, or `None` for all."""

# Gathering a smaller leaf costs more than splitting it saves.
FSDP_MIN_SIZE = 1024


class HoldsModel:
    """The base class of `TrainState`, by which a layout tells a state from a bare model."""

    model: PyTree
    members: int | None


class Layout:
    """Gives every leaf of a model, of its training state and of a batch a `NamedSharding`.

    Make one yourself for tensor parallelism, or to use a mesh that you already have, and give it to
    `make_step`. Otherwise `data_parallel` or `fsdp` makes it for you. An array that is split over
    the mesh already stays so, unless a rule names it.

    Args:
        mesh: The devices. The loss, `build`, evaluation and callbacks run under this mesh.
        rules: Maps shell-style patterns to `PartitionSpec`s. A pattern matches a leaf's whole
            path, such as `blocks.0.up.weight`, or any tail of it. The first match wins.
        batch_axis: The mesh axis (or axes) over which batches are split.
        fsdp_min_size: Leaves that match no rule are replicated, unless they have at least
            this many elements: then their longest divisible axis is split over `fsdp_axis`.
        fsdp_axis: The mesh axis (or axes) over which those leaves are split. By default it is
            `batch_axis`.
        explicit: Whether the loss and `build` run in JAX's explicit mode, with `jax.typeof`,
            `out_sharding=` and `reshard`. Otherwise they see Auto axes, whatever the mesh has.

    >>> mesh = jax.make_mesh((4, 2), ("data", "model"))
    >>> layout = et.Layout(mesh, {"weight": jax.sharding.PartitionSpec("model", None)})
    >>> print(layout.table({"weight": np.zeros((6, 4), "f4"), "bias": np.zeros(6, "f4")}))
    leaf    shape         spec           bytes per device
    bias    float32[6]    replicated                   24
    weight  float32[6,4]  (model, None)                48
    total                                              72

    See also: `et.data_parallel`, `et.fsdp`, `et.plan`.
    """

    @typechecked
    def __init__(
        self,
        mesh: Mesh,
        rules: Mapping[str, PartitionSpec] | None = None,
        batch_axis: str | tuple[str, ...] = "data",
        *,
        fsdp_min_size: int | None = None,
        fsdp_axis: str | tuple[str, ...] | None = None,
        explicit: bool = False,
    ) -> None:
        # `jax.make_mesh` gives Explicit axes unasked. A model whose weights are split for the Auto
        # mode could not be called on those, so it gets them only if the caller works under them.
        is_set = jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
        if explicit and not mesh.explicit_axes:
            mesh = _with_axes(mesh, AxisType.Explicit)
        elif (rules or fsdp_min_size is not None) and not (explicit or is_set):
            mesh = _with_axes(mesh, AxisType.Auto)
        self.mesh = mesh
        self.explicit_axes: tuple[str, ...] = mesh.explicit_axes if explicit else ()
        self.rules = dict(rules or {})
        self.kept: dict[str, PartitionSpec] = {}
        self.batch_axis = batch_axis
        self.fsdp_min_size = fsdp_min_size
        self.batch_shards = self._shard_count(batch_axis, "batch_axis")
        self.fsdp_axis = batch_axis if fsdp_axis is None else fsdp_axis
        self._fsdp_shards = self._shard_count(self.fsdp_axis, "fsdp_axis")
        if fsdp_axis is not None and fsdp_min_size is None:
            raise InputError("fsdp_axis has no effect without fsdp_min_size. Set that too.")
        for pattern, spec in self.rules.items():
            for axes in spec:
                self._shard_count(axes, f"The rule {pattern!r}")
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self.mesh, PartitionSpec(batch_axis))

    @property
    def platform(self) -> str:
        """What programs are compiled for, such as `"cpu"`, `"cuda"` or `"tpu"`."""
        device = self.mesh.devices.flat[0]
        if device.platform != "gpu":
            return device.platform
        return "rocm" if "rocm" in device.client.platform_version else "cuda"

    @property
    def is_virtual(self) -> bool:
        """Whether its devices come from `virtual_devices`, and so cannot hold arrays."""
        return hardware.is_virtual(self.mesh.devices.flat[0])

    def shardings(self, tree: PyTree) -> list[NamedSharding]:
        """One sharding for each array of a model or a `TrainState`, in the order of its leaves.

        Rules are matched against the model's paths. Any other array of the state is sharded like a
        parameter if it has that parameter's shape, and its path ends with that parameter's path.
        This is how Adam's moments and the EMA follow their weights. In an ensemble, each member
        is sharded as it would be alone.
        """
        return [NamedSharding(self.mesh, spec) for spec in self.specs(tree)]

    def specs(self, tree: PyTree) -> list[PartitionSpec]:
        layout, is_state = self.keeping(tree), isinstance(tree, HoldsModel)
        if is_state and tree.members:
            one = trees.map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)
            specs = layout.specs(dataclasses.replace(one, members=None))
            return [PartitionSpec(None, *x) if any(x) else PartitionSpec() for x in specs]
        model = tree.model if is_state else tree
        trees.require_matches(self.rules, model, "The layout rule")
        parameters = dict(trees.named_arrays(model))
        own = {path: layout._spec(path, leaf) for path, leaf in parameters.items()}

        def follow(path: str, leaf: Any) -> PartitionSpec:
            owner = trees.owner_of(path, leaf, parameters)
            return self._default_spec(leaf) if owner is None else own[owner]

        return [follow(*item) for item in trees.named_arrays(tree)]

    def specs_of_model(self, model: PyTree) -> list[PartitionSpec]:
        # The tree counts as the model, even if it is a `TrainState` itself.
        return [self._spec(path, array) for path, array in trees.named_arrays(model)]

    # Layouts that follow from this one. These are for the step, so the API page leaves them out.

    def keeping(self, tree: PyTree) -> "Layout":
        if isinstance(tree, HoldsModel):
            return self.keeping_arrays_of(tree.model, leading_axes=1 if tree.members else 0)
        return self.keeping_arrays_of(tree)

    def keeping_arrays_of(self, model: PyTree, *, leading_axes: int = 0) -> "Layout":
        # While a step is traced, its arrays no longer say how they are split, but `kept` does.
        kept = {}
        for path, array in trees.named_arrays(model):
            typed = jax.typeof(array) if isinstance(array, Tracer) else array
            sharding = getattr(typed, "sharding", None)
            if isinstance(sharding, NamedSharding) and sharding.mesh.shape == self.mesh.shape:
                spec = trimmed(tuple(sharding.spec)[leading_axes:])
                one = jax.ShapeDtypeStruct(array.shape[leading_axes:], array.dtype)
                has_rule = any(trees.matches(path, pattern) for pattern in self.rules)
                if spec and not has_rule and spec != trimmed(self._spec(path, one)):
                    kept[path] = spec
        return self._replace(kept=self.kept | kept) if kept else self

    def with_auto_axes(self) -> "Layout":
        return self._replace(mesh=_with_axes(self.mesh, AxisType.Auto))

    def on_mesh(self, mesh: Mesh) -> "Layout":
        shards = math.prod(mesh.shape[name] for name in axis_names(self.batch_axis))
        return self._replace(mesh=_with_axes(mesh, AxisType.Auto), batch_shards=shards)

    def _replace(self, **changes: Any) -> "Layout":
        layout = copy.copy(self)
        vars(layout).update(changes)
        layout.replicated = NamedSharding(layout.mesh, PartitionSpec())
        layout.batch_sharding = NamedSharding(layout.mesh, PartitionSpec(layout.batch_axis))
        return layout

    def bytes_per_device(self, tree: PyTree) -> list[int]:
        """What each array of `tree` takes on one device. An EMA's frozen arrays take nothing."""
        sizes, seen = [], set()
        for array, sharding in zip(trees.split(tree)[0], self.shardings(tree), strict=True):
            is_shared = isinstance(tree, HoldsModel) and id(array) in seen
            seen.add(id(array))
            size = math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize
            sizes.append(0 if is_shared else size)
        return sizes

    def table(self, tree: PyTree) -> str:
        """The leaves of a model or a `TrainState`: shape, spec and bytes per device."""
        sizes = self.bytes_per_device(tree)
        leaves = zip(trees.named_arrays(tree), self.shardings(tree), sizes, strict=True)
        rows = [("leaf", "shape", "spec", "bytes per device")]
        for (path, leaf), sharding, size in leaves:
            rows.append((path, trees.describe(leaf), _format_spec(sharding.spec), f"{size:,}"))
        rows.append(("total", "", "", f"{sum(sizes):,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        template = "{{:<{}}}  {{:<{}}}  {{:<{}}}  {{:>{}}}".format(*widths)
        return "\n".join(template.format(*row) for row in rows)

    def __repr__(self) -> str:
        parts = [" × ".join(f"{name} {size}" for name, size in self.mesh.shape.items())]
        if self.fsdp_min_size is not None:
            parts.append("FSDP")
        if self.explicit_axes:
            parts.append("explicit")
        parts += [f"{pattern}: {_format_spec(spec)}" for pattern, spec in self.rules.items()]
        return f"Layout({abridge(parts, limit=3)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.batch_sharding)

    def _spec(self, path: str, leaf: Any) -> PartitionSpec:
        pattern = next((pattern for pattern in self.rules if trees.matches(path, pattern)), None)
        if pattern is None:
            return self.kept[path] if path in self.kept else self._default_spec(leaf)
        spec = self.rules[pattern]
        culprit = f"The layout rule {pattern!r}: {_format_spec(spec)} does not fit {path}"
        culprit += f", {trees.describe(leaf)}"
        if len(spec) > leaf.ndim:
            raise InputError(f"{culprit}, which has fewer axes. Narrow the pattern.")
        for size, axes in zip(leaf.shape, spec, strict=False):
            shards = self._shard_count(axes, culprit)
            if size % shards:
                raise InputError(
                    f"{culprit}: {size} does not divide over {shards} devices. "
                    "Split another axis, or narrow the pattern."
                )
        return spec

    def _default_spec(self, leaf: Any) -> PartitionSpec:
        shape: tuple[int, ...] = leaf.shape
        divisible = [axis for axis, size in enumerate(shape) if size % self._fsdp_shards == 0]
        too_small = self.fsdp_min_size is None or math.prod(shape) < max(self.fsdp_min_size, 1)
        if too_small or not divisible:
            return PartitionSpec()
        longest = max(divisible, key=lambda axis: shape[axis])
        return PartitionSpec(*[None] * longest, self.fsdp_axis)

    def _shard_count(self, axes: str | Sequence[str] | None, user: str) -> int:
        """The number of shards into which the mesh `axes` split an array. Errors name `user`."""
        names = axis_names(axes)
        for name in names:
            if name not in self.mesh.shape:
                raise InputError(
                    f"{user} names the axis {name!r}, which the mesh lacks. "
                    + suggest(name, self.mesh.axis_names)
                )
        return math.prod(self.mesh.shape[name] for name in names)


@typechecked
def data_parallel(devices: Devices = None) -> Layout:
    """Splits the batch over `devices`, each of which holds the whole state.

    This is the default layout of `make_step`, and the right one as long as the model and its
    optimiser state fit on one device. `devices` is a count or a list, and by default all of them.

    >>> layout = et.data_parallel(4)
    >>> layout.bytes_per_device({"weight": np.zeros((1024, 1024), "f4")})  # All 4 MiB.
    [4194304]

    See also: `et.fsdp`, `et.Layout`.
    """
    return Layout(make_mesh(take_devices(devices)))


@typechecked
def fsdp(
    devices: Devices = None, *, min_size: int = FSDP_MIN_SIZE, within: Within = None
) -> Layout:
    """Splits the batch, the parameters, the optimiser state and the EMA over `devices`.

    Give this layout to `make_step` when the state is too large for one device. An array stays
    replicated if it has fewer than `min_size` elements, or if none of its axes can be divided
    evenly among the devices.

    With `within="node"`, each machine of GPUs or each slice of TPUs holds a whole copy of the
    state, split over its own devices. Only gradients then cross the slower network between them.
    With a number as `within`, each group of that many devices holds a copy.

    >>> et.fsdp(4).bytes_per_device({"weight": np.zeros((1024, 1024), "f4")})  # 1 MiB of 4.
    [1048576]
    >>> et.fsdp(8, within=4)
    Layout(replica 2 × data 4, FSDP)

    See also: `et.data_parallel`, `et.Layout`, `et.plan`.
    """
    return layout_of(make_mesh(take_devices(devices), within=within), fsdp_min_size=min_size)


def default_layout() -> Layout:
    """Data parallel on the mesh that the caller has set, or else on all devices."""
    if is_tracing() or (mesh := jax.sharding.get_mesh()).empty:
        return data_parallel()
    return Layout(mesh, batch_axis="data" if "data" in mesh.shape else mesh.axis_names)


def axis_names(axes: str | Sequence[str] | None) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def trimmed(entries: Iterable[Any]) -> PartitionSpec:
    """A spec in its shortest spelling, in which equal ones compare equal."""
    axes = [names[0] if len(names) == 1 else names or None for names in map(axis_names, entries)]
    while axes and axes[-1] is None:
        axes.pop()
    return PartitionSpec(*axes)


def splits_within_groups(layout: Layout) -> bool:
    """Whether FSDP splits the state over fewer devices than the batch is split over."""
    return layout._fsdp_shards < layout.batch_shards


def layout_of(
    mesh: Mesh, rules: Mapping[str, PartitionSpec] | None = None, **options: Any
) -> Layout:
    """The layout for a mesh from `make_mesh`. Replicas split the batch, but not the state."""
    if "replica" in mesh.shape:
        return Layout(mesh, rules, ("replica", "data"), fsdp_axis="data", **options)
    return Layout(mesh, rules, **options)


def take_devices(devices: Devices) -> list[Any]:
    """`devices` as a list. Given a number, it takes equally many from each process."""
    if devices is None:
        return jax.devices()
    if isinstance(devices, Iterable):
        devices = list(devices)
        if not devices:
            raise InputError("The list of devices is empty. Pass None to use all of them.")
        return devices
    available = jax.devices()
    each, rest = divmod(devices, jax.process_count())
    if not 1 <= devices <= len(available) or rest:
        hint = " JAX_NUM_CPU_DEVICES simulates more." if available[0].platform == "cpu" else ""
        possible = range(jax.process_count(), len(available) + 1, jax.process_count())
        raise InputError(f"Cannot use {devices} devices; possible: {abridge(possible)}.{hint}")
    return [d for p in range(jax.process_count()) for d in jax.local_devices(p)[:each]]


def _with_axes(mesh: Mesh, kind: AxisType) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(kind,) * len(mesh.axis_names))


def _format_spec(spec: PartitionSpec) -> str:
    return f"({', '.join(map(str, spec))})" if any(spec) else "replicated"
