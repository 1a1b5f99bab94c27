"""Noticing `Loader([x, y], 16)`, in which two columns are taken for two examples."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge

_MOST_COLUMNS, _MOST_ALIKE_COLUMNS = 16, 4


@dataclasses.dataclass(frozen=True)
class ListOfColumns:
    """A short list of longer arrays, all of one length. They may still be examples."""

    arrays: list[Any]

    @classmethod
    def suspect(cls, items: Any) -> Self | None:
        if not isinstance(items, list) or len(items) > _MOST_COLUMNS:
            return None
        if not all(hasattr(item, "dtype") and getattr(item, "shape", ()) for item in items):
            return None
        lengths = {item.shape[0] for item in items}
        return cls(items) if len(lengths) == 1 and lengths.pop() > len(items) else None

    def is_likely(self, batch_size: int) -> bool:
        """Whether the list deserves a warning even though its batches can be read."""
        if len({(array.dtype, len(array.shape)) for array in self.arrays}) > 1:
            return True
        # Arrays that are alike tell less. A few images to predict on are no mistake.
        shape, count = self.arrays[0].shape, len(self.arrays)
        are_images = len(shape) == 3 and min(shape[0], shape[2]) <= 4
        return 2 <= count <= _MOST_ALIKE_COLUMNS and count < batch_size and not are_images

    @property
    def hint(self) -> str:
        return (
            f"The source is a list, so each of its arrays counts as one example: "
            f"{abridge(map(trees.describe, self.arrays))}. If they are columns of "
            f"{self.arrays[0].shape[0]:,} examples, pass a tuple, as in Loader((x, y), batch_size)."
        )

    @contextlib.contextmanager
    def hinting(self) -> Iterator[None]:
        """Adds the hint to any error raised inside, such as that of a transform."""
        try:
            yield
        except Exception as error:
            if type(error) is InputError:
                error.args = (f"{error} {self.hint}",)
            else:
                error.add_note(self.hint)
            raise
