"""Counting the floating-point operations of a traced function.

The compilers' own counts cannot serve: CUDA's is empty, and the others take a loop for one trip.
"""

import math
import weakref
from typing import Any

from eqtrain._base import jaxprs

# Counting takes as long as dozens of small steps, and each call of `fit` asks again.
_COUNTS: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def count_flops(traced: jaxprs.Jaxpr, platform: str) -> int:
    """The operations of the matrix products and convolutions, over all devices together.

    A multiplication and its addition count as two. What is rematerialised counts again, and what
    no result needs does not count. A `scan` counts by its length, a `while_loop` once, and a `cond`
    by its costliest branch. `platform`, such as `"cuda"`, decides `platform_dependent`.
    """
    counts = _COUNTS.setdefault(traced.jaxpr, {})
    if platform not in counts:
        counts[platform] = _of_jaxpr(jaxprs.pruned(traced)[0], platform)
    return counts[platform]


def _of_jaxpr(jaxpr: Any, platform: str) -> int:
    return sum(_of_operation(op, platform) for op in jaxpr.eqns)


def _of_operation(op: Any, platform: str) -> int:
    name, options = op.primitive.name, op.params
    if name == "dot_general":
        (contracted, _), _ = options["dimension_numbers"]
        terms = math.prod(op.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * terms * op.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel, features = op.invars[1].aval.shape, options["dimension_numbers"].rhs_spec[0]
        terms = math.prod(size for axis, size in enumerate(kernel) if axis != features)
        # The zeros that a transposed convolution puts between its inputs are no work.
        return 2 * terms * op.outvars[0].aval.size // math.prod(options["lhs_dilation"])
    if name == "cond":
        return max(_of_jaxpr(branch, platform) for branch in _possible_branches(op, platform))
    if name == "pallas_call" and options.get("cost_estimate") is not None:
        return options["cost_estimate"].flops
    return _repeats(op) * sum(_of_jaxpr(inner, platform) for inner in jaxprs.functions_in(op))


def _possible_branches(op: Any, platform: str) -> list[Any]:
    branches, platforms = op.params["branches"], op.params.get("branches_platforms")
    if platforms is None:
        return branches
    # The default branch, which has no platforms, comes last.
    pairs = zip(branches, platforms, strict=True)
    return [next((x for x, names in pairs if names is None or platform in names), branches[-1])]


def _repeats(op: Any) -> int:
    """How often an operation runs the functions inside it."""
    match op.primitive.name:
        case "scan":
            return op.params["length"]
        case "shard_map":
            mesh = op.params["mesh"]
            manual = op.params.get("newly_manual_axes", op.params.get("manual_axes"))
            return math.prod(mesh.shape[axis] for axis in manual)
        case "pallas_call":
            return math.prod(n for n in op.params["grid_mapping"].grid if isinstance(n, int))
        case _:
            return 1
