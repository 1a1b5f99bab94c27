"""Learns to balance a pole on a cart by proximal policy optimisation (Schulman et al., 2017).

    python examples/ppo.py    # Prints for how many moves, of at most 500, the pole stays up.

The task is that of Barto, Sutton and Anderson (1983), without friction. There is no data: each step
plays, and then learns from that with an ordinary step. The games in progress are part of the state,
so a run resumes in the middle of them.
"""

import dataclasses
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Scalar

import eqtrain as et

DISCOUNT, TRACE_DECAY, CLIP, ENTROPY_BONUS = 0.98, 0.95, 0.2, 0.01
EPOCHS, MINIBATCHES = 4, 4
Cart = Float[Array, "4"]  # The cart's position and the pole's angle, and then their velocities.
Moves = dict[str, Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.FitConfig):
    """Learns to balance a pole on a cart."""

    games: int = 32
    """How many games are played side by side."""
    horizon: int = 64
    """The moves of each game per step, a multiple of 4."""

    steps: int | str | None = 100
    run_dir: Path | None = Path("runs/ppo")
    log_every: int = 10


def new_cart(key: PRNGKeyArray) -> Cart:
    return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)


def push(cart: Cart, action: Int[Array, ""]) -> tuple[Cart, Bool[Array, ""]]:
    """Pushes left or right for 20 ms. The game is lost if the cart or the pole strays too far."""
    sin, cos, spin = jnp.sin(cart[1]), jnp.cos(cart[1]), cart[3]
    mass, pole_mass, half_length = 1.1, 0.1, 0.5
    drive = (jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin) / mass
    angular = (9.8 * sin - drive * cos) / (half_length * (4 / 3 - pole_mass / mass * cos**2))
    linear = drive - pole_mass / mass * half_length * angular * cos
    cart += 0.02 * jnp.stack([cart[2], spin, linear, angular])
    return cart, (abs(cart[0]) > 2.4) | (abs(cart[1]) > jnp.radians(12))


class Agent(eqx.Module):
    policy: eqx.nn.MLP
    value: eqx.nn.MLP

    def __init__(self, key: PRNGKeyArray) -> None:
        policy_key, value_key = jax.random.split(key)
        self.policy = eqx.nn.MLP(4, 2, 32, 2, jnp.tanh, key=policy_key)
        self.value = eqx.nn.MLP(4, "scalar", 32, 2, jnp.tanh, key=value_key)


def play(agent: Agent, cart: Cart, key: PRNGKeyArray, length: int) -> tuple[Cart, Moves]:
    """Makes so many moves, and starts anew after each loss."""

    def move(cart: Cart, keys: PRNGKeyArray) -> tuple[Cart, Moves]:
        log_ps = jax.nn.log_softmax(agent.policy(cart))
        action = jax.random.categorical(keys[0], log_ps)
        pushed, lost = push(cart, action)
        record = {"cart": cart, "action": action, "log_p": log_ps[action], "lost": lost}
        return jnp.where(lost, new_cart(keys[1]), pushed), record

    return jax.lax.scan(move, cart, jax.random.split(key, (length, 2)))


def with_advantages(agent: Agent, last: Cart, moves: Moves) -> Moves:
    """Generalised advantage estimation (Schulman et al., 2016), for the moves of one game."""
    values = jax.vmap(agent.value)(jnp.vstack([moves["cart"], last]))
    discounts = jnp.where(moves["lost"], 0.0, DISCOUNT)
    # Every move earns 1 - DISCOUNT, which keeps the values between 0 and 1.
    surprises = 1 - DISCOUNT + discounts * values[1:] - values[:-1]

    def look_back(later: Scalar, now: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        surprise, discount = now
        advantage = surprise + TRACE_DECAY * discount * later
        return advantage, advantage

    _, advantages = jax.lax.scan(look_back, 0.0, (surprises, discounts), reverse=True)
    return moves | {"advantage": advantages, "return": advantages + values[:-1]}


@et.per_example
def loss_fn(agent: Agent, move: Moves, key: PRNGKeyArray) -> tuple[Scalar, dict]:
    log_ps, advantage = jax.nn.log_softmax(agent.policy(move["cart"])), move["advantage"]
    ratio = jnp.exp(log_ps[move["action"]] - move["log_p"])
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -jnp.exp(log_ps) @ log_ps
    value_error = (agent.value(move["cart"]) - move["return"]) ** 2
    return value_error - gain - ENTROPY_BONUS * entropy, {"entropy": entropy}


@eqx.filter_jit
def validate(state: et.TrainState) -> dict[str, Scalar]:
    (learner, _), keys = state.model, jax.random.split(jax.random.key(1), (2, 100))
    _, moves = jax.vmap(lambda a, b: play(learner.model, new_cart(a), b, 500))(*keys)
    return {"reward": (moves["lost"].cumsum(1) == 0).sum(1).mean()}


def train(config: Config) -> et.Result:
    learn = et.make_step(loss_fn, optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2e-3)))

    def update(carry: tuple, batch: None, key: PRNGKeyArray) -> tuple[tuple, dict[str, Array]]:
        learner, carts = carry
        agent, (play_key, order_key) = learner.model, jax.random.split(key)
        keys = jax.random.split(play_key, config.games)
        carts, moves = jax.vmap(lambda *x: play(agent, *x, config.horizon))(carts, keys)
        moves = jax.vmap(lambda *x: with_advantages(agent, *x))(carts, moves)
        moves = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), moves)
        moves["advantage"] = jax.nn.standardize(moves["advantage"], epsilon=1e-10)

        # Each epoch goes through the same moves in a new order. Clipping makes that safe.
        order = jnp.tile(jnp.arange(len(moves["lost"])), (EPOCHS, 1))
        order = jax.random.permutation(order_key, order, axis=1, independent=True)
        order = order.reshape(EPOCHS * MINIBATCHES, -1)
        arrays, static = eqx.partition(learner, eqx.is_array)  # `scan` carries only arrays.

        def learn_from(arrays: et.TrainState, rows: Int[Array, " rows"]) -> tuple:
            minibatch = jax.tree.map(lambda x: x[rows], moves)
            learner, metrics = learn(eqx.combine(arrays, static), minibatch)
            return eqx.filter(learner, eqx.is_array), metrics

        arrays, metrics = jax.lax.scan(learn_from, arrays, order)
        metrics = jax.tree.map(jnp.mean, metrics) | {"games_lost": et.Sum(moves["lost"].sum())}
        return (eqx.combine(arrays, static), carts), metrics

    agent_key, cart_key, key = jax.random.split(jax.random.key(0), 3)
    carts = jax.vmap(new_cart)(jax.random.split(cart_key, config.games))
    step = et.custom_step(update)
    state = step.init((learn.init_from(Agent, key=agent_key), carts), key=key)
    return et.fit(step, state, None, config, valid=validate)


if __name__ == "__main__":
    with et.kit.exit_on_error():
        print(f"The pole stays up for {train(et.parse_config(Config)).valid['reward']:.0f} moves")
