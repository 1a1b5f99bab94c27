"""How a run holds images out for validation, which a later launch or run has to do alike."""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eqtrain._base.files import is_run
from eqtrain.store.folder import RunFolder

if TYPE_CHECKING:
    from eqtrain.data import ImageSplits


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """`config.yaml` stores these fields by name, as its section `split`."""

    seed: int
    fraction: float
    fold: str | None
    """Such as `2/5`. It takes the place of the other two."""
    is_before_0_3: bool = False
    asked: str = ""
    """The first three as the run's options had them, which may have been overruled."""
    data: str | None = None
    """Where the data was."""
    images: str | None = None
    """The fingerprint of the pixels that were divided."""
    held: str | None = None
    """That of the validation images among them."""

    @staticmethod
    def of_run(path: Path | None) -> "HoldOut | None":
        """That of a run which has been trained, given its folder or a file in that."""
        path = path.parent if path is not None and path.is_file() else path
        if path is None or not is_run(path):
            return None
        folder = RunFolder(path)
        stored = folder.read_config()
        if not (folder.checkpoint_steps() or any(x.exists() for x in folder.weights.values())):
            return None
        if "split" in stored:
            return HoldOut(**stored["split"])
        options: dict[str, Any] = stored.get("config", {})
        is_old = re.match(r"0\.[012]\.", stored.get("versions", {}).get("eqtrain", ""))
        if not (is_old and "valid_fraction" in options and options.get("steps") != 0):
            return None
        own = HoldOut.asking(options["seed"], options["valid_fraction"], options.get("fold"))
        return dataclasses.replace(own, is_before_0_3=True, data=options.get("data"))

    @staticmethod
    def asking(seed: int, fraction: float, fold: str | None) -> "HoldOut":
        return HoldOut(seed, fraction, fold, asked=f"{seed} {fraction:g} {fold}")

    def divide(self, declared: "ImageSplits") -> "ImageSplits":
        """`declared`, with validation images from its training images if it needs any."""
        from eqtrain.data.splitting import assign_folds, split

        images, valid, _ = declared
        if self.fold is not None:
            number, count = map(int, self.fold.split("/"))
            is_held = assign_folds(images, count) == number - 1
            images, valid = (images.select(x.nonzero()[0]) for x in (~is_held, is_held))
        elif valid is None and self.fraction:
            images, valid = split(images, self.fraction, seed=self.seed)
        return declared._replace(train=images, valid=valid)
