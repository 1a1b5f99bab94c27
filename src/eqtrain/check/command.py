"""The command `eqtrain check`. It imports JAX only once it runs, so that `--help` is quick."""

import functools
import importlib.metadata
import json
import os
import platform
import re
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eqtrain._base import files
from eqtrain._base.errors import EqtrainError, InputError, require_at_least
from eqtrain._base.sharing import shareable
from eqtrain._base.units import in_seconds, with_prefix

_PACKAGES = r"eqtrain|equinox|jax.*|libtpu|numpy|nvidia-.*|optax|orbax-checkpoint"
# The report is meant to be sent to others, so it has no variable that might hold a path or a key.
_VARIABLES = "JAX_DEFAULT_MATMUL_PRECISION", "JAX_PLATFORMS"
_VARIABLES += "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"


def check(
    *,
    output: Path = Path("eqtrain-check.json"),
    seconds: float = 10.0,
    width: int | None = None,
    overwrite: bool = False,
) -> None:
    """Checks the promises and measures the speed on this machine's devices, and writes a report.

    Args:
        output: The report to write.
        seconds: About how long each of the four timings lasts.
        width: The width of the large model, and its batch on each device. By default 4096 on an
            accelerator, and 512 on a CPU.
        overwrite: Replace the report if it exists.
    """
    require_at_least(0, seconds=seconds)
    require_at_least(1, width=width)
    if output.is_dir() or (output.exists() and not overwrite):
        raise InputError(f"{output} exists. Choose another --output, or add --overwrite.")

    import jax

    from eqtrain.check.promises import PROMISES
    from eqtrain.check.speed import compare

    report: dict[str, Any] = {"machine": _describe_machine(), "promises": {}, "speed": {}}
    print(f"Checking {jax.device_count()} × {jax.devices()[0].device_kind}")
    is_cpu = jax.default_backend() == "cpu"
    width = width or (512 if is_cpu else 4096)
    precision = "f32" if is_cpu else "bf16"
    sizes = {
        "small": {"width": 32, "per_device": 32, "precision": "f32", "from_host": True},
        "large": {"width": width, "per_device": width, "precision": precision, "from_host": False},
    }
    parts = [("promises", fn.__name__, functools.partial(_judge, fn)) for fn in PROMISES]
    for name, size in sizes.items():
        parts.append(("speed", name, functools.partial(compare, **size, seconds=seconds)))

    failed = []
    for section, name, run in parts:
        _write(output, report)  # If a device crashes the process, the results so far are kept.
        result = report[section][name] = _attempt(run)
        print(f"{name.replace('_', ' '):<16}{_summarize(result)}", flush=True)
        if "error" in result or result.get("kept") is False:
            failed.append(name)
    _write(output, report)
    print(f"Wrote {output}")
    if failed:
        raise EqtrainError(f"These checks failed: {', '.join(failed)}. Please send us {output}.")


def _judge(promise: Callable[[], Any]) -> dict[str, Any]:
    import jax

    # An accelerator's default rounds products so coarsely that it could hide a real difference.
    with jax.default_matmul_precision("highest"):
        comparison = promise()
    return {"kept": comparison.difference <= comparison.allowed, **vars(comparison)}


def _attempt(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The result of one check, or its error, so that the other checks still run."""
    start = time.perf_counter()
    try:
        result = run()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = [f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames]
        result = {"error": f"{type(error).__name__}: {error}", "traceback": where}
    return result | {"seconds": round(time.perf_counter() - start, 1)}


def _summarize(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"FAILED with {result['error'].splitlines()[0]}"
    if "kept" in result:
        verdict = "kept" if result["kept"] else "BROKEN"
        return f"{verdict}, with a difference of {result['difference']:.1e}"
    return (
        f"a step of fit takes {in_seconds(result['seconds_per_step']['fit'])}, "
        f"{result['ratio']:.2f} times a hand-written one, "
        f"at {with_prefix(result['flops_per_second'], 'FLOP/s')}"
    )


def _describe_machine() -> dict[str, Any]:
    import jax

    installed = {x.name or "": x.version for x in importlib.metadata.distributions()}
    return {
        "devices": [device.device_kind for device in jax.devices()],
        "backend": jax.devices()[0].client.platform_version,
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "packages": {k: v for k, v in sorted(installed.items()) if re.fullmatch(_PACKAGES, k)},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _write(output: Path, report: dict[str, Any]) -> None:
    files.replace_text(output, json.dumps(shareable(report), indent=2) + "\n")
