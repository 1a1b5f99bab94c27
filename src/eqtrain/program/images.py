"""The options of programs that train on a data set of images."""

import collections
import dataclasses
import functools
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import arg

from eqtrain._base.errors import EqtrainWarning, InputError
from eqtrain.data.options import NeedsOption, allowing_unused
from eqtrain.program.holding_out import HoldOut
from eqtrain.program.read_config import ReadConfig
from eqtrain.program.splits import SplitTrainConfig

if TYPE_CHECKING:
    from eqtrain.data import ImageSource, ImageSplits


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTrainConfig(SplitTrainConfig):
    """A `TrainConfig` that also says where the images are, and in what shape they are used.

    Extend it for a program that trains on images, and the program gets the recipes' data flags.

    >>> config = et.kit.ImageTrainConfig(1000, valid_fraction=0.25)
    >>> train, valid = config.open_data({"x": np.zeros((8, 6, 6)), "y": np.arange(8) % 2})
    >>> len(train), len(valid)
    (6, 2)

    See also: `et.TrainConfig`, `et.kit.ReadConfig`, `et.kit.BackboneTrainConfig`.
    """

    image_size: Annotated[int | tuple[int, int] | None, arg(metavar="SIDE|HEIGHT WIDTH")] = None
    """The side, or the height and width, of the model's images. By default it suits the data."""
    channels: Literal[1, 3] | None = None
    """Grey or RGB. By default the data's own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.image_size, int):
            object.__setattr__(self, "image_size", (self.image_size, self.image_size))
        if self.size is not None and min(self.size) < 1:
            raise InputError(f"image_size must be positive, but is {self.image_size}.")

    @property
    def size(self) -> tuple[int, int] | None:
        """`image_size` as height and width."""
        return self.image_size if isinstance(self.image_size, tuple) else None

    @property
    def image_shape(self) -> tuple[int, int, int]:
        if self.size is None or self.channels is None:
            raise InputError("The image shape is known only once image_size and channels are.")
        return *self.size, self.channels

    def open_splits(self, data: Any, **options: Any) -> "ImageSplits":
        options.setdefault("channels", self.channels)
        return super().open_splits(data, **options)

    def open_test_data(self, data: Path, **options: Any) -> "ImageSource":
        """Opens other data with the run's options, and returns its last split that has labels.

        That is the test split if there is one, then the validation split, then the training split.
        """
        with allowing_unused():
            train, *others = self._open_to_score(self._read_config_for([data]), data, **options)
        return [train, *(x for x in others if x.columns.keys() >= train.columns.keys())][-1]

    def open_unlabelled(self, paths: Sequence[Path]) -> "ImageSource":
        """All images in these files, folders and data sets, read like the run's own."""
        reading = self._read_config_for(paths)
        if reading.split_column:  # The images of all splits are wanted.
            reading = dataclasses.replace(reading, split_column=None)
        return reading.open(list(paths), channels=self.channels).train

    def read_truth(
        self, paths: Sequence[Path], images: "ImageSource", **options: Any
    ) -> list[dict[str, Any]]:
        """What `paths` say about each of the `images` that `open_unlabelled` found in them.

        That is, where it is known, the name of its `"label"`, the names of its `"tags"`, or its
        `"target"`: a number, or a dict of numbers by name. `options` go to `open_images`.
        """
        from eqtrain.data.directories import is_image_name
        from eqtrain.program.truth import truths_by_name

        reading = dataclasses.replace(
            self._read_config_for(paths), skip_bad_rows=True, split_column=""
        )
        found = collections.defaultdict(collections.deque)
        for path in paths:
            if path.is_file() and is_image_name(path.name):
                continue
            try:
                # Rows without a truth are no fault here, and nothing is trained on these splits.
                with warnings.catch_warnings(action="ignore", category=EqtrainWarning):
                    splits = self._open_to_score(reading, path, **options)
            except InputError as error:
                if path.is_file():  # A folder of new images is not expected to have any.
                    print(f"No truth is taken from {path}. {error}", file=sys.stderr)
                continue
            for split in splits:
                for name, truth in truths_by_name(split):
                    found[name].append(truth)
        names = [images.name(index) for index in range(len(images))]
        # Of an image that is listed twice, with one row unusable, it is unclear which that was.
        clear = {name for name, n in collections.Counter(names).items() if len(found[name]) == n}
        return [found[name].popleft() if name in clear else {} for name in names]

    def _open_to_score(
        self, reading: ReadConfig, path: Path, **options: Any
    ) -> "list[ImageSource]":
        """Every split, with all its images."""
        from eqtrain._base.stored_runs import begun_before_0_3

        own = HoldOut.of_run(self.run_dir)
        read = functools.partial(reading._read_all, path, channels=self.channels)
        with begun_before_0_3(own is not None and own.is_before_0_3):
            try:
                return read(**options)
            except NeedsOption as error:
                if "tag_separator" not in error.options or options.get("tag_separator"):
                    raise
            # A short table may list one tag an image, such as "No Finding", and so show no
            # separator. A wrong guess does not go unnoticed: it gives tags that the model lacks.
            return read(**options | {"tag_separator": "|"})

    def _read_config_for(self, paths: Sequence[Path]) -> ReadConfig:
        """The options for reading `paths` in order to score or predict, not to train.

        Unreadable images are never replaced, because the replacement would be scored and named as
        the image that it stands for.
        """
        is_own = any(path.absolute() == self.data for path in paths)
        folder = self.read.image_folder if is_own else None
        changes = {"image_folder": folder, "group_column": "", "replace_unreadable": False}
        split_column = self.read.split_column if is_own else None
        return dataclasses.replace(self.read, split_column=split_column, **changes)
