"""The one interface of all loggers."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from eqtrain.run.pictures import Pixels


@runtime_checkable
class Logger(Protocol):
    """What `fit` calls, on the first process only, to record a run."""

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        """Starts a run, or resumes one. The steps after `resumed_step` will be logged again."""
        ...

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        """Records a row of `"train"`, `"valid"` or `"speed"`. The first two include `epoch`."""
        ...

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        """Records a uint8 picture of the shape (height, width, channels)."""
        ...

    def close(self) -> None: ...
