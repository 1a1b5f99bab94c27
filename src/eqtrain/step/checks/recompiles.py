"""Saying why a step is being compiled again."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import abridge, warn


class RecompileWatch:
    """Sees the inputs of each trace, and warns once for each leaf that forces a new one.

    A batch's axes after the first may change between the declared `lengths` without a warning.
    """

    def __init__(self, lengths: Collection[int]) -> None:
        self._lengths = lengths
        self.reset()

    def reset(self) -> None:
        self._previous: dict[str, str] | None = None
        self._reported: set[str] = set()

    def see(self, **inputs: PyTree) -> None:
        current = dict(static_facts(inputs, ""))
        previous, self._previous = self._previous, current
        if previous is None:
            return
        changes = {
            path: f"{path} changed from {previous.get(path, 'absent')} "
            f"to {current.get(path, 'absent')}"
            for path in previous | current
            if self._undeclared(path, previous) != self._undeclared(path, current)
        }
        if changes.keys() - self._reported:
            self._reported |= changes.keys()
            warn(
                f"The step is being recompiled, because {abridge(changes.values(), limit=4)}. "
                "Keep shapes and types constant, and hold values that change in arrays. "
                "If you pad to a few lengths on purpose, declare them as make_step(lengths=...)."
            )

    def _undeclared(self, path: str, facts: dict[str, str]) -> str | None:
        """The fact at `path`, with a star for each declared length, as in `int32[8,*]`."""
        fact = facts.get(path)
        if fact is None or path.partition(".")[0] != "batch":
            return fact
        return re.sub(r"(?<=,)\d+", lambda n: "*" if int(n[0]) in self._lengths else n[0], fact)


def static_facts(
    node: Any, path: str, describe: Callable[[Any], str] = repr
) -> Iterator[tuple[str, str]]:
    """What `jit` specialises on: shapes, types, other leaves, and modules' static fields."""
    if trees.is_array(node):
        weak = " (weakly typed)" if getattr(node, "weak_type", False) else ""
        yield path, trees.describe(node) + weak
    elif jax.tree_util.all_leaves([node]):
        yield path, describe(node)
    elif dataclasses.is_dataclass(node):
        # The stored value comes first, since reading a matrix that LoRA has adapted computes it.
        stored = getattr(node, "__dict__", {})
        for name in (field.name for field in dataclasses.fields(node)):
            value = stored[name] if name in stored else getattr(node, name)
            yield from static_facts(value, trees.join(path, name), describe)
    else:
        for key_path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            yield from static_facts(child, trees.join(path, trees.dotted(key_path)), describe)
