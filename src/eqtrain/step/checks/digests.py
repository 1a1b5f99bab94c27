"""Digests of what a function computes, by which a resumed run notices a changed loss or optimiser.

The digest is taken from the function's trace, so it needs no data, no compiler and no device. It
covers the operations and the constants that the result depends on. It ignores their order, the
names of functions, anything that is computed only for metrics, and how arrays are sharded. It does
depend on the versions of JAX and of the libraries that the function calls.
"""

import enum
import hashlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import jaxprs, trees

_IDENTITIES = {"sharding_constraint", "reshard", "copy", "name"}
_SAMPLE_SIZE = 4096


def digest(fn: Callable[[PyTree], Any], like: PyTree) -> str:
    """The digest of `fn` for an argument with these shapes and types."""
    shapes, skeleton = trees.split(like)
    return _digest_alone(jax.make_jaxpr(lambda arrays: fn(skeleton.fill(arrays)))(shapes))


def digest_of_outputs(step: Any, places: int | list[int]) -> str:
    """The digest of one output, or of several, of a traced step.

    The step's own loop over microbatches is read as a call. That leaves out what else the loop
    computes, such as gradients and metrics.
    """
    inputs = [f"argument {n}" for n in range(len(jaxprs.opened(step)[0].invars))]
    outputs = _output_digests(step, inputs, {*jaxprs.CALLS, "scan"})
    return _hash(jax.tree.map(outputs.__getitem__, places))


def _digest_alone(jaxpr: Any) -> str:
    """The digest of a traced function, whose arguments are known only by their places."""
    count = len(jaxprs.opened(jaxpr)[0].invars)
    return _hash(_output_digests(jaxpr, [f"argument {place}" for place in range(count)]))


def _output_digests(
    jaxpr: Any, inputs: Sequence[str], calls: Container[str] = jaxprs.CALLS
) -> list[str]:
    """Each value's digest is made from the operation that gives it, and its inputs' digests."""
    jaxpr, constants = jaxprs.opened(jaxpr)
    digests = dict(zip(jaxpr.invars, inputs, strict=True))
    digests.update(zip(jaxpr.constvars, map(_describe_constant, constants), strict=False))

    def read(value: Any) -> str:
        return (
            _describe_constant(value.val) if isinstance(value, jaxprs.Literal) else digests[value]
        )

    for operation in jaxpr.eqns:
        name, outputs = operation.primitive.name, list(map(read, operation.invars))
        if name in calls:  # So wrapping code in `jit` or `remat` changes no digest.
            outputs = _output_digests(jaxprs.functions_in(operation)[0], outputs, calls)
        elif name not in _IDENTITIES:
            options = [(key, _describe_option(x)) for key, x in sorted(operation.params.items())]
            own = _hash([name, options, outputs])
            outputs = [f"{own}.{place}" for place in range(len(operation.outvars))]
        digests.update(zip(operation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _describe_option(value: Any) -> Any:
    """Anything but plain data is left out, since its text may hold an address or a device."""
    if jaxprs.is_jaxpr(value):  # The body of a loop, or a branch.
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
