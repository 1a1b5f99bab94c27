"""Devices that are not there, but for which the real compilers can compile."""

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from eqtrain._base import machine
from eqtrain._base.errors import EqtrainError, InputError, require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.hardware import Gpu, Tpu, named

_GPUS_PER_NODE = 8
_CHIPS_PER_HOST = 4

# Unless it is told all this, libtpu asks a cloud's metadata server, and writes logs and a lock.
_OFFLINE_LIBTPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",  # Any will do: the topology decides what is compiled.
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_CLOUD_VARIABLES = "TPU_", "MEGASCALE_", "ENABLE_RUNTIME_UPTIME_TELEMETRY"


@typechecked
def virtual_devices(kind: str, count: int) -> list[Any]:
    """Describes devices that this machine need not have. A step compiles for them, but cannot run.

    Use them to learn whether a run will fit before you rent the hardware: make a layout of them,
    make a step with that layout, and give the step to `plan`. This needs the extra `plan-cuda` for
    GPUs, and `plan-tpu` for TPUs.

    Args:
        kind: A GPU such as `"a100"`, `"h100"`, `"b200"` or `"rtx4090"`, a MIG slice such as
            `"h100-1g.10gb"`, or a TPU such as `"tpu-v5e"`. The manual lists all.
        count: How many. GPUs come in nodes of eight, so take up to 8 or a multiple of 8. TPUs
            form one slice, so take a power of two. A chip of `"tpu-v7"` is two devices.

    >>> et.fsdp(et.virtual_devices("h100", 16))  # doctest: +SKIP
    Layout(data 16, FSDP)

    See also: `et.plan`, `et.fsdp`.
    """
    require_at_least(1, count=count)
    hardware = named(kind)
    if isinstance(hardware, Gpu):
        if count > _GPUS_PER_NODE and count % _GPUS_PER_NODE:
            raise InputError(
                f"{count} GPUs do not fill nodes of {_GPUS_PER_NODE}. "
                f"Take up to {_GPUS_PER_NODE}, or a multiple of {_GPUS_PER_NODE}."
            )
        return _gpus(hardware, max(count // _GPUS_PER_NODE, 1))[:count]
    if count.bit_count() != 1 or count > hardware.most_devices:
        raise InputError(
            f"No slice of {kind} has {count} devices. "
            f"Take a power of two, up to {hardware.most_devices}."
        )
    return _tpus(hardware, max(count // hardware.devices_per_chip, _CHIPS_PER_HOST))[:count]


@contextlib.contextmanager
def compiling_offline() -> Iterator[None]:
    """Surrounds a compilation for virtual devices, so that it stays within this process.

    JAX's cache of programs is off meanwhile. It may be in a bucket, and a program for virtual
    devices could not be loaded from it again.
    """
    was_enabled = jax.config.jax_enable_compilation_cache  # pyright: ignore[reportAttributeAccessIssue]
    try:
        _enable_compilation_cache(False)
        with _offline_libtpu():
            yield
    finally:
        _enable_compilation_cache(was_enabled)


def _enable_compilation_cache(is_enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", is_enabled)
    compilation_cache.reset_cache()  # Otherwise JAX keeps to what the option said at first.


# Devices from two descriptions of one machine cannot share a program, so the first are kept.
@functools.cache
def _gpus(gpu: Gpu, nodes: int) -> list[Any]:
    plugins = machine.cuda_plugins()
    if not plugins:
        raise _missing_compiler("CUDA", "plan-cuda")
    _start_real_devices()
    describe = functools.partial(
        topologies.get_topology_desc,
        gpu.name,
        "cuda",
        target_config=_target_config(gpu),
        topology=f"{nodes}x1x{_GPUS_PER_NODE}",
    )
    try:
        return describe().devices
    except NotImplementedError:
        # JAX has dropped the plugin for lack of libraries such as cuDNN, which only a run needs.
        with _environment({"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}):
            importlib.import_module(plugins[-1]).initialize()
        return describe().devices


@functools.cache
def _tpus(tpu: Tpu, chips: int) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise _missing_compiler("TPU", "plan-tpu")
    _start_real_devices()
    sides = [2, 2, 1][: tpu.dimensions]
    for _ in range((chips // _CHIPS_PER_HOST).bit_length() - 1):
        sides = sorted(sides)
        sides = sorted([2 * sides[0], *sides[1:]])
    # Unless asked, libtpu takes a v4 chip for two devices, whereas Cloud TPU joins its cores.
    options = {"chip_config_name": "megacore"} if tpu.generation == "v4" else {}
    name = f"{tpu.generation}:{'x'.join(map(str, sides))}"
    with _offline_libtpu():
        try:
            return topologies.get_topology_desc(name, "tpu", **options).devices
        except jax.errors.JaxRuntimeError as error:
            raise EqtrainError(f"This libtpu cannot compile for {name}: {error}") from error


def _start_real_devices() -> None:
    """Starts JAX first, so that it never takes what is set for the virtual devices as real."""
    with contextlib.nullcontext() if machine.has_tpu() else _offline_libtpu():
        jax.devices()


def _missing_compiler(name: str, extra: str) -> EqtrainError:
    return EqtrainError(
        f'This needs the {name} compiler, which is not installed: pip install "eqtrain[{extra}]". '
        "It exists for Linux only."
    )


def _offline_libtpu() -> contextlib.AbstractContextManager[None]:
    of_a_cloud = {name for name in os.environ if name.startswith(_CLOUD_VARIABLES)}
    return _environment(dict.fromkeys(of_a_cloud - {"TPU_LIBRARY_PATH"}) | _OFFLINE_LIBTPU)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables for a while, and removes those whose value is `None`."""

    def assign(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    try:
        assign(variables)
        yield
    finally:
        assign(before)


def _target_config(gpu: Gpu) -> str:
    """The card as XLA's `GpuTargetConfigProto`, in the text format of protocol buffers."""
    major, minor = gpu.compute_capability
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {gpu.cores}
            fpus_per_core: {gpu.units_per_core}
            clock_rate_ghz: {gpu.clock_ghz}
            device_memory_size: {gpu.memory}
            memory_bandwidth: {int(gpu.memory_bandwidth)}
            l2_cache_size: {gpu.l2_cache}
            shared_memory_per_core: {gpu.shared_memory_per_core}
            shared_memory_per_block_optin: {gpu.shared_memory_per_core - 1024}
            shared_memory_per_block: 49152
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {gpu.threads_per_core}
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
