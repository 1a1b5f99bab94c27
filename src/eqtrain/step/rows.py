"""Which leaves of a batch have a row for each example."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from eqtrain._base import trees
from eqtrain._base.errors import InputError, suggest
from eqtrain._base.types import Batch
from eqtrain.sharding.layout import Layout
from eqtrain.sharding.placement import outside_any_mesh, place_batch


@dataclasses.dataclass(frozen=True)
class Rows:
    """All leaves are rows, but those that a pattern in `shared` names.

    Rows matter only where something splits them: devices, microbatches or `per_example`.
    """

    shared: tuple[str, ...] = ()

    def map(
        self,
        of_rows: Callable[[Any], Any],
        batch: Batch,
        of_shared: Callable[[Any], Any] | None = None,
    ) -> Batch:
        """Applies one function to the rows. Another, if given, is for the shared leaves."""
        leaves, structure = jax.tree.flatten(batch)
        return structure.unflatten(
            of_rows(leaf) if is_row else leaf if of_shared is None else of_shared(leaf)
            for leaf, is_row in zip(leaves, _are_rows(structure, self.shared), strict=True)
        )

    def axes(self, batch: Batch) -> Batch:
        """The `in_axes` with which `jax.vmap` maps over the rows."""
        return self.map(lambda _: 0, batch, lambda _: None)

    def without_shared(self, batch: Batch) -> Batch:
        return self.map(lambda x: x, batch, lambda _: None) if self.shared else batch

    def count(self, batch: Batch) -> int | None:
        """The number of rows, or `None` if all leaves are shared. Refuses uneven leaves."""
        rows = self.without_shared(batch)
        if batch is None or (self.shared and not jax.tree.leaves(rows)):
            return None
        try:
            return trees.leading_size(rows)
        except InputError as error:
            raise InputError(
                f"{error} If a leaf is meant for all examples, name it in the step's `shared`. "
                "On one device, without `accumulate` and `per_example`, a batch needs no rows."
            ) from None

    def find_count(self, batch: Batch) -> int | None:
        """`count`, or `None` for uneven leaves."""
        with contextlib.suppress(InputError):
            return self.count(batch)
        return None

    def examples(self, batch: Batch) -> int:
        """The weight of the batch in a mean. One without rows counts as a single example."""
        return self.find_count(batch) or 1

    def specs(self, batch: Batch, layout: Layout) -> Batch:
        """How each leaf is split. Rows that the devices do not divide are whole on each."""

        def of_rows(leaf: Any) -> PartitionSpec:
            divides = getattr(leaf, "ndim", 0) and leaf.shape[0] % layout.batch_shards == 0
            return layout.batch_sharding.spec if divides else PartitionSpec()

        return self.map(of_rows, batch, lambda _: PartitionSpec())

    def spread(self, batch: Batch, layout: Layout) -> Batch:
        """While tracing, shares out rows that the devices do not divide, which came whole to each.

        Only the compiler can split an array unevenly.
        """
        if self.examples(batch) % layout.batch_shards == 0 or self.examples(batch) == 1:
            return batch
        return self.map(lambda x: jax.lax.with_sharding_constraint(x, layout.batch_sharding), batch)

    def place(self, batch: Batch, layout: Layout) -> Batch:
        with outside_any_mesh():
            return place_batch(batch, layout.mesh, lambda batch: self.specs(batch, layout))

    def require_matches(self, batch: Batch) -> None:
        """Refuses a pattern that selects nothing, which is most likely misspelt."""
        for pattern in self.shared:
            if all(_are_rows(jax.tree.structure(batch), (pattern,))):
                paths = [path for path, _ in trees.named_leaves(batch)]
                raise InputError(
                    f"shared has {pattern!r}, which is no leaf of the batch. "
                    + suggest(pattern, paths)
                )


of_this_step = jax.make_user_context(Rows())
"""While a user's function is traced, the step's `Rows`, for a `per_example` that it calls."""


@functools.lru_cache(maxsize=64)  # Matching paths takes longer than a small step.
def _are_rows(structure: Any, shared: tuple[str, ...]) -> list[bool]:
    named = trees.named_leaves(structure.unflatten(range(structure.num_leaves)))
    return [not any(trees.covers(path, pattern) for pattern in shared) for path, _ in named]
