"""What every reader gives: for each split that its files show, a `Part` with named fields."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from eqtrain._base.errors import InputError, suggest
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data import naming
from eqtrain.data.images.stored import StoredImages
from eqtrain.data.options import NeedsOption

Values: TypeAlias = Sequence[Any] | np.ndarray
"""A value for each example: a number, a text, a list of those, or `None`."""


class Field(NamedTuple):
    kind: Literal["image", "text", "number", "list", "other"]
    classes: Sequence[str] | None = None
    """The names that the format has for the field's numbers, or for the places in its lists."""
    role: str | None = None
    """What the format itself says that the field is for, such as `"label"`."""


class Part(abc.ABC):
    """Examples with the same fields, such as the rows of a table or the shards of one split."""

    origin: object
    """What messages call it."""
    fields: Mapping[str, Field]
    noun: ClassVar[str] = "field"
    unused_options: ClassVar[tuple[str, ...]] = ("image_folder",)
    delimiter = ","
    """What a number like `1.234` stood between, which tells about its decimal mark."""

    @abc.abstractmethod
    def read(self, image: str, names: Sequence[str]) -> tuple[StoredImages, dict[str, Values]]:
        """The field `image`, which stays where it is stored, and all values of `names`."""

    def find(self, name: str) -> list[str]:
        """The fields that a user may mean by `name`."""
        alike = [x for x in self.fields if naming.simplified(x) == naming.simplified(name)]
        return [name] if name in self.fields else alike

    def require(self, name: str | None, *, is_optional: bool = False) -> list[str]:
        """The one field that an option names, or none if it is not set or `is_optional`."""
        found = self.find(name) if name else []
        if name and not found and not is_optional:
            known = [x for x, field in self.fields.items() if field.kind != "image"]
            hint = suggest(name, known) if known else "It holds only images."
            raise InputError(f"{self.origin} has no {self.noun} {name!r}. {hint}")
        if len(found) > 1:
            raise InputError(f"{self.origin} has {len(found)} {self.noun}s {name!r}. Rename them.")
        return found

    def files_beside(self) -> list[Path]:
        """The files of text near it, which may list the examples of a split."""
        return []

    def place(self, row: int) -> str:
        """What messages call an example."""
        return f"example {row}"


def refuse(message: str, *options: str) -> None:
    """Raises, except for a run that was begun when this went unnoticed. That reads as it did."""
    if not begun_before_0_3.value:
        raise NeedsOption(message, *options)


def kind_of(value: Any) -> Literal["text", "number", "list", "other"]:
    """The kind of a field that holds `value`, in a format that declares no types."""
    if isinstance(value, str | bytes):
        return "text"
    if isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,)):
        return "text" if np.asarray(value).dtype.kind in "SUT" else "number"
    is_flat = isinstance(value, list) and all(isinstance(x, int | float | str) for x in value)
    return "list" if is_flat or getattr(value, "ndim", None) == 1 else "other"
