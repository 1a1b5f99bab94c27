"""Arranging devices in a mesh, so that those which talk most are joined by the fastest links."""

import collections
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from eqtrain._base.errors import InputError
from eqtrain.sharding.hardware import is_virtual

Within: TypeAlias = int | Literal["node"] | None
"""The devices that share one copy of the state: so many, those of a node, or `None` for all."""


def make_mesh(devices: Sequence[Any], *, within: Within = None, model: int | None = None) -> Mesh:
    """A mesh with the axis `data`, and up to two more.

    Before it comes `replica`, if `within` divides the devices into several groups. After it comes
    `model`, if that has a size. The later an axis, the closer together its devices are.
    """
    group = _group_size(devices, within)
    if group % (model or 1):
        raise InputError(f"model_axis_size is {model}, which does not divide {group} devices.")
    axes = {"replica": len(devices) // group} if group < len(devices) else {}
    axes["data"] = group // (model or 1)
    if model is not None:
        axes["model"] = model
    return Mesh(_arrange(devices, tuple(axes.values())), tuple(axes))


def _group_size(devices: Sequence[Any], within: Within) -> int:
    if within is None:
        return len(devices)
    if within == "node":
        sizes = sorted(set(_node_sizes(devices)))
        if len(sizes) > 1:
            raise InputError(
                f"FSDP within a node needs equally many devices of each, but has {sizes}. "
                "Use whole nodes."
            )
        return sizes[0]
    if within < 1 or len(devices) % within:
        raise InputError(
            f"FSDP within groups of {within} does not divide {len(devices)} devices. "
            "Choose a divisor, or node."
        )
    return within


def _arrange(devices: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    in_order = np.array(devices).reshape(shape)
    sizes = _node_sizes(devices)
    if devices[0].platform == "cpu" or len(set(sizes)) > 1:
        return in_order
    # The nodes go to the first axes, as far as they divide them.
    across, nodes = [], len(sizes)
    for size in shape:
        across.append(math.gcd(size, nodes))
        nodes //= across[-1]
    try:
        if len(sizes) == 1:
            return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        return mesh_utils.create_hybrid_device_mesh(
            [size // part for size, part in zip(shape, across, strict=True)],
            across,
            devices,
            process_is_granule=_node_attribute(devices[0]) == "process_index",
            allow_split_physical_axes=True,
        )
    except (AssertionError, IndexError, NotImplementedError, ValueError):
        return in_order  # Some of a slice's chips need not form a block, and then have no rings.


def _node_sizes(devices: Sequence[Any]) -> list[int]:
    attribute = _node_attribute(devices[0])
    return list(collections.Counter(getattr(x, attribute, 0) for x in devices).values())


def _node_attribute(device: Any) -> str:
    """The attribute that is equal for devices with fast links: a machine's GPUs, or a TPU slice.

    Real GPUs often have a process each, so their `process_index` would not do.
    """
    has_slices = device.platform == "tpu" or (device.platform == "gpu" and not is_virtual(device))
    return "slice_index" if has_slices else "process_index"
