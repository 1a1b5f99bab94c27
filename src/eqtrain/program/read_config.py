"""How a training program reads `--data`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from tyro.conf import arg

from eqtrain.config.flags import as_flag
from eqtrain.config.values import check_fields
from eqtrain.data.options import NeedsOption

if TYPE_CHECKING:
    from eqtrain.data import ImageSplits


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """Options for data that is ambiguous or damaged. An error names the one that is needed.

    This is the group of flags that begin with `--read`. They go to `open_images`.

    >>> read = et.kit.ReadConfig(pixel_range=(0, 4))
    >>> read.open(np.full((5, 8, 8), 4)).train[0]["image"].max().item()
    255

    See also: `et.data.open_images`, `et.kit.ImageTrainConfig`.
    """

    image_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column that names the image files, or the array that holds the images."""
    image_folder: Path | None = None
    """Where a table's images are, at any depth. By default the table's folder."""
    group_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column whose equal values stay on one side of the validation split."""
    split_column: Annotated[str | None, arg(metavar="COLUMN")] = None
    """The column that gives each image's split. By default one is looked for, unless it is ""."""
    pixel_range: Annotated[tuple[float, float] | None, arg(metavar="LOW HIGH")] = None
    """The values of black and white in an array or in image files."""
    channels_first: bool | None = None
    """Whether an array's channels come before its height and width."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark."""
    skip_bad_rows: bool = False
    """Leave out a table's unusable rows, with a warning."""
    replace_unreadable: bool = False
    """Put the next example in the place of a damaged image, with a warning."""

    # A run that died of a damaged image can go on with `replace_unreadable`.
    free_on_resume: ClassVar[frozenset[str]] = frozenset({"image_folder", "replace_unreadable"})

    def __post_init__(self) -> None:
        check_fields(self)

    def open(self, data: Any, **options: Any) -> "ImageSplits":
        """Calls `eqtrain.data.open_images` with these options."""
        from eqtrain.data import open_images

        try:
            return open_images(data, **vars(self), **options)
        except NeedsOption as error:
            for name in sorted(vars(self).keys() & error.options):
                error.add_note(f"On the command line, {name} is {as_flag(f'read.{name}')}.")
            raise
