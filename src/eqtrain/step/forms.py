"""Whether a pytree can stand where a compiled step has another."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.matcher import listing
from eqtrain.step.checks.recompiles import static_facts


def in_form_of(old: PyTree, new: PyTree, path: str) -> tuple[PyTree, str]:
    """`new`, whose untyped values have the types of `old`, and a list of what still differs."""
    if jax.tree.structure(new) == jax.tree.structure(old):
        new = jax.tree.map(_typed_like, new, old)
        if _form(new) == _form(old):
            return new, ""
    before, after = dict(static_facts(old, path)), dict(static_facts(new, path))
    lines = [
        f"{path}: {before.get(path, 'absent')} would become {after.get(path, 'absent')}"
        for path in before | after
        if before.get(path) != after.get(path)
    ]
    return new, listing(lines or ["a container or a module is of another class"])


def _typed_like(new: Any, old: Any) -> Any:
    """Gives the type of `old` to a value that has none on a device, such as the number 0.01."""
    if new is old or not trees.is_array(old) or trees.is_key(old):
        return new
    is_untyped = isinstance(new, bool | int | float | np.ndarray | np.generic)
    if not (is_untyped or getattr(new, "weak_type", False)):
        return new
    loses_fractions = trees.is_float(jnp.asarray(new)) and not jnp.issubdtype(old, jnp.inexact)
    return jnp.asarray(new) if loses_fractions else jnp.array(new, old.dtype)


def _form(tree: PyTree) -> tuple[Any, ...]:
    arrays, skeleton = trees.split(tree)
    return skeleton, [(array.shape, array.dtype) for array in arrays]
