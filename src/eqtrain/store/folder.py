"""`RunFolder`: the name of every file that a run stores, and the operations on those files.

Other modules decide what goes into a file, and ask a `RunFolder` where it is and to change it. This
module imports no JAX, because parsing `--config RUN_DIR` uses it.
"""

import contextlib
import datetime
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from eqtrain._base import files
from eqtrain._base.errors import InputError, abridge
from eqtrain._base.paths import UrlPath, as_path, children, files_below, rebase
from eqtrain.config.values import parsed_values, recipe_of
from eqtrain.config.yaml import dump_yaml, read_scalars, read_yaml
from eqtrain.store.storage import BucketStorage, DiskStorage, copy_file, scratch_folder

FORMAT = 1
SPLITS = ("train", "valid", "speed")

_LARGEST_IN_SUMMARY = 100 * 100
_LEFTOVER = re.compile(r"\d+\.(orbax-checkpoint-tmp.*|deleted)")
_SAMPLE = re.compile(r"(?P<name>.*)_step(?P<step>\d{7,})\.png")
_PACK = re.compile(r"step\d+-[0-9a-f]{8}($|\.orbax)")

Weights: TypeAlias = Literal["best", "last", "raw"]
"""A choice of a run's weights: the best by validation, the last, or the last without the EMA."""


