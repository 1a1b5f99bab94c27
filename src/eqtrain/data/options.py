"""The choices of `open_images`, as its readers receive them."""

import dataclasses
from pathlib import Path

from eqtrain._base.errors import InputError
from eqtrain.data.pixels import require_channels


@dataclasses.dataclass(frozen=True)
class Options:
    """See `open_images` for the meaning of each."""

    channels: int | None = None
    image_column: str | None = None
    label_column: str | None = None
    target_column: str | None = None
    group_column: str | None = None
    image_folder: Path | None = None
    target_range: tuple[float, float] | None = None
    decimal: str | None = None
    skip_bad_rows: bool = False
    pixel_range: tuple[float, float] | None = None
    channels_first: bool | None = None

    def __post_init__(self) -> None:
        require_channels(self.channels)
        for name, ends in ("target_range", self.target_range), ("pixel_range", self.pixel_range):
            if ends is not None and not ends[0] < ends[1]:
                raise InputError(f"{name} is a lower and a higher number, not {ends}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal is "." or ",", not {self.decimal!r}.')

    @property
    def columns(self) -> dict[str, str]:
        """The columns that were asked for, beside the images', by role."""
        roles = {
            "label": self.label_column,
            "target": self.target_column,
            "group": self.group_column,
        }
        return {role: column for role, column in roles.items() if column is not None}
