"""The accelerators that eqtrain knows, with their makers' published figures."""

import dataclasses
import os
import re
from typing import Any

from eqtrain._base.errors import InputError

_GIB = 2**30

# The CUDA context and NCCL's buffers lie outside the memory that JAX manages.
USABLE_GPU_SHARE = 0.95
DEFAULT_GPU_SHARE = 0.75
"""What JAX takes of a GPU's memory, unless `XLA_PYTHON_CLIENT_MEM_FRACTION` says otherwise."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device, as JAX counts devices."""

    device_kind: str
    """A regular expression for the `device_kind` that JAX reports."""
    memory: int
    peak_flops: float
    """Per second, for dense products in bfloat16."""
    memory_bandwidth: float
    """In bytes per second."""
    link_bandwidth: float
    """The bytes per second that it can send over all of its fastest links together."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu(Hardware):
    """An NVIDIA card, with what its compiler has to be told when the card is not there."""

    name: str
    compute_capability: int
    cores: int
    units_per_core: int
    shared_memory_per_core: int
    l2_cache: int
    clock_ghz: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu(Hardware):
    generation: str
    """Its name in libtpu."""
    dimensions: int
    """Whether its chips are connected in a plane or in space."""
    most_devices: int
    """The largest power of two that fits in one slice."""
    devices_per_chip: int = 1


HARDWARE: dict[str, Gpu | Tpu] = {
    "a100": Gpu(
        name="NVIDIA A100-SXM4-80GB",
        device_kind=r"NVIDIA A100.*",
        memory=85_051_572_224,
        peak_flops=312e12,
        memory_bandwidth=2039e9,
        link_bandwidth=300e9,
        compute_capability=8,
        cores=108,
        units_per_core=64,
        shared_memory_per_core=167_936,
        l2_cache=40 * 2**20,
        clock_ghz=1.41,
    ),
    "h100": Gpu(
        name="NVIDIA H100 80GB HBM3",
        device_kind=r"NVIDIA H100(?!.*(PCIe|NVL)).*",  # Those two have lower peaks.
        memory=84_942_979_072,
        peak_flops=989e12,
        memory_bandwidth=3352e9,
        link_bandwidth=450e9,
        compute_capability=9,
        cores=132,
        units_per_core=128,
        shared_memory_per_core=233_472,
        l2_cache=50 * 2**20,
        clock_ghz=1.98,
    ),
    "tpu-v4": Tpu(
        generation="v4",
        device_kind=r"TPU v4",
        memory=int(30.75 * _GIB),
        peak_flops=275e12,
        memory_bandwidth=1230e9,
        link_bandwidth=300e9,
        dimensions=3,
        most_devices=4096,
    ),
    "tpu-v5e": Tpu(
        generation="v5e",
        device_kind=r"TPU v5( lite|e)",
        memory=int(15.75 * _GIB),
        peak_flops=197e12,
        memory_bandwidth=820e9,
        link_bandwidth=200e9,
        dimensions=2,
        most_devices=256,
    ),
    "tpu-v5p": Tpu(
        generation="v5p",
        device_kind=r"TPU v5p?",
        memory=int(95.74 * _GIB),
        peak_flops=459e12,
        memory_bandwidth=2765e9,
        link_bandwidth=600e9,
        dimensions=3,
        most_devices=4096,
    ),
    "tpu-v6e": Tpu(
        generation="v6e",
        device_kind=r"TPU v6( lite|e)",
        memory=int(31.25 * _GIB),
        peak_flops=918e12,
        memory_bandwidth=1640e9,
        link_bandwidth=448e9,
        dimensions=2,
        most_devices=256,
    ),
    "tpu-v7": Tpu(
        generation="tpu7x",
        device_kind=r"TPU7x",
        memory=int(94.75 * _GIB),
        peak_flops=2307e12 / 2,
        memory_bandwidth=7400e9 / 2,
        link_bandwidth=600e9,
        dimensions=3,
        most_devices=16384,
        devices_per_chip=2,
    ),
}


def require_known(kind: str) -> None:
    if kind not in HARDWARE:
        raise InputError(
            f"There is no hardware called {kind!r}. Choose from: {', '.join(HARDWARE)}."
        )


def hardware_of(device: Any) -> Gpu | Tpu | None:
    """The figures of a real or virtual device, if they are known."""
    known = (x for x in HARDWARE.values() if re.fullmatch(x.device_kind, device.device_kind))
    return next(known, None)


def is_virtual(device: Any) -> bool:
    """Whether programs can be compiled for `device`, but not run on it."""
    return device.client.runtime_type == "compile_only_runtime"


def capacity_of(device: Any) -> int:
    """The bytes that a run can use on `device`. Simulated CPU devices share their machine's."""
    hardware = hardware_of(device)
    if hardware is not None and is_virtual(device):
        return int(hardware.memory * (USABLE_GPU_SHARE if isinstance(hardware, Gpu) else 1))
    local = device.client.local_devices()
    if limit := (local[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // len(local)
