"""Weights & Biases."""

import secrets
import sys
from collections.abc import Mapping
from typing import Any

from eqtrain._base import files
from eqtrain._base.errors import import_extra, warn
from eqtrain._base.paths import UrlPath, as_path
from eqtrain._base.sharing import shareable
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.run.pictures import Pixels
from eqtrain.store.folder import SPLITS, RunFolder


class WandbLogger:
    """A logger for `fit` that logs to Weights & Biases. It needs the extra `wandb`.

    If the program has called `wandb.init` itself, this logs to that run and leaves it open.
    Otherwise it starts a run, and marks it as failed if `fit` raises an error.

    Args:
        project: The project.
        entity: The team or user; by default, the one that is logged in.
        name: The run's display name.
        folder: Where wandb keeps its files.
        mode: `"online"` or `"offline"`; by default, wandb's own setting.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, step = jax.random.key(0), et.make_step(loss_fn, optax.sgd(0.5))
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> loader = et.Loader(np.linspace(-1, 1, 32), batch_size=8)
    >>> logger = et.WandbLogger("my-project", name="line")  # doctest: +SKIP
    >>> result = et.fit(step, state, loader, et.FitConfig(50), loggers=[logger])  # doctest: +SKIP

    See also: `et.Logger`, `et.kit.WandbConfig`.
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
        self._folder = as_path(folder)
        self._run: Any = None
        self._is_own_run = True
        self._earlier_error: BaseException | None = None

    def open(self, resumed_step: int | None, config: Mapping[str, Any]) -> None:
        self._earlier_error = sys.exception()
        self._is_own_run = self._wandb.run is None
        self._run = self._start_run(resumed_step, config) if self._is_own_run else self._wandb.run
        if not self._is_own_run and self._run.project != self._options["project"]:
            warn(
                f"A W&B run of the project {self._run.project!r} is open already, so the logs go "
                f"there and not to {self._options['project']!r}. Finish that run first."
            )
        # A resumed run may go back to an earlier step, which wandb's own counter cannot do.
        for pattern in ["*"] if self._is_own_run else [f"{split}/*" for split in SPLITS]:
            self._run.define_metric(pattern, step_metric="step")

    def log_scalars(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._run.log({"step": step} | {f"{split}/{name}": x for name, x in values.items()})

    def log_image(self, step: int, name: str, image: Pixels) -> None:
        self._run.log({"step": step, name: self._wandb.Image(image)})

    def close(self) -> None:
        if self._run is not None and self._is_own_run:
            # `fit` closes its loggers while the error that ends it, if any, is being handled.
            has_failed = sys.exception() not in (None, self._earlier_error)
            self._run.finish(exit_code=1 if has_failed else 0)

    def _start_run(self, resumed_step: int | None, config: Mapping[str, Any]) -> Any:
        run_id = secrets.token_hex(6)
        if run_dir := config.get("config", {}).get("run_dir"):
            # Runs may share wandb's folder, but 0.2.0 kept the id there.
            own, shared = (RunFolder(x).wandb_id_file for x in (run_dir, self._folder))
            if resumed_step is not None:
                run_id = next((x.read_text() for x in (own, shared) if x.exists()), run_id)
            files.replace_text(own, run_id)
        # wandb needs a local folder, and by default takes the working directory.
        local = None if isinstance(self._folder, UrlPath) else self._folder
        return self._wandb.init(
            id=run_id, resume="allow", dir=local, config=shareable(config), **self._options
        )
