"""What the loop costs, beside the floor: a donating `jax.jit` over a flat list of leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import eqtrain as et
from benchmarks.timing import race, report

Batch = dict[str, np.ndarray]

OPTIMIZER = optax.adamw(1e-4)


def loss_fn(model: eqx.nn.MLP, batch: Batch, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
    return jnp.mean((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2)


def update(model: eqx.nn.MLP, opt_state: optax.OptState, batch: Batch) -> tuple:
    loss, grads = eqx.filter_value_and_grad(loss_fn)(model, batch)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), opt_state, loss


def compare(title: str, *, width: int, layers: int, batch_size: int, steps: int) -> None:
    key = jax.random.key(0)
    # With ReLU, so deep a net would die, and its gradients sink to slow subnormal numbers.
    model = eqx.nn.MLP(width, width, width, layers - 1, jnp.tanh, key=key)
    x, y = np.random.default_rng(0).normal(size=(2, 64 * batch_size, width)).astype("f4")
    loader = et.Loader({"x": x, "y": y}, batch_size)
    batches = [loader.batch(n) for n in range(steps)]

    params, static = eqx.partition(model, eqx.is_array)
    first_leaves, treedef = jax.tree.flatten((params, OPTIMIZER.init(params)))

    def flat_update(leaves: list[Array], batch: Batch) -> tuple[list[Array], Array]:
        params, opt_state = treedef.unflatten(leaves)
        model, opt_state, loss = update(eqx.combine(params, static), opt_state, batch)
        return jax.tree.leaves((eqx.filter(model, eqx.is_array), opt_state)), loss

    floor_step, tutorial_step = jax.jit(flat_update, donate_argnums=0), eqx.filter_jit(update)
    step = et.make_step(loss_fn, OPTIMIZER, layout=et.data_parallel(1))
    first_state = step.init(model, key=key)

    def floor() -> eqx.nn.MLP:
        leaves = [jnp.copy(leaf) for leaf in first_leaves]
        for batch in batches:
            leaves, _ = floor_step(leaves, batch)
        return eqx.combine(treedef.unflatten(leaves)[0], static)

    def fit() -> eqx.nn.MLP:
        return et.fit(step, first_state, loader, et.FitConfig(steps, quiet=True)).state.model

    def own_loop() -> eqx.nn.MLP:
        state = first_state
        for batch in batches:
            state, _ = step(state, batch)
        return state.model

    def tutorial() -> eqx.nn.MLP:
        trained, opt_state = model, treedef.unflatten(first_leaves)[1]
        for batch in batches:
            trained, opt_state, _ = tutorial_step(trained, opt_state, batch)
        return trained

    contenders = {
        "floor": floor,
        "fit": fit,
        "step in one's own loop": own_loop,
        "eqx.filter_jit": tutorial,
    }
    losses = [loss_fn(train(), batches[0]) for train in contenders.values()]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3, err_msg="They train differently.")
    report(
        f"{title}: MLP {width} wide, {layers} layers, batch {batch_size}", race(contenders), steps
    )


def main() -> None:
    compare("Small", width=32, layers=32, batch_size=32, steps=500)
    compare("Compute-bound", width=512, layers=5, batch_size=256, steps=40)
