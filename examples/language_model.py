r"""Trains a small transformer to continue lines of text, byte by byte.

    python examples/language_model.py    # On the text of Python's own `help()`.
    python examples/language_model.py --text book.txt --run-dir runs/book

It is written in JAX's explicit mode of sharding, with data and tensor parallelism. A 4 × 2 mesh of
simulated devices, with accumulation, gives the same losses as one device:

    JAX_NUM_CPU_DEVICES=8 python examples/language_model.py \
        --model-axis-size 2 --accumulate 2 --run-dir runs/mesh
"""

import dataclasses
from pathlib import Path
from pydoc_data.topics import topics

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

import eqtrain as et
from eqtrain import ops

Heads = Float[Array, "length heads head_size"]

NEWLINE = ord("\n")

# Splitting one layer by its outputs and the next by its inputs needs no exchange in between.
SHARDING_RULES = {
    "query_proj.weight": "model,None",
    "key_proj.weight": "model,None",
    "value_proj.weight": "model,None",
    "output_proj.weight": "None,model",
    "up.weight": "model,None",
    "up.bias": "model",
    "down.weight": "None,model",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.TrainConfig):
    """Trains a small transformer to continue lines of text, byte by byte."""

    text: Path | None = None
    """The file to learn from. By default, the topics of Python's `help()`."""
    length: int = 80
    """The most bytes that the model sees at once. Longer lines are cut into pieces."""
    width: int = 64
    """The size of each byte's features."""
    depth: int = 2
    """The number of transformer blocks."""
    heads: int = 4
    """The number of attention heads."""

    steps: int | str | None = 600
    run_dir: Path | None = Path("runs/language_model")
    eval_every: int | str | None = 200
    batch_size: int = 32
    optimizer: et.OptimizerConfig = et.OptimizerConfig(
        learning_rate=1e-2, schedule="cosine", warmup=50, clip_norm=1.0
    )
    sharding_rules: dict[str, str] = dataclasses.field(default_factory=SHARDING_RULES.copy)

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.length, self.width, self.depth, self.heads) < 1:
            raise et.InputError("--length, --width, --depth and --heads must be positive.")
        if self.width % (2 * self.heads):  # Rotary positions turn features in pairs.
            raise et.InputError("--width must be a multiple of twice --heads.")
        if self.heads % self.model_axis_size:
            raise et.InputError("--heads must be a multiple of --model-axis-size.")


def rotate(x: Heads) -> Heads:
    """Rotary positions, with which attention learns sooner to look at the bytes nearby."""
    return jax.vmap(eqx.nn.RotaryPositionalEmbedding(x.shape[-1]), in_axes=1, out_axes=1)(x)


def joined(
    layer: eqx.nn.Linear, x: Float[Array, "length inputs"]
) -> Float[Array, "length outputs"]:
    """A layer whose inputs are split. Each device has a part of each sum, and gets all of it."""
    y = jnp.matmul(x, layer.weight.T, out_sharding=P())
    return y if layer.bias is None else y + layer.bias[None]


class Block(eqx.Module):
    attention_norm: eqx.nn.RMSNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.RMSNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width: int, heads: int, *, key: PRNGKeyArray) -> None:
        attention_key, up_key, down_key = jax.random.split(key, 3)
        self.attention_norm = eqx.nn.RMSNorm(width)
        self.attention = eqx.nn.MultiheadAttention(heads, width, key=attention_key)
        self.mlp_norm = eqx.nn.RMSNorm(width)
        self.up = eqx.nn.Linear(width, 4 * width, key=up_key)
        self.down = eqx.nn.Linear(4 * width, width, key=down_key)

    def __call__(self, x: Float[Array, "length width"]) -> Float[Array, "length width"]:
        x = x + self.attend(jax.vmap(self.attention_norm)(x))
        h = jax.vmap(self.mlp_norm)(x)
        return x + joined(self.down, jax.nn.gelu(jax.vmap(self.up)(h)))

    def attend(self, x: Float[Array, "length width"]) -> Float[Array, "length width"]:
        """Uses the layer's projections, but an attention whose memory is linear in the length."""
        layer = self.attention
        q, k, v = (
            jax.vmap(project)(x).reshape(len(x), layer.num_heads, -1)
            for project in (layer.query_proj, layer.key_proj, layer.value_proj)
        )
        attended = ops.attention(rotate(q), rotate(k), v, causal=True)
        return joined(layer.output_proj, attended.reshape(x.shape))


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list[Block]
    norm: eqx.nn.RMSNorm
    head: eqx.nn.Linear

    def __init__(self, config: Config, key: PRNGKeyArray) -> None:
        embedding_key, head_key, *block_keys = jax.random.split(key, 2 + config.depth)
        self.embedding = eqx.nn.Embedding(256, config.width, key=embedding_key)
        self.blocks = [Block(config.width, config.heads, key=key) for key in block_keys]
        self.norm = eqx.nn.RMSNorm(config.width)
        self.head = eqx.nn.Linear(config.width, 256, key=head_key)

    def __call__(self, tokens: Int[Array, " length"]) -> Float[Array, "length 256"]:
        # These specs are of one example. `per_example` adds the batch's axis, which is split too.
        x = self.embedding.weight.at[tokens].get(out_sharding=P())
        # So small a model has memory to spare, and need not compute its blocks twice.
        x = ops.scan_layers(self.blocks, x, remat=False)
        norm, head = jax.sharding.reshard((self.norm, self.head), P())  # FSDP stores them split.
        return jax.vmap(head)(jax.vmap(norm)(x))


