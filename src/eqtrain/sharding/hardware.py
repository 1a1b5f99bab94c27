"""The accelerators that eqtrain knows, with their makers' published figures."""

import dataclasses
import os
import re
from typing import Any

from eqtrain._base.errors import InputError

_MIB, _GIB = 2**20, 2**30

# The CUDA context and NCCL's buffers lie outside the memory that JAX manages.
USABLE_GPU_SHARE = 0.95
DEFAULT_GPU_SHARE = 0.75
"""What JAX takes of a GPU's memory, unless `XLA_CLIENT_MEM_FRACTION` says otherwise."""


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
    compute_capability: tuple[int, int]
    cores: int
    units_per_core: int = 128
    shared_memory_per_core: int = 102_400
    threads_per_core: int = 1536
    l2_cache: int
    clock_ghz: float
    cores_per_slice: int | None = None
    """Those of the smallest part, if MIG can divide the card."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu(Hardware):
    generation: str
    """Its name in libtpu."""
    dimensions: int
    """Whether its chips are connected in a plane or in space."""
    most_devices: int
    """The largest power of two that fits in one slice."""
    devices_per_chip: int = 1


_A100 = Gpu(
    name="NVIDIA A100-SXM4-80GB",
    device_kind=r"NVIDIA A100(?!.*40GB).*",
    memory=85_051_572_224,
    peak_flops=312e12,
    memory_bandwidth=2039e9,
    link_bandwidth=300e9,
    compute_capability=(8, 0),
    cores=108,
    units_per_core=64,
    shared_memory_per_core=167_936,
    threads_per_core=2048,
    l2_cache=40 * _MIB,
    clock_ghz=1.41,
    cores_per_slice=14,
)
_H100 = Gpu(
    name="NVIDIA H100 80GB HBM3",
    device_kind=r"NVIDIA H100(?!.*(PCIe|NVL)).*",  # Those two have lower peaks.
    memory=84_942_979_072,
    peak_flops=989e12,
    memory_bandwidth=3352e9,
    link_bandwidth=450e9,
    compute_capability=(9, 0),
    cores=132,
    shared_memory_per_core=233_472,
    threads_per_core=2048,
    l2_cache=50 * _MIB,
    clock_ghz=1.98,
    cores_per_slice=16,
)
_B200 = dataclasses.replace(
    _H100,
    name="NVIDIA B200",
    device_kind="NVIDIA B200",
    memory=191_502_876_672,
    peak_flops=2250e12,
    memory_bandwidth=7672e9,
    link_bandwidth=900e9,
    compute_capability=(10, 0),
    cores=148,
    l2_cache=132_644_864,
    clock_ghz=1.965,
    cores_per_slice=18,
)
# The name; GB of memory that CUDA offers; TFLOP/s with sums in float32; GB/s from memory and over
# the link; the compute capability; the cores; MiB of cache; and GHz.
_SMALLER_CARDS = {
    "l4": ("L4", 23.6, 121, 300, 32, (8, 9), 58, 48, 2.04),
    "l40s": ("L40S", 47.6, 362, 864, 32, (8, 9), 142, 96, 2.52),
    "a6000": ("RTX A6000", 51.0, 154.8, 768, 56, (8, 6), 84, 6, 1.8),
    "rtx3090": ("GeForce RTX 3090", 25.3, 71, 936, 56, (8, 6), 82, 6, 1.695),
    "rtx4090": ("GeForce RTX 4090", 25.3, 165.2, 1008, 32, (8, 9), 128, 72, 2.52),
    "rtx5090": ("GeForce RTX 5090", 33.6, 209.5, 1792, 64, (12, 0), 170, 96, 2.41),
}


def _smaller_card(name: str, *figures: Any) -> Gpu:
    memory, peak, bandwidth, link, capability, cores, cache, clock = figures
    return Gpu(
        name=f"NVIDIA {name}",
        device_kind=f"NVIDIA {name}",
        memory=int(memory * 1e9),
        peak_flops=peak * 1e12,
        memory_bandwidth=bandwidth * 1e9,
        link_bandwidth=link * 1e9,
        compute_capability=capability,
        cores=cores,
        l2_cache=cache * _MIB,
        clock_ghz=clock,
    )


HARDWARE: dict[str, Gpu | Tpu] = {
    "a100": _A100,
    "a100-40gb": dataclasses.replace(
        _A100,
        name="NVIDIA A100-SXM4-40GB",
        device_kind=r"NVIDIA A100.*40GB",
        memory=42_298_834_944,
        memory_bandwidth=1555e9,
    ),
    "h100": _H100,
    "h200": dataclasses.replace(
        _H100,
        name="NVIDIA H200",
        device_kind="NVIDIA H200",
        memory=151_397_597_184,
        memory_bandwidth=4800e9,
    ),
    "b200": _B200,
    **{kind: _smaller_card(*figures) for kind, figures in _SMALLER_CARDS.items()},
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
        device_kind=r"TPU7x?",
        memory=int(94.75 * _GIB),
        peak_flops=2307e12 / 2,
        memory_bandwidth=7400e9 / 2,
        link_bandwidth=600e9,
        dimensions=3,
        most_devices=16384,
        devices_per_chip=2,
    ),
    "tpu-v8i": Tpu(
        generation="tpu8i",
        device_kind="TPU8i",
        memory=309 * 10**9 // 2,
        peak_flops=1101e12 / 2,
        memory_bandwidth=8600e9 / 2,
        link_bandwidth=1200e9,
        dimensions=3,
        most_devices=2048,
        devices_per_chip=2,
    ),
    "tpu-v8t": Tpu(
        generation="tpu8t",
        device_kind="TPU8t",
        memory=231 * 10**9,
        peak_flops=996e12,
        memory_bandwidth=6400e9,
        link_bandwidth=2400e9,
        dimensions=3,
        most_devices=8192,
    ),
}


def named(kind: str) -> Gpu | Tpu:
    """The hardware of a name such as `h100`, or `h100-1g.10gb` for a MIG slice."""
    card, _, profile = kind.rpartition("-")
    if found := HARDWARE.get(kind) or _slice_of(HARDWARE.get(card), profile):
        return found
    raise InputError(
        f"There is no hardware called {kind!r}. Choose from: {', '.join(HARDWARE)}, or a MIG slice "
        "such as h100-1g.10gb."
    )


def hardware_of(device: Any) -> Gpu | Tpu | None:
    """The figures of a real or virtual device, if they are known."""
    kind, _, profile = device.device_kind.partition(" MIG ")
    known = next((x for x in HARDWARE.values() if re.fullmatch(x.device_kind, kind)), None)
    return _slice_of(known, profile, getattr(device, "core_count", None)) if profile else known


def _slice_of(card: Hardware | None, profile: str, cores: int | None = None) -> Gpu | None:
    found = re.match(r"([1-7])g\.(\d+)gb", profile)
    if not (found and isinstance(card, Gpu) and card.cores_per_slice):
        return None
    cores = cores or int(found[1]) * card.cores_per_slice
    # A profile rounds its memory up, and has a whole number of eighths of the card's.
    eighths = min(round(8 * int(found[2]) * _GIB / card.memory), 8)
    return dataclasses.replace(
        card,
        name=f"{card.name} MIG {profile}",
        cores=cores,
        peak_flops=card.peak_flops * cores / card.cores,
        memory=int(0.92 * card.memory * eighths / 8),
        memory_bandwidth=card.memory_bandwidth * eighths / 8,
    )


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
