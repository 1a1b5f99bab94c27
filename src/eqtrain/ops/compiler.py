"""`jax.jit`, with the options under which the platform's compiler makes the fastest program."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version

from eqtrain._base import jaxprs

_VERSION = tuple(map(int, jaxlib.version.__version__.split(".")[:2]))


def compiler_options(platform: str, *, is_brief: bool = False) -> dict[str, Any]:
    """XLA's options for one of our programs.

    An unknown name is an error, and names do change. So a version of jax that is newer than those
    we have tried gets none.

    A program that `is_brief` takes longer to optimise than it will ever run. An option that
    the user has set in `XLA_FLAGS` is left out, since ours would overrule it.
    """
    if platform != "cpu" or _VERSION > (0, 12):
        return {}
    # Where a processor has vectors of 512 bits, XLA would otherwise use half of each.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if _VERSION == (0, 10):
        # This version hands convolutions to YNNPACK, which runs most of them on a single core.
        # Left out of this list, they go to Eigen, which uses all cores.
        kinds = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT", "LIBRARY_FUSION_TYPE_REDUCE"
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(kinds)
    if is_brief:
        options["xla_backend_optimization_level"] = 0
        if _VERSION == (0, 10):  # Its older code generator then takes half the time.
            options["xla_cpu_use_fusion_emitters"] = False
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if f"--{name}=" not in flags}


class Jitted:
    """`jax.jit(fn, **options)` with the `compiler_options` of `platform`.

    Only the outermost `jit` may have those. So inside a caller's own, this goes without them.
    """

    def __init__(
        self, fn: Callable[..., Any], platform: str, *, is_brief: bool = False, **options: Any
    ) -> None:
        tuning = compiler_options(platform, is_brief=is_brief)
        self._outermost = jax.jit(fn, compiler_options=tuning, **options)
        self._nested = jax.jit(fn, **options)
        self.trace, self.lower = self._outermost.trace, self._outermost.lower
        self._compilers: list[threading.Thread] = []

    def __call__(self, *args: Any) -> Any:
        while self._compilers:
            self._compilers.pop().join()
        return (self._nested if jaxprs.is_tracing() else self._outermost)(*args)

    def compile_ahead(self, *args: Any) -> None:
        """Traces for such arguments now, and compiles on a thread. JAX keeps the result."""
        lowered = self.lower(*args)

        def compile_quietly() -> None:
            with contextlib.suppress(Exception):  # The call will raise it, where it can be handled.
                lowered.compile()

        # It is never a daemon, since XLA can crash if the interpreter exits in mid-compilation.
        compiler = threading.Thread(target=compile_quietly, name="eqtrain-compiler", daemon=False)
        compiler.start()
        self._compilers.append(compiler)  # One that could not be started cannot be waited for.


def can_compile_ahead(platform: str) -> bool:
    """Whether a program may be compiled while another runs.

    A GPU's compiler times kernels on the device, with its memory and together with other processes.
    """
    return platform == "cpu" and jax.process_count() == 1 and not jaxprs.is_eager()
