"""Finding what `optax.inject_hyperparams` keeps in an optimiser's state, by the arrays' paths."""

from typing import Any, NamedTuple

from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain.sharding import processes

_VALUES, _SCHEDULES = "hyperparams", "hyperparams_states"


class Hyperparam(NamedTuple):
    """One injected value. An optimiser of several parts may have several of one name."""

    name: str
    path: str
    """Its path in a `TrainState`."""
    value: Any
    schedule: dict[str, str]
    """The paths in a `TrainState` of its schedule's arrays, by field. A constant has none."""


def injected(opt_state: PyTree, prefix: str = "opt_state") -> list[Hyperparam]:
    """Every hyperparameter in an optimiser's state."""
    arrays, found = dict(trees.named_arrays(opt_state, prefix)), []
    for path, value in arrays.items():
        owner, _, name = path.partition(f".{_VALUES}.")
        if name:
            start = f"{owner}.{_SCHEDULES}.{name}."
            schedule = {x[len(start) :]: x for x in arrays if f"{x}.".startswith(start)}
            found.append(Hyperparam(name, path, value, schedule))
    return found


def hyperparams_of(state: Any) -> list[Hyperparam]:
    """Those of a `TrainState`. Under `custom_step`, any optimisers are in the carry."""
    return injected(state.model, "model") if state.opt_state is None else injected(state.opt_state)


def constant_hyperparams(found: list[Hyperparam]) -> dict[str, str]:
    """The values that follow no schedule, as text, by their paths."""
    values = {x.path: processes.to_host(x.value) for x in found if not x.schedule}
    # The text of a whole array would depend on NumPy's print options.
    return {path: " ".join(map(str, value.flat)) for path, value in values.items()}


def is_hyperparam(path: str, *, or_schedule: bool = False) -> bool:
    """Whether `path` leads to an injected value, or with `or_schedule` also into its schedule."""
    parts = path.split(".")
    return _VALUES in parts or (or_schedule and _SCHEDULES in parts)
