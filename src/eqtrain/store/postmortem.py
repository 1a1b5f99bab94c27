"""The stored post-mortem: the state and the batch of a step that was non-finite."""

import json

import numpy as np
from jaxtyping import Int

from eqtrain._base import files
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
from eqtrain.store.batches import describe_structure, shapes_from
from eqtrain.store.folder import RunFolder
from eqtrain.store.weights import load_weights, save_weights

FORMAT = 1


def save_postmortem(
    folder: RunFolder,
    state: TrainState,
    batch: Batch,
    indices: Int[np.ndarray, " batch"] | None,
    report: str,
) -> None:
    """Every process must call this. An earlier post-mortem is set aside."""
    processes.on_first(lambda: folder.set_aside(folder.postmortem))
    save_weights(folder.postmortem_state, state)
    save_weights(folder.postmortem_batch, batch)
    record = {
        "format": FORMAT,
        "report": report,
        "indices": None if indices is None else indices.tolist(),
        "batch": describe_structure(batch),
    }
    processes.on_first(lambda: files.replace_text(folder.postmortem_report, json.dumps(record)))


def load_postmortem(
    folder: RunFolder, like: TrainState
) -> tuple[TrainState, Batch, Int[np.ndarray, " batch"] | None]:
    """The state before the step, its batch, and the indices of that batch's examples."""
    if not folder.postmortem_report.is_file():
        raise InputError(f"{folder} holds no post-mortem: no run there stopped as non-finite.")
    record = json.loads(folder.postmortem_report.read_bytes())
    files.require_format(folder.postmortem_report, record.get("format"), FORMAT)
    state = load_weights(folder.postmortem_state, like)
    batch = load_weights(folder.postmortem_batch, shapes_from(record["batch"]))
    return state, batch, None if record["indices"] is None else np.array(record["indices"])
