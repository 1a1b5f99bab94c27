"""What must stay the same for a resumed run to be the same run."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.matcher import differences, listing, manifest
from eqtrain.config.values import to_plain
from eqtrain.data.loader import Loader, loader_settings
from eqtrain.run.config import FitConfig, best_mode
from eqtrain.run.phases import Stage
from eqtrain.sharding import processes
from eqtrain.step.recompile import static_facts
from eqtrain.step.state import TrainState
from eqtrain.step.step import program_for
from eqtrain.store.folder import RunFolder, is_run_file_name

SEED = "key (the seed)"


@dataclasses.dataclass(frozen=True)
class Identity:
    """A run's settings, by name. The layout and accumulation are left out, since they may change.

    Checkpoints store the names, and also the class names of the configuration's groups.
    """

    facts: dict[str, str]
    """Settings that are compared only if both sides have them, since a new version may add some."""
    entries: dict[str, str]
    """The items of a mapping given as `metadata`. Adding or removing one counts as a change."""
    arrays: dict[str, str]
    """The type and shape of each array of the state."""

    @staticmethod
    def of(
        stages: Sequence[Stage],
        state: TrainState,
        valid: Mapping[str, Any],
        config: FitConfig,
        metadata: Any,
    ) -> "Identity":
        """The identity of a run during the last of `stages`. Later ones are still free to change.

        `valid` has the facts of the validation data.
        """
        step, batches = stages[-1].step, stages[-1].batches
        facts = {SEED: processes.to_host(state.key).tolist()}
        facts |= dict(_settings(config, "")) | {"best_mode": best_mode(config)}
        if isinstance(batches, Loader):
            facts |= {f"loader.{name}": value for name, value in loader_settings(batches).items()}
        facts |= valid
        for name, value in program_for(step, state)[0].settings().items():
            facts.update(_settings(value, f"step.{name}"))
        entries = dict(_settings(metadata, "")) if isinstance(metadata, Mapping) else {}
        if len(stages) > 1:
            entries["the starts of the phases so far"] = [stage.start for stage in stages[1:]]
        if dataclasses.is_dataclass(metadata):
            facts |= {f"metadata.{name}": value for name, value in _settings(metadata, "")}
        arrays = manifest(dict(trees.named_arrays(state)))
        model = {
            k: v for k, v in static_facts(state.model, "model", _stable_name) if k not in arrays
        }
        return Identity(model | _as_json(facts), _as_json(entries), arrays)

    def to_json(self) -> dict[str, Any]:
        return {"facts": self.facts, "entries": self.entries}

    def compare(
        self, record: Mapping[str, Any], folder: RunFolder, *, accept: bool
    ) -> dict[str, str]:
        """The changes since the checkpoint with this `record`. Raises unless they are accepted."""
        stored = record["identity"]
        if "loader.seed" in stored["facts"]:  # The loaders of format 1 had no weights.
            stored = stored | {"facts": {"loader.weights": "null"} | stored["facts"]}
        if stored["facts"].get("optimizer") == '"OptimizerConfig"':  # Nor had it plain momentum.
            stored = stored | {"facts": {"optimizer.nesterov": "true"} | stored["facts"]}
        shared = [name for name in self.facts if name in stored["facts"]]
        changes = differences(stored["entries"], self.entries) | differences(
            {name: stored["facts"][name] for name in shared},
            {name: self.facts[name] for name in shared},
        )
        reshaped = list(differences(record["arrays"], self.arrays).values())
        if reshaped:
            own = [line for line in reshaped if line.startswith("model.")]
            hint = (
                "" if own else " To start it from these weights, set init_weights (--init-weights)."
            )
            lines = listing([*changes.values(), *(own or reshaped)])
            raise InputError(
                f"{folder} holds a run with other arrays:{lines}"
                f"Choose a new run_dir (--run-dir).{hint}"
            )
        if changes and not accept:
            raise InputError(
                f"{folder} holds a run with other settings:{listing(changes.values())}"
                "Choose a new run_dir (--run-dir), or go on with accept_changes "
                "(--accept-changes)."
            )
        return changes


def is_users_own(name: str) -> bool:
    """Whether a setting is of the model, `metadata` or a subclass, and so of unknown effect."""
    is_of_fit = name in (field.name for field in dataclasses.fields(FitConfig))
    return not (is_of_fit or name == SEED or name.startswith(("loader.", "valid.", "step.")))


def _settings(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves of `value`, less the fields that a dataclass lists in `free_on_resume`."""
    if dataclasses.is_dataclass(value):
        free = getattr(value, "free_on_resume", ())
        names = [field.name for field in dataclasses.fields(value) if field.name not in free]
        if path:  # The class name shows when a group is added, removed or swapped for another.
            yield path, type(value).__name__
        for name in names:
            yield from _settings(getattr(value, name), trees.join(path, name))
    elif isinstance(value, Mapping) and not path:
        for name, item in value.items():
            yield from _settings(item, str(name))
    elif isinstance(value, Path):
        # Only the end of a path counts, so that a project can be moved. All runs have files of the
        # same names, so for those the end includes the run's folder.
        yield path, "/".join(value.parts[-2:] if is_run_file_name(value) else value.parts[-1:])
    else:
        yield path, value


def _stable_name(leaf: Any) -> str:
    """Like `repr`, but without memory addresses, which would differ from launch to launch."""
    if isinstance(leaf, bool | int | float | str):
        return repr(leaf)
    return getattr(leaf, "__name__", type(leaf).__name__)


def _as_json(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each setting as JSON text, in which 1 and 1.0 are the same."""

    def normal(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(normal, value))
        if isinstance(value, dict):
            return {key: normal(item) for key, item in value.items()}
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return {
        name: json.dumps(normal(to_plain(value)), sort_keys=True)
        for name, value in settings.items()
    }
