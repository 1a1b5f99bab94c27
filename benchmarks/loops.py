"""Ways to train an Equinox model, and the race between them and the peers."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import eqtrain as et
from benchmarks.measuring import MANY_ROUNDS, race
from benchmarks.tasks import KEY, OPTIMIZER, Contender, Task, loss_and_state
from eqtrain.ops.compiler import compiler_options

# The package of each peer, and the function in `peers/with_PACKAGE.py` that trains with it.
PYTORCH = {"PyTorch": ("torch", "contend"), "PyTorch, compiled": ("torch", "contend_compiled")}
PEERS = {"Flax NNX": ("flax", "contend"), "Keras 3 on JAX": ("keras", "contend"), **PYTORCH}


def update(trained: tuple, batch: Any, axis: str | None = None) -> tuple[tuple, Array]:
    model, state, opt_state = trained
    gradient = eqx.filter_value_and_grad(loss_and_state, has_aux=True)
    (loss, state), grads = gradient(model, state, batch)
    if axis is not None:
        loss, grads = jax.lax.pmean((loss, grads), axis)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, eqx.filter(model, eqx.is_array))
    return (eqx.apply_updates(model, updates), state, opt_state), loss


def start(model: Any, state: Any) -> tuple:
    return model, state, OPTIMIZER.init(eqx.filter(model, eqx.is_array))


def flat_step(
    trained: tuple, *, tuned: bool = True
) -> tuple[Callable[..., Any], list[Array], Callable[..., tuple]]:
    """The floor's step, the leaves that it starts from, and what puts them together again."""
    arrays, rest = eqx.partition(trained, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def rebuild(leaves: list[Array]) -> tuple:
        return eqx.combine(structure.unflatten(leaves), rest)

    def step(leaves: list[Array], batch: Any) -> tuple[list[Array], Array]:
        trained, loss = update(rebuild(leaves), batch)
        return jax.tree.leaves(eqx.filter(trained, eqx.is_array)), loss

    options = compiler_options(jax.default_backend()) if tuned else None
    return jax.jit(step, donate_argnums=0, compiler_options=options), leaves, rebuild


def floor(task: Task, *, tuned: bool = True) -> Contender:
    """A donating `jax.jit` over a flat list of leaves. If `tuned`, it has our compiler options."""
    step, leaves, rebuild = flat_step(start(task.model, task.state), tuned=tuned)
    leaves = [jnp.copy(leaf) for leaf in leaves]

    def train() -> list[Array]:
        nonlocal leaves
        for batch in task.batches:
            leaves, _ = step(leaves, batch)
        return leaves

    return Contender(train, lambda: task.loss(*rebuild(leaves)[:2]))


def tutorial(task: Task) -> Contender:
    step, trained = eqx.filter_jit(update), start(task.model, task.state)

    def train() -> tuple:
        nonlocal trained
        for batch in task.batches:
            trained, _ = step(trained, batch)
        return trained

    return Contender(train, lambda: task.loss(*trained[:2]))


def pmap(task: Task) -> Contender:
    """On one device like the others. As such scripts do, it reads the loss after each step."""
    arrays, rest = eqx.partition(start(task.model, task.state), eqx.is_array)
    arrays = jax.tree.map(lambda x: x[None], arrays)

    @functools.partial(jax.pmap, axis_name="devices", donate_argnums=0)
    def step(arrays: tuple, batch: Any) -> tuple[tuple, Array]:
        trained, loss = update(eqx.combine(arrays, rest), batch, "devices")
        return eqx.filter(trained, eqx.is_array), loss

    def train() -> tuple:
        nonlocal arrays
        for batch in task.batches:
            arrays, loss = step(arrays, {name: rows[None] for name, rows in batch.items()})
            np.asarray(loss)
        return arrays

    first = lambda: eqx.combine(jax.tree.map(lambda x: x[0], arrays), rest)  # noqa: E731
    return Contender(train, lambda: task.loss(*first()[:2]))


def make_step(**options: Any) -> et.Step:
    def loss_fn(model: Any, batch: Any, key: Array, *state: Any) -> Any:
        loss, new_state = loss_and_state(model, *state or [None], batch)
        return (loss, {}, new_state) if state else loss

    return et.make_step(loss_fn, OPTIMIZER, **{"layout": et.data_parallel(1)} | options)


def fit(task: Task, **options: Any) -> Contender:
    step = make_step()
    state = step.init(task.model, key=jax.random.key(KEY), model_state=task.state)
    return _fit(task, step, state, lambda state: (state.model, state.model_state), **options)


def fit_custom(task: Task) -> Contender:
    """The floor's own update, as a custom step."""

    def own(trained: tuple, batch: Any, key: Array) -> tuple[tuple, dict[str, Array]]:
        trained, loss = update(trained, batch)
        return trained, {"loss": loss}

    step = et.custom_step(own, layout=et.data_parallel(1))
    state = step.init(start(task.model, task.state), key=jax.random.key(KEY))
    return _fit(task, step, state, lambda state: state.model[:2])


def _fit(
    task: Task,
    step: et.Step,
    state: et.TrainState,
    model_and_state: Callable[[et.TrainState], tuple],
    **options: Any,
) -> Contender:
    def train() -> et.TrainState:
        nonlocal state
        config = et.FitConfig(int(state.step) + task.steps, quiet=True, **options)
        state = et.fit(step, state, task.loader, config).state
        return state

    return Contender(train, lambda: task.loss(*model_and_state(state)))


def own_loop(task: Task, **options: Any) -> Contender:
    step = make_step(**options)
    state = step.init(task.model, key=jax.random.key(KEY), model_state=task.state)

    def train() -> et.TrainState:
        nonlocal state
        for batch in task.batches:
            state, _ = step(state, batch)
        return state

    return Contender(train, lambda: task.loss(state.model, state.model_state))


OURS = {"floor": floor, "eqtrain fit": fit}
USUAL = {"Equinox tutorial": tutorial, "pmap": pmap}


def compare(
    task: Task,
    loops: Mapping[str, Callable[[Task], Contender]],
    peers: Mapping[str, tuple[str, str]],
    rounds: int = MANY_ROUNDS,
) -> dict[str, list[float]]:
    """Races them, once each has been seen to lower the loss by as much as the floor.

    A peer that is not installed, or cannot run here, has no times.
    """
    contenders = {name: make(task) for name, make in loops.items()}
    for name, (package, function) in peers.items():
        if importlib.util.find_spec(package):
            module = importlib.import_module(f"benchmarks.peers.with_{package}")
            if contender := getattr(module, function)(task):
                contenders[name] = contender
    before, gains = task.loss(task.model, task.state), {}
    for name, contender in contenders.items():
        contender.train()
        gains[name] = before - contender.loss()
        np.testing.assert_allclose(gains[name], gains["floor"], 0.02, err_msg=f"{name} differs.")
    seconds = race({name: x.train for name, x in contenders.items()}, rounds, warm=True)
    return seconds | {name: [] for name in peers if name not in seconds}
