"""`RunFolder`: the name of every file that a run stores, and the operations on those files.

Other modules decide what goes into a file, and ask a `RunFolder` where it is and to change it. This
module imports no JAX, because parsing `--config RUN_DIR` uses it.
"""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from eqtrain._base import files
from eqtrain._base.errors import InputError, abridge
from eqtrain.config.plain import parsed_values, recipe_of
from eqtrain.config.yaml_file import dump_yaml, read_yaml
from eqtrain.store.locking import locked

FORMAT = 1
SPLITS = ("train", "valid", "speed")

Weights: TypeAlias = Literal["best", "last", "raw"]
"""Which of a run's weights: the best by validation, the last, or the last without their EMA."""


class RunFolder:
    """The folder of one run. Making this object touches nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = Path(path)
        self.config_file = path / files.RUN_CONFIG
        self.log_file = path / "log.txt"
        self.summary_file = path / "summary.json"
        self.tables = {split: path / f"{split}.csv" for split in SPLITS}
        self.weights: dict[Weights, Path] = {
            "last": path / "model.h5",
            "best": path / "best.h5",
            "raw": path / "raw.h5",
        }
        self.checkpoints = path / "checkpoints"
        self.samples = path / "samples"
        self.tensorboard = path / "tensorboard"
        self.postmortem = path / "postmortem"
        self.postmortem_report = self.postmortem / "report.json"
        self.postmortem_state = self.postmortem / "state.h5"
        self.postmortem_batch = self.postmortem / "batch.h5"
        self.wandb_id_file = path / "wandb" / "eqtrain-run-id"
        # Where the commands write, unless they are given an output.
        self.export_file = path / "model.jaxexport"
        self.curves_file = path / "curves.png"

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Reserves the folder for one live run. It must be a run's folder already, or empty."""
        if files.is_run(self.path):
            self.require_known_format()
        elif self.path.exists() and not self.path.is_dir():
            raise InputError(f"The run folder {self} is a file. Choose another run_dir.")
        else:
            contents = [path.name for path in _children(self.path) if not self._is_litter(path)]
            if contents:
                raise InputError(
                    f"{self} is no eqtrain run, but holds {abridge(contents, limit=4)}. "
                    "Choose an empty or new run_dir."
                )
        with locked(self.log_file):
            yield

    # The configuration and the summary.

    def read_config(self) -> dict[str, Any]:
        if not files.is_run(self.path):
            raise InputError(
                f"{self} is no run folder: it has no {self.config_file.name} that eqtrain wrote."
            )
        stored = parsed_values(read_yaml(self.config_file))
        files.require_format(self.config_file, stored[files.RUN_FORMAT_KEY], FORMAT)
        return stored

    def require_known_format(self) -> None:
        """Refuses a run that a later eqtrain wrote, whose files may mean something else."""
        if files.is_run(self.path):
            self.read_config()

    def recipe(self) -> str | None:
        return self.read_config().get("recipe")

    def data_fingerprint(self) -> str | None:
        return self.read_config().get("data")

    def write_config(self, sections: Mapping[str, Any]) -> None:
        content = {files.RUN_FORMAT_KEY: FORMAT, **sections, "versions": versions()}
        files.replace_text(self.config_file, dump_yaml(content))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.replace_text(self.summary_file, json.dumps(_strict_json(summary), indent=2) + "\n")

    # Weights and checkpoints.

    def find_weights(self, which: Weights) -> Path:
        """The file with these weights. A run without validation or EMA has only the last."""
        return self.weights[which] if self.weights[which].exists() else self.weights["last"]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def checkpoint_record(self, step: int) -> Path:
        return self.checkpoint(step) / "record" / "metadata"

    def checkpoint_steps(self) -> list[int]:
        """The complete checkpoints, oldest first. Each gets its name only once it is complete."""
        names = (path.name for path in _children(self.checkpoints))
        return sorted(int(name) for name in names if name.isdecimal())

    def prune_checkpoints(self, *, keep_last: int, best_step: int | None) -> None:
        for step in self.checkpoint_steps()[:-keep_last]:
            if step != best_step:
                # Renaming is atomic, so a checkpoint that is half deleted is never listed.
                shutil.rmtree(self.checkpoint(step).rename(self.checkpoints / f"{step}.deleted"))

    def prepare_to_start(self, resumed_step: int | None) -> None:
        """Clears away what does not belong to a run that starts, or resumes after this step."""
        with files.writing(self.path):
            for path in _children(self.checkpoints):
                if ".orbax-checkpoint-tmp" in path.name or path.suffix == ".deleted":
                    shutil.rmtree(path)  # A run was killed while it wrote or pruned this.
            for step in self.checkpoint_steps():
                if step > (resumed_step or 0):  # Resuming passed over it, so it is damaged.
                    aside = self.checkpoints / f"{step}.damaged"
                    shutil.rmtree(aside, ignore_errors=True)
                    self.checkpoint(step).rename(aside)
            self.summary_file.unlink(missing_ok=True)
            if resumed_step is None:
                shutil.rmtree(self.postmortem, ignore_errors=True)

    # Logs and pictures.

    def append(self, log: Path, data: bytes) -> None:
        with files.writing(log):
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                file.write(data)

    def rewrite(self, log: Path, data: bytes) -> None:
        with files.replacing(log) as scratch:
            scratch.write_bytes(data)

    def truncate(self, log: Path, size: int) -> None:
        """Shortens a log to its first `size` bytes. An empty log is removed."""
        with files.writing(log):
            if size:
                os.truncate(log, size)
            else:
                log.unlink(missing_ok=True)

    def new_event_file(self, split: str) -> Path:
        # TensorBoard reads the files of a folder in the order of their names.
        return self.tensorboard / split / f"events.out.tfevents.{time.time():.6f}.eqtrain"

    def event_files(self, split: str) -> list[Path]:
        return [path for path in _children(self.tensorboard / split) if path.suffix == ".eqtrain"]

    def sample_file(self, name: str, step: int) -> Path:
        stem = re.sub(r"[^\w-]+", "-", name)
        return self.samples / f"{stem}_step{step:07d}.png"

    def remove_samples_after(self, step: int) -> None:
        for path in _children(self.samples):
            match = re.search(r"_step(\d{7,})\.png$", path.name)
            if match and int(match[1]) > step:
                path.unlink()

    def _is_litter(self, path: Path) -> bool:
        """Whether a file browser left this, or a run that died before writing its configuration."""
        if path == self.log_file:
            return not path.stat().st_size
        return path.name in (".DS_Store", "Thumbs.db") or path.name.endswith(files.PARTIAL_SUFFIX)


