"""Digests of what a function computes, by which a resumed run notices a changed loss or optimiser.

The digest is taken from the function's trace, so it needs no data, no compiler and no device. It
covers the operations and the constants that the result depends on. It ignores their order, the
names of functions, anything that is computed only for metrics, and how arrays are sharded. It does
depend on the versions of JAX and of the libraries that the function calls.
"""

import enum
import hashlib
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from eqtrain._base import trees

# These only call another function, so wrapping code in `jit` or `remat` changes no digest.
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {"sharding_constraint", "copy", "name"}
_SAMPLE_SIZE = 4096


def fingerprint(fn: Callable[..., Any], *shapes: Any) -> str:
    """The digest of `fn` for arguments with these shapes and types."""
    return _digest_alone(jax.make_jaxpr(fn)(*shapes))


def fingerprint_output(step: Any, place: int) -> str:
    """The digest of one output of a traced step.

    The step's own loop over microbatches is read as a call. That leaves out what else the loop
    computes, such as gradients and metrics.
    """
    inputs = [f"argument {n}" for n in range(len(getattr(step, "jaxpr", step).invars))]
    return _hash(_output_digests(step, inputs, _CALLS | {"scan"})[place])


def _digest_alone(jaxpr: Any) -> str:
    """The digest of a traced function, whose arguments are known only by their places."""
    count = len(getattr(jaxpr, "jaxpr", jaxpr).invars)
    return _hash(_output_digests(jaxpr, [f"argument {place}" for place in range(count)]))


def _output_digests(jaxpr: Any, inputs: Sequence[str], calls: Set[str] = _CALLS) -> list[str]:
    """Each value's digest is made from the operation that gives it, and its inputs' digests."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    digests = dict(zip(jaxpr.invars, inputs, strict=True))
    digests.update(zip(jaxpr.constvars, map(_describe_constant, constants), strict=False))

    def read(value: Any) -> str:
        return _describe_constant(value.val) if isinstance(value, Literal) else digests[value]

    for operation in jaxpr.eqns:
        name, outputs = operation.primitive.name, list(map(read, operation.invars))
        if name in calls:
            callee = next(x for x in operation.params.values() if hasattr(x, "eqns"))
            outputs = _output_digests(callee, outputs)
        elif name not in _IDENTITIES:
            options = [(key, _describe_option(x)) for key, x in sorted(operation.params.items())]
            digest = _hash([name, options, outputs])
            outputs = [f"{digest}.{place}" for place in range(len(operation.outvars))]
        digests.update(zip(operation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _describe_option(value: Any) -> Any:
    """Anything but plain data is left out, since its text may hold an address or a device."""
    if hasattr(value, "eqns"):  # The body of a loop, or a branch.
        return _digest_alone(value)
    if isinstance(value, tuple | list):
        return list(map(_describe_option, value))
    return str(value) if isinstance(value, int | float | str | np.dtype | enum.Enum) else None


def _describe_constant(value: Any) -> str:
    """A few rounded numbers, since another device may compute a constant's last bits otherwise."""
    if trees.is_key(value) or not getattr(value, "is_fully_addressable", True):
        return trees.describe(value)
    flat = value if isinstance(value, jax.Array) else np.asarray(value)
    if flat.size > _SAMPLE_SIZE:
        flat = flat.ravel()[:: flat.size // _SAMPLE_SIZE]
    flat = np.asarray(flat).ravel().astype(np.complex128)
    is_finite = np.isfinite(flat)
    finite = flat[is_finite].real + flat[is_finite].imag
    # The weights tell two orders of the same values apart.
    weighted = finite * np.linspace(1, 2, finite.size)
    positive, negative = weighted[weighted > 0].sum(), weighted[weighted < 0].sum()
    return f"{np.shape(value)} {positive:.4g} {negative:.4g} {flat[~is_finite][:1]}"


def _hash(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]
