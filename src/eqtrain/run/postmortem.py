"""Finding out why steps are non-finite, and keeping what is needed to see it again."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from eqtrain._base import files, trees
from eqtrain._base.errors import EqtrainError, InputError, abridge
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import Batch, PathLike
from eqtrain.run.weights import load_weights, save_weights
from eqtrain.sharding import processes
from eqtrain.sharding.placement import outside_any_mesh
from eqtrain.step.state import TrainState
from eqtrain.step.step import Step

FORMAT = 1
FOLDER = "postmortem"

# In the order in which values flow through a step.
_ADVICE = {
    "batch": "Mend or drop those examples.",
    "model": "An earlier update broke the weights: check the optimiser and its rate.",
    "loss": "Look for log(0), 0/0 or an overflow in the loss, or lower the learning rate.",
    "layer state": "Look for an overflow in the inputs of that layer.",
    "gradient": "Look for sqrt(0), the norm of 0, or a NaN in the unused branch of a `where`.",
    "update": "The gradients are finite, so look at the optimiser and its schedule.",
    "gradient norm": "The gradients are finite but huge: lower the rate, or rescale the data.",
}


@dataclasses.dataclass(frozen=True)
class PostMortem:
    """What went wrong in one step. `step(report.state, report.batch)` takes that step again."""

    step: int
    stage: str | None
    """What went bad first: batch, model, loss, layer state, gradient, update or gradient norm."""
    leaves: list[str]
    """The non-finite leaves of that stage."""
    indices: np.ndarray | None
    """The batch's examples in the data set, if it came from a `Loader`."""
    bad_rows: list[int]
    """The rows of the batch that hold non-finite values."""
    state: TrainState = dataclasses.field(repr=False)
    """The state before the step."""
    batch: Batch = dataclasses.field(repr=False)

    def __str__(self) -> str:
        if self.stage is None:
            return f"Step {self.step} was finite when it was replayed."
        where = f", in {abridge(self.leaves)}" if self.leaves else ""
        lines = [f"At step {self.step} the {self.stage} went bad first{where}."]
        if self.indices is not None:
            lines.append(f"The batch holds the examples {abridge(self.indices, limit=16)}.")
        if self.bad_rows:
            known = self.indices is not None
            culprits = self.bad_rows if self.indices is None else self.indices[self.bad_rows]
            lines.append(f"Non-finite {'examples' if known else 'rows'}: {abridge(culprits)}.")
        return "\n".join([*lines, _ADVICE[self.stage]])


class NonFiniteError(EqtrainError, FloatingPointError):
    """Too many steps in a row were non-finite. `report` is the last one's `PostMortem`."""

    def __init__(self, report: PostMortem) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        streak = int(self.report.state.nonfinite_streak) + 1
        steps = "A step was" if streak == 1 else f"{streak} steps in a row were"
        return f"{steps} non-finite. {self.report}"


def save(report: PostMortem, run_dir: Path) -> None:
    folder = run_dir / FOLDER
    save_weights(folder / "state.h5", report.state)
    save_weights(folder / "batch.h5", report.batch)
    record = {
        "format": FORMAT,
        "report": str(report),
        "indices": None if report.indices is None else report.indices.tolist(),
        "batch": _outline(report.batch),
    }
    processes.on_first(lambda: files.replace_text(folder / "report.json", json.dumps(record)))


def examine(step: Step, halted: TrainState, batch: Batch, indices: np.ndarray | None) -> PostMortem:
    """The post-mortem of the step on `batch` that led to the state `halted`."""
    counters = {
        name: jnp.maximum(getattr(halted, name) - 1, 0)
        for name in ("step", "skipped", "nonfinite", "nonfinite_streak")
    }
    return _diagnose(step, dataclasses.replace(halted, **counters), batch, indices)


@typechecked
def replay(step: Step, run_dir: PathLike, like: TrainState) -> PostMortem:
    """Runs the step again at which a run stopped with a `NonFiniteError`.

    `like` is a state of the same structure. Call this under `jax.debug_nans()` to be shown
    the operation, or with a mended `step` to see whether the report is clean.
    """
    folder = Path(run_dir) / FOLDER
    if not (path := folder / "report.json").is_file():
        raise InputError(f"{run_dir} holds no post-mortem: no run there stopped as non-finite.")
    record = json.loads(path.read_text())
    files.require_format(path, record.get("format"), FORMAT)
    state = load_weights(folder / "state.h5", like)
    batch = load_weights(folder / "batch.h5", _from_outline(record["batch"]))
    return _diagnose(step, state, batch, record["indices"] and np.array(record["indices"]))


def _diagnose(
    step: Step, state: TrainState, batch: Batch, indices: np.ndarray | None
) -> PostMortem:
    @eqx.filter_jit
    def check(state: TrainState, batch: Batch) -> list[tuple[str, dict[str, Array]]]:
        stages = [("batch", _bad(batch, "batch")), ("model", _bad(state.model))]
        for _, report in step._rule.turns(state, batch):
            outcome = report.outcome
            bad_loss = ~jnp.isfinite(outcome.loss.value)
            terms = _bad(
                {name: metric.value for name, metric in outcome.metrics.items()}, "metrics"
            )
            stages += [
                ("loss", {"": bad_loss} | {path: bad & bad_loss for path, bad in terms.items()}),
                ("layer state", _bad(outcome.model_state)),
                ("gradient", _bad(report.grads)),
                ("update", _bad(report.updates)),
                ("gradient norm", {"": report.nonfinite}),
            ]
        return stages

    program, arrays = step._flatten(state)
    with outside_any_mesh():
        state, batch = program.skeleton.fill(program.place(arrays)), program.place_batch(batch)
        stages = processes.to_host(check(state, batch))
    stage, flags = next(((s, flags) for s, flags in stages if any(flags.values())), (None, {}))
    rows = set()
    for leaf in filter(trees.is_float, jax.tree.leaves(processes.to_host(batch))):
        rows.update(np.nonzero(~np.isfinite(leaf))[0].tolist())
    leaves = [path for path, bad in flags.items() if bad and path]
    return PostMortem(int(state.step) + 1, stage, leaves, indices, sorted(rows), state, batch)


def _bad(tree: PyTree, prefix: str = "") -> dict[str, Array]:
    named = trees.named_arrays(tree, prefix)
    flags = [(path, ~jnp.isfinite(leaf).all()) for path, leaf in named if trees.is_float(leaf)]
    return collections.OrderedDict(flags)  # Unlike a dict, it keeps its order through `jit`.


def _outline(node: Any) -> Any:
    """A batch's structure as JSON data. Classes are not stored: records become named tuples."""
    if node is None:
        return None
    if trees.is_array(node):
        return {"array": [node.dtype.name, node.shape]}
    if isinstance(node, Mapping):
        return {"dict": [[key, _outline(value)] for key, value in node.items()]}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_outline(item) for item in node]}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {"record": [[trees.dotted(path), _outline(child)] for path, child in children]}


def _from_outline(outline: Any) -> Any:
    match outline:
        case {"array": [dtype, shape]}:
            return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))
        case {"dict": items}:
            return {key: _from_outline(value) for key, value in items}
        case {"tuple": items}:
            return tuple(map(_from_outline, items))
        case {"list": items}:
            return list(map(_from_outline, items))
        case {"record": items}:
            record: Any = collections.namedtuple("Batch", [name for name, _ in items], rename=True)  # pyright: ignore
            return record(*(_from_outline(value) for _, value in items))
    return None
