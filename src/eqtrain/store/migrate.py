"""All that knows an older format. Each function returns what today's eqtrain would have stored."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from eqtrain.step.hyperparams import constant_hyperparams, injected, is_hyperparam
from eqtrain.step.state import KEY_MASK

Record: TypeAlias = dict[str, Any]
"""JSON data that is saved with a state, in the same atomic write."""
SEED = "key (the seed)"
"""The name of the run's first key among a record's facts."""


def checkpoint_record(record: Record) -> Record:
    """The record of a checkpoint, as far as that follows from the stored one alone."""
    if record["format"] == 1:
        record = _from_format_1(record)
    if "begun_in" not in record:
        record = _from_format_2(record)
    progress = record["progress"]
    return record | {"progress": progress | {"window": _window(progress["window"])}}


def record_to_resume_from(
    record: Record,
    read_arrays: Callable[[Sequence[str]], dict[str, Any]],
    read_validation: Callable[[int], Mapping[str, Any]],
) -> Record:
    """Adds to a `checkpoint_record` what format 1 left out, but a resumed run needs.

    `read_arrays` reads arrays of the checkpoint by their paths. `read_validation` gives the metrics
    of a step, or none if its checkpoint is gone.
    """
    if record["format"] != 1:
        return record
    # Nothing could change the hyperparameters then, so the state has those that were given.
    paths = [path for path in record["arrays"] if is_hyperparam(path, or_schedule=True)]
    stored = {path.removeprefix("opt_state."): x for path, x in read_arrays(paths).items()}
    probe = {"hyperparameters": constant_hyperparams(injected(stored)), "environment": None}

    # Equal scores were not yet told apart by their losses.
    progress, best_loss = record["progress"], math.inf
    if progress["best_step"] is not None:
        valid = read_validation(progress["best_step"])
        own = re.sub(r"[^/]+$", "loss", progress["criterion"].partition(" ")[2])
        found = valid.get(own, valid.get("loss"))
        best_loss = found if isinstance(found, float) and not math.isnan(found) else math.inf
    return record | {"probe": probe, "progress": progress | {"best_loss": best_loss}}


def _from_format_1(record: Record) -> Record:
    facts = record["identity"]["facts"]
    # A setting that is missing is not compared. These two did exist, with no other choice.
    if "loader.seed" in facts:
        facts = {"loader.weights": "null"} | facts
    if facts.get("optimizer") == '"OptimizerConfig"':
        facts = {"optimizer.nesterov": "true"} | facts
    window = {"steps": record["progress"]["window"]["applied"], "running": {}}
    return record | {
        "identity": record["identity"] | {"facts": facts},
        "progress": record["progress"]
        | {"window": window | {"inherited": record["progress"]["window"]}},
        "positions": [record["position"]],  # Only the first process's was stored.
        "frozen": {},
        "aliases": {},
        "callbacks": {},
        "unfinished": None,
    }


def _from_format_2(record: Record) -> Record:
    """The run's key was the user's own. It stays that, but is compared in today's form."""
    facts = dict(record["identity"]["facts"])
    if SEED in facts:
        facts[SEED] = json.dumps((np.array(json.loads(facts[SEED])) ^ KEY_MASK).tolist())
    return record | {
        "begun_in": record["format"],
        "identity": record["identity"] | {"facts": facts},
    }


def as_loaded(record: Record, description: str, wanted: str) -> str:
    """What a stored array, such as `bfloat16[3]`, can be loaded as.

    Before format 3, trained weights and their moments stayed in 16 bits if they came in those.
    """
    widened = re.sub(r"^b?float16", "float32", description)
    return wanted if record["begun_in"] < 3 and widened == wanted else description


def _window(window: Record) -> Record:
    """Format 1 added up the values of each step, whatever their kind. The step's own are known.

    A checkpoint of format 2 still has such sums, if the row that they belong to is unfinished.
    """
    steps, running, totals = window["steps"], dict(window["running"]), {}
    for name, total in window["inherited"]["totals"].items():
        match name.rpartition("/")[2]:
            case "skipped":
                steps += int(total) if name == "skipped" else 0
                total += running[name][1] if name in running else 0
                running[name] = ["sum", total, 0, total]
            case "learning_rate" | "loss_scale":
                running.setdefault(name, ["latest", total, 0, total])
            case _:
                totals[name] = total
    inherited = {"totals": totals, "applied": window["inherited"]["applied"]}
    return {"steps": steps, "running": running, "inherited": inherited}