@et.per_example
def loss_fn(
    model: Transformer, example: dict[str, Array], key: PRNGKeyArray
) -> tuple[et.Mean, dict[str, et.Mean]]:
    # Padding comes last, so the causal mask already hides it from every byte that counts.
    logits = model(example["inputs"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, example["targets"])
    # A `Mean` weighs all bytes alike, however they fall into lines, microbatches and devices.
    loss = et.Mean(losses.sum(where=example["mask"]), example["mask"].sum())
    return loss, {"bits_per_byte": loss / jnp.log(2)}


def read_text(path: Path | None) -> bytes:
    if path is None:
        lines = (line.strip() for topic in topics.values() for line in topic.splitlines())
        return "\n".join(line for line in lines if line[:1].isalpha()).encode()  # No tables.
    try:
        return path.read_bytes()
    except OSError as error:
        raise et.InputError(f"Cannot read {path}: {error.strerror}.") from error


def encode(text: bytes, length: int) -> dict[str, Shaped[np.ndarray, "examples length"]]:
    """A padded row for each line, with the bytes to predict. A newline starts and ends a line."""
    # Each line counts once, or it could be both trained on and held out.
    lines = dict.fromkeys(b"\n" + line + b"\n" for line in text.splitlines() if line)
    pieces = [line[i : i + length + 1] for line in lines for i in range(0, len(line) - 1, length)]
    tokens = np.zeros((len(pieces), length + 1), np.int32)
    mask = np.zeros((len(pieces), length), bool)
    for row, piece in enumerate(pieces):
        tokens[row, : len(piece)] = list(piece)
        mask[row, : len(piece) - 1] = True
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}


@eqx.filter_jit
def sample(
    model: Transformer, length: int, key: PRNGKeyArray, temperature: float = 0.7
) -> Int[Array, " length"]:
    """Draws the bytes that follow a newline."""

    def extend(i: Int[Array, ""], tokens: Int[Array, " length+1"]) -> Int[Array, " length+1"]:
        logits = model(tokens[:-1])[i] / temperature
        return tokens.at[i + 1].set(jax.random.categorical(jax.random.fold_in(key, i), logits))

    return jax.lax.fori_loop(0, length, extend, jnp.full(length + 1, NEWLINE))[1:]


def train(config: Config) -> et.Result:
    examples = encode(read_text(config.text), config.length)
    if (found := len(examples["mask"])) < (needed := 2 * config.batch_size):
        raise et.InputError(
            f"The text is too short: it fills {found} of the {needed} rows needed. "
            "Use a longer --text or a smaller --batch-size."
        )
    loader, valid = (config.make_loader(part) for part in et.data.split(examples, 0.1))
    step = config.make_step(loss_fn, loader, layout=config.make_layout(explicit=True))
    state = step.init_from(lambda key: Transformer(config, key), key=jax.random.key(config.seed))
    return config.fit(step, state, loader, valid=valid)


def main(config: Config) -> None:
    result = train(config)
    print(f"Held-out text: {result.valid['bits_per_byte']:.2f} bits per byte. Some new lines:")
    model = result.state.inference_model()
    with jax.set_mesh(model.head.weight.sharding.mesh):
        for key in jax.random.split(jax.random.key(config.seed), 5):
            line, _, _ = bytes(sample(model, config.length, key).tolist()).partition(b"\n")
            print(line.decode(errors="replace"))


if __name__ == "__main__":
    with et.kit.exit_on_error():
        main(et.parse_config(Config))
