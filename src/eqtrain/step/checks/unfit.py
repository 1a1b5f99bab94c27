"""Refusing a 64-bit value of a batch that did not fit its 32 bits, if the program reads it.

One that nothing reads, such as an example's id, does no harm.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from eqtrain._base import jaxprs
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.sharding.narrow import lost_values

_READS: weakref.WeakKeyDictionary[Any, dict[Any, list[bool]]] = weakref.WeakKeyDictionary()


def require_fitting(
    batch: Batch,
    program: Any,
    arrays: list[Any],
    *others: Any,
    relabel: Callable[[Batch], Batch] = lambda x: x,
) -> None:
    """`batch` is as it was placed. The `program` takes `(arrays, relabel(batch), *others)`."""
    for position, problem in lost_values(batch):
        known, structure = _READS.setdefault(program, {}), jax.tree.structure(batch)
        if structure not in known:
            with jax.disable_jit(False):
                traced = program.trace(arrays, relabel(batch), *others)
            known[structure] = jaxprs.pruned(traced.jaxpr)[1]
        if known[structure][len(arrays) + position]:
            raise InputError(problem)
