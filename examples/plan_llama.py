"""Plans the training of a model of Llama 3 8B's shape on 8 H100s, without a GPU.

    pip install "eqtrain[plan-cuda]"
    python examples/plan_llama.py

The sizes are those of Grattafiori et al. (2024). Nothing is allocated, so a laptop will do.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

import eqtrain as et
from eqtrain import ops

DEPTH, WIDTH, HIDDEN, VOCABULARY = 32, 4096, 14_336, 128_256
HEAD_SIZE, KEY_HEADS, LENGTH = 128, 8, 8192


def rotate(x: Float[Array, "tokens heads size"]) -> Float[Array, "tokens heads size"]:
    """Rotary positions (Su et al., 2021). The angles need float32."""
    rates = 500_000.0 ** -jnp.linspace(0, 1, x.shape[2] // 2, endpoint=False)
    angles = jnp.arange(len(x))[:, None, None] * rates
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


class Block(eqx.Module):
    attention_norm: eqx.nn.RMSNorm
    mlp_norm: eqx.nn.RMSNorm
    query: eqx.nn.Linear
    key: eqx.nn.Linear
    value: eqx.nn.Linear
    output: eqx.nn.Linear
    gate: eqx.nn.Linear
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key: PRNGKeyArray) -> None:
        keys = iter(jax.random.split(key, 7))

        def linear(inputs: int, outputs: int) -> eqx.nn.Linear:
            return eqx.nn.Linear(inputs, outputs, use_bias=False, key=next(keys))

        self.attention_norm = eqx.nn.RMSNorm(WIDTH, use_bias=False)
        self.mlp_norm = eqx.nn.RMSNorm(WIDTH, use_bias=False)
        self.query, self.output = linear(WIDTH, WIDTH), linear(WIDTH, WIDTH)
        self.key, self.value = (linear(WIDTH, KEY_HEADS * HEAD_SIZE) for _ in range(2))
        self.gate, self.up = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN)
        self.down = linear(HIDDEN, WIDTH)

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        h = jax.vmap(self.attention_norm)(x)
        q, k, v = (
            jax.vmap(layer)(h).reshape(len(x), -1, HEAD_SIZE)
            for layer in (self.query, self.key, self.value)
        )
        attended = ops.attention(rotate(q), rotate(k), v, causal=True)
        x += jax.vmap(self.output)(attended.reshape(x.shape))
        h = jax.vmap(self.mlp_norm)(x)
        return x + jax.vmap(self.down)(jax.nn.silu(jax.vmap(self.gate)(h)) * jax.vmap(self.up)(h))


class Llama(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: Block
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __call__(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        """The input of `head`, which the loss applies."""
        x = ops.scan_layers(self.blocks, self.embedding.weight[tokens])
        return jax.vmap(self.norm)(x)


def build(key: PRNGKeyArray) -> Llama:
    embedding_key, blocks_key, head_key = jax.random.split(key, 3)
    return Llama(
        eqx.nn.Embedding(VOCABULARY, WIDTH, key=embedding_key),
        eqx.filter_vmap(Block)(jax.random.split(blocks_key, DEPTH)),
        eqx.nn.RMSNorm(WIDTH, use_bias=False),
        eqx.nn.Linear(WIDTH, VOCABULARY, use_bias=False, key=head_key),
    )


@et.per_example
def loss_fn(model: Llama, tokens: Int[Array, " length"], key: PRNGKeyArray) -> Float[Array, ""]:
    return ops.linear_cross_entropy(model(tokens[:-1]), model.head.weight, tokens[1:]).mean()


def plan(devices: list) -> "et.Plan":
    """FSDP over `devices`, each of which takes one sequence."""
    layout = et.fsdp(devices)
    step = et.make_step(loss_fn, optax.adamw(3e-4), layout=layout, precision="bf16", donate=True)
    return et.plan(step, build, jax.ShapeDtypeStruct((len(devices), LENGTH + 1), jnp.int32))


def main() -> None:
    print(plan(et.virtual_devices("h100", 8)))


if __name__ == "__main__":
    with et.kit.exit_on_error():
        main()