def is_run_file_name(path: Path) -> bool:
    """Whether `fit` would write a file of this name at the top of a run folder."""
    run = RunFolder(path.parent)
    own = run.config_file, run.log_file, run.summary_file, *run.tables.values()
    return path in own or path in run.weights.values()


def output_path(path: Path, *, inputs: Iterable[Path | None]) -> Path:
    """Returns `path`, unless writing to it would destroy one of `inputs`, or a file of a run."""
    if path.exists() and any(x and x.exists() and path.samefile(x) for x in inputs):
        raise InputError(f"The output {path} is also an input. Choose another.")
    if is_run_file_name(path) and files.is_run(path.parent):
        raise InputError(f"The output {path} is one of the run's own files. Choose another.")
    return path


def read_options(
    path: Path, cls: type, section: Literal["config", "given", "metadata"]
) -> Mapping[str, Any]:
    """The values for the dataclass `cls` in a YAML file.

    If `path` is a run folder, or the configuration file of one, they are that `section` of it.
    """
    stored = RunFolder(path).read_config() if path.is_dir() else read_yaml(path)
    if files.RUN_FORMAT_KEY not in stored:
        return stored
    files.require_format(path, parsed_values(stored[files.RUN_FORMAT_KEY]), FORMAT)
    if recipe_of(cls) not in (None, stored.get("recipe")):
        raise InputError(f"{path} is not a run of the recipe {recipe_of(cls)}.")
    if section == "metadata":
        if stored.get("metadata") is None:
            raise InputError(f"{path} has no metadata. Give `fit` the configuration as that.")
        return stored["metadata"]
    # `given` is stored only if it differs from `config`.
    options = stored.get(section) or stored["config"]
    # The folder may have been moved since it stored its own path.
    return options | {"run_dir": path} if path.is_dir() else options


def versions() -> dict[str, str]:
    """The versions of Python, and of the packages that a run's numbers depend on."""
    found = {"python": platform.python_version()}
    for package in ("eqtrain", "jax", "jaxlib", "equinox", "optax", "orbax-checkpoint", "numpy"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "unknown"
    return found


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _strict_json(value: Any) -> Any:
    """`value` with lists for its arrays, and `None` for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: _strict_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return _strict_json(value.tolist())
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
