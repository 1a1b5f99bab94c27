"""How a training program reads `--data`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from eqtrain.config.flags import as_flag
from eqtrain.config.values import check_fields
from eqtrain.data.options import NeedsOption, Options, Reading

if TYPE_CHECKING:
    from eqtrain.data import ImageSource, ImageSplits


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadConfig(Reading):
    """Options for data that is ambiguous or damaged. An error names the one that is needed.

    This is the group of flags that begin with `--read`, which may be left out. They go to
    `open_images`.

    >>> read = et.kit.ReadConfig(pixel_range=(0, 4))
    >>> read.open(np.full((5, 8, 8), 4)).train[0]["image"].max().item()
    255

    See also: `et.data.open_images`, `et.kit.ImageTrainConfig`.
    """

    replace_unreadable: bool = False
    """Put the next example in the place of a damaged image, with a warning."""
    validate_on_test: bool = False
    """Validate on the test split if the data has no other. It then picks the best weights, and
    so its scores are too good."""

    # A run that died of a damaged image can go on with `replace_unreadable`.
    free_on_resume: ClassVar[frozenset[str]] = frozenset({"image_folder", "replace_unreadable"})

    def __post_init__(self) -> None:
        check_fields(self)

    def open(self, data: Any, **options: Any) -> "ImageSplits":
        """Calls `eqtrain.data.open_images` with these options."""
        from eqtrain.data import open_images

        with self._naming_flags():
            return open_images(data, **vars(self), **options)

    def _read_all(self, data: Any, **options: Any) -> "list[ImageSource]":
        from eqtrain.data.images.opening import read_images

        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(Reading)}
        with self._naming_flags():
            return list(read_images(data, Options(**own, **options)).values())

    @contextlib.contextmanager
    def _naming_flags(self) -> Iterator[None]:
        try:
            yield
        except NeedsOption as error:
            for name in sorted(vars(self).keys() & error.options):
                error.add_note(f"On the command line, {name} is {as_flag(f'read.{name}')}.")
            raise
