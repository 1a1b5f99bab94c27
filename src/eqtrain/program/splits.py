"""The options of programs that divide a data set of images into training and validation."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from eqtrain._base.errors import InputError
from eqtrain.program.holding_out import HoldOut
from eqtrain.program.read_config import ReadConfig
from eqtrain.program.train_config import TrainConfig, noting_warnings

if TYPE_CHECKING:
    from eqtrain.data import ImageSource, ImageSplits


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitTrainConfig(TrainConfig):
    """A `TrainConfig` that also says where the images are, and which are held out.

    Extend it for a program that takes images at their own sizes, as `superres` does.

    >>> config = et.kit.SplitTrainConfig(1000, valid_fraction=0.2)
    >>> [len(part) for part in config.open_data(et.data.digits())]
    [1438, 359]

    See also: `et.kit.ImageTrainConfig`, `et.kit.ReadConfig`.
    """

    data: Path | None = None
    """The images: a folder, a table that lists them, or a data set in files such as .h5, .npz or
    IDX. By default the built-in demonstration."""
    read: ReadConfig = ReadConfig()
    valid_fraction: float = 0.1
    """The share held out for validation, if the data comes without such a split."""

    # The data may move between launches, because its fingerprint is compared instead of its path.
    free_on_resume: ClassVar[frozenset[str]] = TrainConfig.free_on_resume | {"data"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.valid_fraction < 1:
            raise InputError(f"valid_fraction must lie in [0, 1), but is {self.valid_fraction}.")

    def open_data(self, data: Any, **options: Any) -> "tuple[ImageSource, ImageSource | None]":
        """The training and validation images of `data`. `options` go to `open_images`."""
        return self.open_splits(data, **options)[:2]

    @noting_warnings
    def open_splits(
        self, data: Any, *, valid: "ImageSource | None" = None, **options: Any
    ) -> "ImageSplits":
        """Like `open_data`, with the test images too, if they have what the training images do.

        A run that has begun keeps its split. One that starts from another on the same data takes
        that one's, since any other would validate on images that the weights have seen. `valid`
        takes the place of the data's own validation images.
        """
        from eqtrain._base.stored_runs import begun_before_0_3
        from eqtrain.data import open_images
        from eqtrain.data.images.dataset import pixels_fingerprint

        plan, own = self._hold_out(), HoldOut.of_run(self.run_dir)
        path = str(data.absolute()) if isinstance(data, Path) else None
        origin = None if own else self._starting_run()
        earlier = HoldOut.of_run(origin)
        is_same_path = earlier is not None and path is not None and earlier.data == path
        if own is not None:
            is_asked = own.asked == plan.asked
            plan = own if is_asked else dataclasses.replace(plan, is_before_0_3=own.is_before_0_3)
        is_old = earlier.is_before_0_3 if earlier and is_same_path else plan.is_before_0_3
        with begun_before_0_3(is_old):
            declared = self.read.open(data, **options)
            if valid is not None:
                declared = open_images(declared._replace(valid=valid))
            images = pixels_fingerprint(declared.train)
            holds_out = plan.fold or (plan.fraction and declared.valid is None)
            follows = (
                earlier and holds_out and (is_same_path or (images and earlier.images == images))
            )
            if earlier and follows:
                plan = self._following(earlier, origin, plan)
            train, valid, test = plan.divide(declared)
        held = valid and pixels_fingerprint(valid)
        if earlier and follows and earlier.held not in (None, held) and not self.accept_changes:
            raise InputError(
                f"The data or its groups have changed since {origin} was trained on it, so this "
                "run would validate on images that the weights have seen. Give the data a "
                "validation split, or accept that with accept_changes (--accept-changes)."
            )
        if plan.fold and declared.valid is not None:
            count = len(declared.valid)
            self._say(f"With --fold, the data's own {count:,} validation images are unused.")
        found = {"is_before_0_3": is_old, "data": path, "images": images, "held": held}
        self.provenance.split.update(vars(plan) | found)
        is_scorable = test is not None and test.columns.keys() >= train.columns.keys()
        return declared._replace(train=train, valid=valid, test=test if is_scorable else None)

    def _hold_out(self) -> HoldOut:
        return HoldOut.asking(self.seed, self.valid_fraction, None)

    def _starting_run(self) -> Path | None:
        return self.init_weights

    def _following(self, earlier: HoldOut, origin: Path | None, plan: HoldOut) -> HoldOut:
        if plan.fold not in (None, earlier.fold):
            raise InputError(
                f"{origin} was trained on images that --fold {plan.fold} would validate on. Start "
                "from a run of that fold, or of other data."
            )
        if (plan.seed, plan.fraction, plan.fold) != (earlier.seed, earlier.fraction, earlier.fold):
            self._say(f"The split is that of {origin}, whose weights have seen all other images.")
        return dataclasses.replace(earlier, asked=plan.asked)
