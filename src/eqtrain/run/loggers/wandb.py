"""Weights & Biases."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eqtrain._base import files
from eqtrain._base.errors import import_extra
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.run.pictures import Pixels
from eqtrain.store.folder import RunFolder


class WandbLogger:
    """Logs to Weights & Biases. Needs the extra `wandb`.

    Args:
        project: The project.
        entity: The team or user; by default, the one that is logged in.
        name: The run's display name.
        folder: Where wandb keeps its files. A resumed run finds its id there.
        mode: `"online"` or `"offline"`; by default, wandb's own setting.
    """

    @typechecked
    def __init__(
        self,
        project: str,
        *,
        entity: str | None = None,
        name: str | None = None,
        folder: PathLike = ".",
        mode: str | None = None,
    ) -> None:
        self._wandb = import_extra("wandb", extra="wandb")
        self._options = {"project": project, "entity": entity, "name": name, "mode": mode}
        self._folder = Path(folder)
        self._run: Any = None

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        id_file = RunFolder(self._folder).wandb_id_file
        if resumed_step is None or not id_file.exists():
            files.replace_text(id_file, secrets.token_hex(6))
        self._run = self._wandb.init(
            id=id_file.read_text(), resume="allow", dir=self._folder, config=config, **self._options
        )
        # A resumed run may go back to an earlier step, which wandb's own counter cannot do.
        self._run.define_metric("*", step_metric="step")

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._run.log({"step": step} | {f"{split}/{name}": x for name, x in values.items()})

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        self._run.log({"step": step, name: self._wandb.Image(image)})

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
