"""Which accelerators this machine has, and which compilers, found out without importing JAX."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

_CUDA_PLUGIN = "jax_plugins.xla_cuda"


def cuda_plugins() -> list[str]:
    """The modules of JAX's installed CUDA plugins, oldest first."""
    return sorted(name for name in _plugins() if name.startswith(_CUDA_PLUGIN))


def has_tpu() -> bool:
    return _has_device_file("accel[0-9]*", "vfio/[0-9]*")


def runs_on_cpu() -> bool:
    """Whether JAX will compute on the CPU. If in doubt, the answer is no."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] == "cpu"
    has_gpu = _has_device_file("nvidia[0-9]*", "nvidiactl", "dxg")
    if any(has_gpu or not name.startswith(_CUDA_PLUGIN) for name in _plugins()):
        return False
    return not (has_tpu() and _is_installed("libtpu"))


def keep_compilers_idle() -> None:
    """Keeps JAX from starting an accelerator's compiler on a machine that has only a CPU.

    The compilers that planning needs are also those that drive the hardware. JAX would try each,
    and print a page of errors before it settles for the CPU. So it is told to take the CPU at once.
    That goes through its configuration, because a job that this process submits to another machine
    would inherit an environment variable.
    """
    has_compiler = _is_installed("libtpu") or _is_installed("jax_plugins")
    if not has_compiler or "JAX_PLATFORMS" in os.environ or not runs_on_cpu():
        return
    if "jax" in sys.modules:
        _choose_cpu()
    else:
        sys.meta_path.insert(0, _ImportWatch())


class _ImportWatch:
    """Chooses the CPU while JAX is being imported, once its configuration exists, and then goes."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        if fullname == "jax.numpy":
            _choose_cpu()
            # Python is looping over the list, and would skip a finder if it changed in place.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def _choose_cpu() -> None:
    config = sys.modules["jax"].config
    if config.jax_platforms is None:
        config.update("jax_platforms", "cpu")


def _plugins() -> set[str]:
    """The modules that JAX will load as plugins, found in the two ways that it finds them."""
    import pkgutil
    from importlib.metadata import entry_points

    package = importlib.util.find_spec("jax_plugins")
    folders = list(package.submodule_search_locations or ()) if package else []
    inside = {module.name for module in pkgutil.iter_modules(folders, "jax_plugins.")}
    return inside | {entry.value for entry in entry_points(group="jax_plugins")}


def _is_installed(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _has_device_file(*patterns: str) -> bool:
    return any(any(Path("/dev").glob(pattern)) for pattern in patterns)
