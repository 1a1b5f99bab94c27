"""Fine-tunes a GPT-2 from the Hugging Face hub on a text with LoRA, and saves adapters for PEFT.

    pip install -e ".[pretrained]" tokenizers
    python examples/finetune_lora.py    # distilgpt2, on the text of Python's own `help()`.
    python examples/finetune_lora.py --text book.txt --run-dir runs/book --adapters book

On an accelerator, `--precision c=bf16,f=bf16` stores the frozen model in half precision. With the
packages `transformers` and `peft`, the result loads as

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.PeftModel.from_pretrained(base, "runs/finetune_lora_adapters")

The model is by Radford et al. (2019), here without dropout. LoRA is by Hu et al. (2021).
"""

import dataclasses
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar, Shaped

import eqtrain as et
from eqtrain import ops
from eqtrain.vision import Dense, LayerNorm

Hidden = Float[Array, "length width"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(et.TrainConfig):
    """Fine-tunes a GPT-2 on a text with LoRA."""

    model: str = "distilbert/distilgpt2"
    """A GPT-2 on the Hugging Face hub, or a folder with its files."""
    text: Path | None = None
    """The file to learn from, in UTF-8. By default, the topics of Python's `help()`."""
    length: int = 64
    """The tokens in each example."""
    adapt: tuple[str, ...] = ("c_attn",)
    """Patterns for the dense layers that get adapters, such as attn, mlp.c_fc or h.5."""
    rank: int = 4
    """The rank of each update."""
    alpha: float = 16
    """The updates are scaled by alpha / rank."""
    adapters: Path = Path("runs/finetune_lora_adapters")
    """The folder to which the adapters are written, in PEFT's format."""

    steps: int | str | None = 60
    run_dir: Path | None = Path("runs/finetune_lora")
    log_every: int = 10
    eval_every: int | str | None = 30
    eval_at_start: bool = True
    partial_weights: bool = True
    batch_size: int = 8
    optimizer: et.OptimizerConfig = et.OptimizerConfig(learning_rate=2e-3, clip_norm=1.0)

    free_on_resume: ClassVar[frozenset[str]] = et.TrainConfig.free_on_resume | {"adapters"}


# The fields have the names of the published arrays, and `Dense` has their layout.
class Attention(eqx.Module):
    c_attn: Dense
    c_proj: Dense
    heads: int = eqx.field(static=True)

    def __call__(self, x: Hidden) -> Hidden:
        q, k, v = self.c_attn(x).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        return self.c_proj(ops.attention(q, k, v, causal=True).reshape(x.shape))


class MLP(eqx.Module):
    c_fc: Dense
    c_proj: Dense

    def __call__(self, x: Hidden) -> Hidden:
        return self.c_proj(jax.nn.gelu(self.c_fc(x)))


class Block(eqx.Module):
    ln_1: LayerNorm
    attn: Attention
    ln_2: LayerNorm
    mlp: MLP

    def __init__(self, width: int, heads: int, epsilon: float, key: PRNGKeyArray) -> None:
        sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        keys = jax.random.split(key, 4)
        dense = [Dense(*size, key=key) for size, key in zip(sizes, keys, strict=True)]
        self.ln_1, self.attn = LayerNorm(width, epsilon), Attention(dense[0], dense[1], heads)
        self.ln_2, self.mlp = LayerNorm(width, epsilon), MLP(dense[2], dense[3])

    def __call__(self, x: Hidden) -> Hidden:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(eqx.Module):
    wte: eqx.nn.Embedding
    wpe: eqx.nn.Embedding
    h: list[Block]
    ln_f: LayerNorm

    def __init__(self, settings: dict[str, Any], key: PRNGKeyArray) -> None:
        width, epsilon = settings["n_embd"], settings["layer_norm_epsilon"]
        word_key, place_key, *block_keys = jax.random.split(key, 2 + settings["n_layer"])
        self.wte = eqx.nn.Embedding(settings["vocab_size"], width, key=word_key)
        self.wpe = eqx.nn.Embedding(settings["n_positions"], width, key=place_key)
        self.h = [Block(width, settings["n_head"], epsilon, key) for key in block_keys]
        self.ln_f = LayerNorm(width, epsilon)

    def features(self, tokens: Int[Array, " length"]) -> Hidden:
        x = self.wte.weight[tokens] + self.wpe.weight[: len(tokens)]
        for block in self.h:
            x = block(x)
        return self.ln_f(x)

    def __call__(self, tokens: Int[Array, " length"]) -> Float[Array, "length vocabulary"]:
        return self.features(tokens) @ self.wte.weight.T


@et.per_example
def loss_fn(model: GPT2, tokens: Int[Array, " length+1"], key: PRNGKeyArray) -> Scalar:
    hidden = model.features(tokens[:-1])
    return ops.linear_cross_entropy(hidden, model.wte.weight, tokens[1:]).mean()


def fetch(model: str, file: str) -> str:
    """The text of one of a model's files."""
    if Path(model).is_dir():
        return read_text(Path(model, file))
    hub = et.kit.import_extra("huggingface_hub", extra="pretrained")
    return read_text(Path(hub.hf_hub_download(model, file)))


def read_text(path: Path | None) -> str:
    if path is None:  # Topics repeat each other, and no line may be both trained on and held out.
        return "\n".join(dict.fromkeys("\n".join(topics.values()).splitlines()))
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise et.InputError(f"Cannot read {path}: {error.strerror}.") from error


def settings_of(model: str) -> dict[str, Any]:
    settings = json.loads(fetch(model, "config.json"))
    if (settings["model_type"], settings.get("activation_function")) != ("gpt2", "gelu_new"):
        raise et.InputError(f"{model} is no standard GPT-2. Try openai-community/gpt2.")
    return settings


def load_gpt2(model: str) -> GPT2:
    def rename(name: str, array: Shaped[np.ndarray, "..."]) -> tuple[str, np.ndarray] | None:
        is_mask = name.endswith((".attn.bias", ".attn.masked_bias"))
        return None if is_mask else (name.removeprefix("transformer."), array)

    like = eqx.filter_eval_shape(GPT2, settings_of(model), jax.random.key(0))
    return et.load_weights(model, like, rename=rename)


def encode(config: Config) -> Int[np.ndarray, "examples length+1"]:
    """The text's tokens in rows, each of which begins with the last token of the one before."""
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError as error:
        raise et.EqtrainError("This example needs a package: pip install tokenizers") from error
    tokenizer = Tokenizer.from_str(fetch(config.model, "tokenizer.json"))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Since 1.0.
    tokens = np.array(encoder.encode(read_text(config.text)).ids, np.int32)
    if len(tokens) <= (needed := 2 * config.batch_size * config.length):
        raise et.InputError(
            f"The text has {len(tokens)} tokens, but needs over {needed}. "
            "Use a longer --text, or a smaller --batch-size or --length."
        )
    return np.lib.stride_tricks.sliding_window_view(tokens, config.length + 1)[:: config.length]


def train(config: Config) -> et.Result:
    most = settings_of(config.model)["n_positions"]
    if not 1 <= config.length <= most:
        raise et.InputError(f"--length must be from 1 to {most}, but is {config.length}.")
    rows = encode(config)
    held_out = int(np.clip(len(rows) // 10, 1, 32))
    loader, valid = config.make_loader(rows[:-held_out]), config.make_loader(rows[-held_out:])
    step = config.make_step(loss_fn, loader, trainable=["lora_*"])
    lora_key, train_key = jax.random.split(jax.random.key(config.seed))
    model = load_gpt2(config.model)
    # Only the blocks are adapted, because PEFT would not share an embedding's update with the head.
    blocks = {"h": model.h}
    blocks = et.lora(blocks, config.adapt, rank=config.rank, alpha=config.alpha, key=lora_key)
    state = step.init(eqx.tree_at(lambda model: model.h, model, blocks["h"]), key=train_key)
    return config.fit(step, state, loader, valid=valid)


def save_for_peft(config: Config, model: GPT2) -> None:
    """The factors have PEFT's shapes already, so only their names change."""
    arrays, layers = {}, set()
    for keys, array in jax.tree.leaves_with_path(model):
        layer, _, name = jax.tree_util.keystr(keys, simple=True, separator=".").rpartition(".")
        if name in ("lora_a", "lora_b"):
            arrays[f"base_model.model.transformer.{layer}.lora_{name[-1].upper()}.weight"] = array
            layers.add(f"transformer.{layer}")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.model,
        "target_modules": sorted(layers),
        "r": config.rank,
        "lora_alpha": config.alpha,
        "fan_in_fan_out": True,  # GPT-2's matrices have a row for each input.
    }
    et.save_weights(config.adapters / "adapter_model.safetensors", arrays)
    if jax.process_index() == 0:
        (config.adapters / "adapter_config.json").write_text(json.dumps(settings, indent=2))


def main(config: Config) -> et.Result:
    result = train(config)
    save_for_peft(config, result.state.inference_model())
    print(f"Held-out loss: {result.valid['loss']:.3f}. The adapters are in {config.adapters}.")
    return result


if __name__ == "__main__":
    with et.kit.exit_on_error():
        main(et.parse_config(Config))