class RunFolder:
    """The folder of one run, on a disk or in a bucket. Making this object touches nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # An absolute path stays right if a callback changes the working directory.
        self.path = path = as_path(path).absolute()
        self._storage = BucketStorage(path) if isinstance(path, UrlPath) else DiskStorage()
        self._leases = path / "lock"
        launch = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H-%M-%S.%f")
        self.replaced = path / "replaced" / launch
        """Where this launch keeps what it would otherwise overwrite or drop."""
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
        self.frozen = path / "frozen"
        """Has the packs of frozen arrays that the checkpoints share."""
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
        self.report_file = path / "report.html"

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Reserves the folder for one live run. It must be a run's folder already, or empty."""
        if files.is_run(self.path):
            self.require_known_format()
        elif self.path.exists() and not self.path.is_dir():
            raise InputError(
                f"The run folder {self} is a file. Choose another run_dir (--run-dir)."
            )
        elif not any(self.checkpoint_record(x).exists() for x in self.checkpoint_steps()):
            contents = [path.name for path in children(self.path) if not self._is_litter(path)]
            if contents:
                raise InputError(
                    f"{self} is no eqtrain run, but holds {abridge(contents, limit=4)}. "
                    "Choose an empty or new run_dir (--run-dir)."
                )
        with self._storage.claim(self.log_file, self._leases):
            yield

    @contextlib.contextmanager
    def leaving_mark(self) -> Iterator[str]:
        """Yields the name of a new, empty file in the folder, and then removes that file."""
        mark = self.path / f".{secrets.token_hex(8)}{files.PARTIAL_SUFFIX}"
        with files.writing(self.path):
            mark.write_bytes(b"")
        try:
            yield mark.name
        finally:
            mark.unlink(missing_ok=True)

    def has_mark(self, name: str) -> bool:
        # Listing a folder makes a network file system drop what it has cached about it.
        if not isinstance(self.path, UrlPath):
            with contextlib.suppress(PermissionError):
                children(self.path.parent)
        return self.path / name in children(self.path)

    def set_aside(self, path: Path) -> None:
        """Moves a file or a folder into `replaced`, if it exists."""
        if path.exists():
            with files.writing(self.replaced):
                self._storage.move(path, self.kept_path(path))

    def keep_copy(self, path: Path) -> None:
        """Copies a file into `replaced`, if it exists."""
        if path.exists():
            copy_file(path, self.kept_path(path))

    def kept_path(self, path: Path) -> Path:
        return rebase(path, self.path, self.replaced)

    # The configuration and the summary.

    def read_config(self) -> dict[str, Any]:
        if not files.is_run(self.path):
            raise InputError(
                f"{self} is no run folder: it has no {self.config_file.name} that eqtrain wrote."
            )
        try:
            stored = read_yaml(self.config_file)
        except InputError as error:
            raise InputError(f"{error} Or remove it, and repeat the run's command.") from error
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
        """Writes the configuration. If that changes the file, the old one is kept."""
        text = dump_yaml({files.RUN_FORMAT_KEY: FORMAT, **sections, "versions": versions()})
        if not self.config_file.exists() or self.config_file.read_bytes() != text.encode():
            self.keep_copy(self.config_file)
            files.replace_text(self.config_file, text)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        files.replace_text(self.summary_file, json.dumps(_strict_json(summary), indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        """How the run ended. It is empty while the run is live, and after it was killed."""
        try:
            return dict(json.loads(self.summary_file.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{self.summary_file} is not as eqtrain wrote it: {error}. Mend or remove it."
            ) from error

    # Weights and checkpoints.

    def find_weights(self, which: Weights) -> Path:
        """The file with these weights. A run without validation or EMA has only the last."""
        return self.weights[which] if self.weights[which].exists() else self.weights["last"]

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def checkpoint_record(self, step: int) -> Path:
        return self.checkpoint(step) / "record" / "metadata"

    def checkpoint_steps(self) -> list[int]:
        """The steps that have a complete checkpoint, oldest first."""
        numbered = filter(_is_numbered, children(self.checkpoints))
        return sorted(int(path.name) for path in numbered if self._storage.is_complete(path))

    def make_way_for(self, step: int) -> None:
        """Renames a checkpoint that is about to be written again. `settle_rewrites` follows."""
        self._storage.move(self.checkpoint(step), self.checkpoint(step).with_suffix(".outdated"))

    def settle_rewrites(self) -> None:
        """Drops an outdated checkpoint if its successor is complete, and otherwise puts it back."""
        for outdated in children(self.checkpoints):
            if re.fullmatch(r"\d+\.outdated", outdated.name):
                successor = outdated.with_suffix("")
                if self._storage.is_complete(successor):
                    self._storage.remove_tree(outdated)
                else:
                    if successor.exists():
                        self._storage.remove_tree(successor)
                    self._storage.move(outdated, successor)

    def remove_checkpoint(self, step: int) -> None:
        self._storage.remove_tree(self.checkpoint(step))

    def packs(self) -> list[str]:
        """The names of the packs of frozen arrays, and of any whose writing was cut short."""
        return [path.name for path in children(self.frozen) if _PACK.match(path.name)]

    def describe_pack(self, name: str) -> str:
        """Text that changes when a file of the pack does, as far as shows without reading it."""
        stats = {str(path): path.stat() for path in files_below(self.frozen / name)}
        facts = {path: (x.st_size, x.st_mtime_ns) for path, x in stats.items()}
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def remove_pack(self, name: str) -> None:
        self._storage.remove_tree(self.frozen / name)

    def new_pack_name(self, step: int) -> str:
        return f"step{step}-{secrets.token_hex(4)}"

    def prepare_to_start(self, resumed_step: int | None) -> None:
        """Clears the way for a run that starts anew, or resumes after this step."""
        with files.writing(self.path):
            steps = self.checkpoint_steps()
            for path in children(self.checkpoints):
                is_unfinished = _is_numbered(path) and int(path.name) not in steps
                if path.is_dir() and (is_unfinished or _LEFTOVER.fullmatch(path.name)):
                    self._storage.remove_tree(path)  # A run died while it wrote or pruned this.
            for name in self.packs():
                if "." in name or not self._storage.is_complete(self.frozen / name):
                    self.remove_pack(name)
            for step in steps:
                if step > (resumed_step or 0):  # Resuming passed over it, so it is damaged.
                    damaged = self.checkpoints / f"{step}.damaged"
                    self.set_aside(damaged)
                    self._storage.move(self.checkpoint(step), damaged)
            if resumed_step is None:
                for path in (*self.tables.values(), self.summary_file, self.postmortem):
                    self.set_aside(path)
                for split in SPLITS:
                    self.set_aside(self.tensorboard / split)
            self.summary_file.unlink(missing_ok=True)

    # Logs and pictures. Only the run that has claimed the folder may change them.

    def read_messages(self) -> str:
        exists = self.log_file.exists()
        return self.log_file.read_text(encoding="utf-8", errors="replace") if exists else ""

    def working_copy(self, log: Path) -> Path:
        """A local path at which to read the latest content of a log. It may not exist yet."""
        return self._storage.working_copy(log)

    def append(self, log: Path, data: bytes) -> None:
        with self._storage.changing(log) as path, path.open("ab") as file:
            file.write(data)

    @contextlib.contextmanager
    def rewriting(self, log: Path) -> Iterator[Path]:
        """Yields a scratch path, which then takes the place of the log."""
        with self._storage.changing(log) as path, files.replacing(path) as scratch:
            yield scratch

    def truncate(self, log: Path, size: int) -> None:
        """Shortens a log to its first `size` bytes. An empty log is removed."""
        if size and size == self.working_copy(log).stat().st_size:
            return
        with self._storage.changing(log) as path:
            if size:
                os.truncate(path, size)
            else:
                path.unlink(missing_ok=True)

    def publish_logs(self) -> None:
        """Brings the logs in the folder up to date with their working copies."""
        self._storage.publish()

    @contextlib.contextmanager
    def local_folder_for(self, folder: Path) -> Iterator[Path]:
        """A local path for a library that writes into `folder`. Afterwards, the files are there."""
        if not isinstance(folder, UrlPath):
            yield folder
            return
        with scratch_folder(folder, "output") as scratch:
            yield scratch
            for path in files_below(scratch):
                copy_file(path, rebase(path, scratch, folder))

    def new_event_file(self, split: str) -> Path:
        # TensorBoard reads the files of a folder in the order of their names.
        return self.tensorboard / split / f"events.out.tfevents.{time.time():.6f}.eqtrain"

    def event_files(self, split: str) -> list[Path]:
        return [path for path in children(self.tensorboard / split) if path.suffix == ".eqtrain"]

    def sample_file(self, name: str, step: int, taken: Iterable[Path] = ()) -> Path:
        """The file for a picture. It gets a number if its name would be among those `taken`."""
        stem = re.sub(r"[^\w-]+", "-", name)
        stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        paths = (self.samples / f"{stem}_step{step:07d}.png" for stem in stems)
        names = {path.name.casefold() for path in taken}  # Some file systems ignore the case.
        return next(path for path in paths if path.name.casefold() not in names)

    def sample_files(self) -> dict[str, dict[int, Path]]:
        """The logged pictures, by name and step."""
        found: dict[str, dict[int, Path]] = {}
        for path in children(self.samples):
            if (match := _SAMPLE.fullmatch(path.name)) and not path.name.startswith("."):
                found.setdefault(match["name"], {})[int(match["step"])] = path
        return found

    def set_aside_samples_after(self, step: int) -> None:
        for path in children(self.samples):
            match = _SAMPLE.fullmatch(path.name)
            if match and int(match["step"]) > step:
                self.set_aside(path)

    def _is_litter(self, path: Path) -> bool:
        """Whether a file browser left this, or a run that died before writing its configuration."""
        if path == self.log_file:
            return not path.stat().st_size
        if path == self._leases:
            return isinstance(path, UrlPath)
        return path.name in (".DS_Store", "Thumbs.db") or path.name.endswith(files.PARTIAL_SUFFIX)


def is_run_file_name(path: Path) -> bool:
    """Whether `fit` would write a file of this name at the top of a run folder."""
    run = RunFolder(".")
    own = run.config_file, run.log_file, run.summary_file, *run.tables.values()
    return path.name in [file.name for file in (*own, *run.weights.values())]


def is_runs_config(path: Path) -> bool:
    """Whether `path` is a run folder or the configuration file of one, which has every option."""
    return path.is_dir() or (path.is_file() and files.RUN_FORMAT_KEY in read_scalars(path))


def read_options(
    path: Path, cls: type, section: Literal["config", "given", "metadata"]
) -> Mapping[str, Any]:
    """The values for the dataclass `cls` in a YAML file.

    If `path` is a run folder, or the configuration file of one, they are that `section` of it.
    """
    stored = RunFolder(path).read_config() if path.is_dir() else read_scalars(path)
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


def _is_numbered(path: Path) -> bool:
    """Whether a checkpoint has this name. A user's copy, such as `100 (1)` or `0100`, is none."""
    return re.fullmatch(r"0|[1-9][0-9]*", path.name) is not None


def _strict_json(value: Any) -> Any:
    """`value` without large arrays, and with `None` for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        small = {k: x for k, x in value.items() if getattr(x, "size", 1) <= _LARGEST_IN_SUMMARY}
        return {key: _strict_json(item) for key, item in small.items()}
    if hasattr(value, "tolist"):
        return _strict_json(value.tolist())
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
