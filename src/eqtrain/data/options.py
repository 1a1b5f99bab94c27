"""The options for reading a data set of images, and the error that asks for one.

`open_images` takes them as keyword arguments, and `eqtrain inspect` and `eqtrain pack` as flags.
"""

import dataclasses
from pathlib import Path

from eqtrain._base.errors import InputError


class NeedsOption(InputError):
    """The data cannot be read until an option of `open_images` is set or corrected.

    Attributes:
        options: The keyword arguments that the message names. A program that offers them as flags
            can add how the flags are spelt.
    """

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options: tuple[str, ...] = options


@dataclasses.dataclass(frozen=True)
class Options:
    """Options for data that is ambiguous."""

    channels: int | None = None
    """1 for grey or 3 for RGB. By default, whichever the images are."""
    image_column: str | None = None
    """The column of a table that names the image files, or the array that holds the images."""
    label_column: str | None = None
    """The column or array that gives each image's class."""
    target_column: str | None = None
    """The column or array that gives each image's number."""
    group_column: str | None = None
    """The column or array whose equal values a split keeps together, such as a patient's id."""
    images_only: bool = False
    """Look for no labels or targets beyond the columns named."""
    image_folder: Path | None = None
    """Where a table's images are, at any depth. By default, the table's folder."""
    target_range: tuple[float, float] | None = None
    """The lowest and highest valid target."""
    decimal: str | None = None
    """A table's decimal mark, "." or ",". Needed only if all its numbers look like 1,234."""
    skip_bad_rows: bool = False
    """Leave out, with a warning, rows whose image, label, target or group is missing or invalid."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in an array of images."""
    channels_first: bool | None = None
    """Whether an array's channels come before its height and width."""

    def __post_init__(self) -> None:
        require_channels(self.channels)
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
        return {role: name for role, name in names.items() if name is not None}


def require_channels(channels: int | None) -> None:
    if channels not in (None, 1, 3):
        raise InputError(f"channels is 1 for grey or 3 for RGB, not {channels!r}.")
