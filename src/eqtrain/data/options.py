"""The options for reading a data set of images, and the error that asks for one.

`open_images` takes them as keyword arguments, and `eqtrain inspect` and `eqtrain pack` as flags.
"""

import dataclasses
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import arg

from eqtrain._base.errors import EqtrainWarning, InputError, abridge


class NeedsOption(InputError):
    """The data cannot be read until an option of `open_images` is set or corrected.

    Attributes:
        options: The keyword arguments that the message names. A program that offers them as flags
            can add how the flags are spelt.
    """

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options: tuple[str, ...] = options


class UnusedOptions(EqtrainWarning):
    """Options are set that this kind of data has no use for."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that hold whatever a program is to learn from the images."""

    image_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column that names the image files, or the array that holds the images."""
    image_folder: Path | None = None
    """Where a table's images are, at any depth. By default the table's folder."""
    group_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column whose equal values stay on one side of a split. By default one that names the
    patient or subject, unless this is ""."""
    split_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column that gives each image's split. By default one is looked for, unless it is ""."""
    pixel_range: Annotated[tuple[float, float] | None, arg(metavar="LOW HIGH")] = None
    """The values of black and white in an array or in image files."""
    channels_first: bool | None = None
    """Whether an array's channels come before its height and width."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark. Needed only if all its numbers look like 1,234."""
    skip_bad_rows: bool = False
    """Leave out, with a warning, examples whose image, label, target or group is missing or
    invalid."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reading):
    """Options for data that is ambiguous."""

    channels: int | None = None
    """1 for grey or 3 for RGB. By default, whichever the images are."""
    label_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column or array that gives each image's class."""
    target_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column or array that gives each image's number."""
    images_only: bool = False
    """Look for no labels or targets beyond the columns named."""
    target_range: Annotated[tuple[float, float] | None, arg(metavar="LOW HIGH")] = None
    """The lowest and highest valid target."""
    label_columns: Annotated[tuple[str, ...], arg(metavar="COLUMN ...")] = ()
    """One-hot columns, of which one marks each image's class. * stands for any text."""
    tag_columns: Annotated[tuple[str, ...], arg(metavar="COLUMN ...")] = ()
    """One column that lists each image's tags, or a column of 0 and 1 for each tag."""
    target_columns: Annotated[tuple[str, ...], arg(metavar="COLUMN ...")] = ()
    """The columns or arrays that give each image's several numbers."""
    tag_separator: str | None = None
    """What stands between the tags in a cell. By default "|", ";" or ",", whichever does."""
    true_values: tuple[str, ...] = ()
    """The values that mark a tag, such as 1 and -1. All others then mean that it is absent."""

    def __post_init__(self) -> None:
        if self.channels not in (None, 1, 3):
            raise InputError(f"channels is 1 for grey or 3 for RGB, not {self.channels!r}.")
        for name in "label_columns", "tag_columns", "target_columns", "true_values":
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        for rivals in (
            ("label_column", "label_columns", "tag_columns"),
            ("target_column", "target_columns"),
        ):
            if len(given := [name for name in rivals if getattr(self, name)]) > 1:
                raise NeedsOption(f"Set {given[0]} or {given[1]}, not both.", *given[:2])
        if self.tag_separator is not None and not (self.tag_columns and self.tag_separator):
            raise NeedsOption("tag_separator needs some text, and tag_columns.", "tag_separator")
        if self.true_values and not (self.tag_columns or self.label_columns):
            raise NeedsOption("true_values needs tag_columns or label_columns.", "true_values")
        for name, ends in ("target_range", self.target_range), ("pixel_range", self.pixel_range):
            if ends is not None and not ends[0] < ends[1]:
                raise NeedsOption(f"{name} is a lower and a higher number, not {ends}.", name)
        if self.decimal not in (None, ".", ","):
            raise NeedsOption(f'decimal is "." or ",", not {self.decimal!r}.', "decimal")

    @property
    def columns(self) -> dict[str, str]:
        """The names given for the "label", "target" and "group" columns, by that role."""
        names = {
            "label": self.label_column,
            "target": self.target_column,
            "group": self.group_column,
        }
        return {role: name for role, name in names.items() if name}

    @property
    def column_sets(self) -> dict[str, tuple[str, ...]]:
        """The names given for the one-hot "labels", the "tags" and several "targets", by role."""
        names = {
            "labels": self.label_columns,
            "tags": self.tag_columns,
            "targets": self.target_columns,
        }
        return {role: some for role, some in names.items() if some}

    @property
    def named_columns(self) -> list[str]:
        """Every name that an option gives, for whichever role."""
        names = *self.columns.values(), *sum(self.column_sets.values(), ())
        return list(filter(None, [*names, self.split_column, self.image_column]))

    @property
    def infers_annotations(self) -> bool:
        """Whether labels and targets are recognised by their names, since no option gives any."""
        return not (self.images_only or self.label_column or self.target_column or self.column_sets)


def warn_of_unused(origin: object, options: Options, *names: str) -> None:
    """Warns of those of the options `names` that are set."""
    # `channels_first=False` is true of any image that is not in an array, and so is not in vain.
    if unused := [name for name in names if getattr(options, name)]:
        message = f"These options do not apply to {origin}, and are left unused: {abridge(unused)}."
        warnings.warn(message, UnusedOptions, stacklevel=1)


def allowing_unused() -> AbstractContextManager[None]:
    """For reading with options that were chosen for other data, or for several kinds at once."""
    return warnings.catch_warnings(action="ignore", category=UnusedOptions)
