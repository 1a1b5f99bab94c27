"""The stored post-mortem: the state and the batch of a step that was non-finite."""

import collections
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from eqtrain._base import files, trees
from eqtrain._base.errors import InputError
from eqtrain._base.types import Batch
from eqtrain.sharding import processes
from eqtrain.step.state import TrainState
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
    """Every process must call this."""
    save_weights(folder.postmortem_state, state)
    save_weights(folder.postmortem_batch, batch)
    record = {
        "format": FORMAT,
        "report": report,
        "indices": None if indices is None else indices.tolist(),
        "batch": _describe_structure(batch),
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
    batch = load_weights(folder.postmortem_batch, _empty_like(record["batch"]))
    return state, batch, None if record["indices"] is None else np.array(record["indices"])


def _describe_structure(node: Any) -> Any:
    """A batch's structure as JSON data. A node of any other class loads as a named tuple."""
    if node is None:
        return None
    if trees.is_array(node):
        return {"array": [node.dtype.name, node.shape]}
    if isinstance(node, Mapping):
        return {"dict": [[key, _describe_structure(value)] for key, value in node.items()]}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_describe_structure(item) for item in node]}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {
        "record": [[trees.dotted(path), _describe_structure(child)] for path, child in children]
    }


def _empty_like(outline: Any) -> Any:
    """The batch that `_describe_structure` described, with shapes in place of its arrays."""
    match outline:
        case {"array": [dtype, shape]}:
            return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
        case {"dict": items}:
            return {key: _empty_like(value) for key, value in items}
        case {"tuple": items}:
            return tuple(map(_empty_like, items))
        case {"list": items}:
            return list(map(_empty_like, items))
        case {"record": items}:
            record: Any = collections.namedtuple("Batch", [name for name, _ in items], rename=True)  # pyright: ignore
            return record(*(_empty_like(value) for _, value in items))
    return None
