"""`jax.jit`, with the options under which the platform's compiler makes the fastest program."""

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from eqtrain._base import jaxprs
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.modes import advise_on_types, in_auto_mode
from eqtrain.sharding.placement import outside_any_mesh

_VERSION = tuple(map(int, jaxlib.version.__version__.split(".")[:2]))


def compiler_options(
    platform: str, *, is_brief: bool = False, is_serial: bool = False
) -> dict[str, Any]:
    """XLA's options for one of our programs.

    An unknown name is an error, and names do change. So a version of jax that is newer than those
    we have tried gets none.

    A program that `is_brief` takes longer to optimise than it will ever run. One that `is_serial`
    has operations so small that handing them to other cores takes longer than they do. An option
    that the user has set in `XLA_FLAGS` is left out, since ours would overrule it.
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
    if is_serial:
        options["xla_cpu_multi_thread_eigen"] = False
    if is_brief:
        options["xla_backend_optimization_level"] = 0
        if _VERSION == (0, 10):  # Its older code generator then takes half the time.
            options["xla_cpu_use_fusion_emitters"] = False
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if f"--{name}=" not in flags}


class Jitted:
    """`jax.jit` of a function that runs under a layout's mesh, with Auto axes.

    It works whatever mesh the caller has set. Inside a caller's own `jit`, it goes without donation
    and without `compiler_options`, which only the outermost may have.

    Args:
        fn: The function.
        layout: Its devices.
        in_specs: How the arguments are split, where `None` takes one as it comes.
        out_specs: How the results are split, or `None` to leave that to the compiler.
        donate: Whether the first argument is donated.
        tuning: The options of `compiler_options`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        layout: Layout,
        in_specs: PyTree,
        out_specs: PyTree,
        *,
        donate: bool = False,
        **tuning: bool,
    ) -> None:
        def shardings(mesh: Mesh) -> dict[str, Any]:
            specs = {"in_shardings": in_specs, "out_shardings": out_specs}
            return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

        options = compiler_options(layout.platform, **tuning)
        self._options: dict[str, Any] = shardings(layout.mesh) | {"compiler_options": options}
        types = PartitionSpec() if out_specs is None else out_specs
        donated = 0 if donate else ()
        whole = in_auto_mode(fn, layout, types)
        self._outermost = jax.jit(whole, donate_argnums=donated, **self._options)
        inner = jax.jit(fn, **shardings(layout.with_auto_axes().mesh))
        self._nested = in_auto_mode(inner, layout, types)
        self._layout = layout
        self._compilers: list[threading.Thread] = []

    def __call__(self, *args: Any) -> Any:
        if jaxprs.is_tracing():
            return self._nested(*args)
        while self._compilers:
            self._compilers.pop().join()
        try:
            with outside_any_mesh():
                return self._outermost(*args)
        except Exception as error:  # It may come from the backward pass, or from lowering.
            advise_on_types(error, self._layout)
            raise

    def trace(self, *args: Any) -> jax.stages.Traced:
        """A call with such arguments shares this trace."""
        with outside_any_mesh():
            return self._outermost.trace(*args)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        with outside_any_mesh():
            return self._outermost.lower(*args)

    def replaced(self, fn: Callable[..., Any]) -> "Jitted":
        """`fn`, which was made from a `trace`, with the same shardings but without donation."""
        other = copy.copy(self)
        other._outermost, other._compilers = jax.jit(fn, **self._options), []
        return other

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
