"""Filling our models with the weights of LagrangeBench's checkpoints, which Haiku names."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import equinox as eqx
import jax
import numpy as np

import eqtrain as et
from eqtrain import kit
from eqtrain.recipes.particles.case import NUM_TYPES, Case
from eqtrain.recipes.particles.config import Config, ModelConfig
from eqtrain.recipes.particles.model import create_model
from eqtrain.recipes.particles.models.base import Simulator

Named: TypeAlias = Iterator[tuple[str, np.ndarray]]
"""Arrays, each with its path in one of our models."""

TREE, ARRAYS = "params_tree.pkl", "params_array.npy"
EMBEDDING = "gns/~/embed/embeddings"


def read_parameters(folder: Path) -> dict[str, np.ndarray]:
    """A checkpoint's parameters, by names such as `gns/~_decoder/MLP/~/linear_0/w`.

    The pickle has only the names. The arrays follow each other in the other file, in the order of
    their modules and then their own names, both compared as text.
    """
    names, path = sorted(kit.unpickle_arrays(folder / TREE)), folder / ARRAYS
    try:
        with path.open("rb") as file:
            arrays = [np.lib.format.read_array(file, allow_pickle=False) for _ in names]
            if file.read(1):
                raise ValueError("it holds more")
            if any(x.dtype.kind != "f" for x in arrays):
                raise ValueError("one is not made of floats")
    except OSError as error:
        raise et.InputError(f"Could not read {path}: {error.strerror}.") from error
    except (ValueError, MemoryError) as error:
        raise et.InputError(
            f"{path} does not hold the {len(names)} arrays that {TREE} names: {error}. Copy the "
            "checkpoint again."
        ) from error
    return dict(zip(map("/".join, names), arrays, strict=True))


def read_adam(folder: Path, config: Config, case: Case) -> tuple[int, Simulator, Simulator] | None:
    def as_model(moments: dict[tuple[str, ...], np.ndarray]) -> Simulator:
        return convert(folder, config, case, {"/".join(keys): x for keys, x in moments.items()})

    return kit.unpickle_adam(folder / "opt_state.pkl", as_model)


def convert(
    folder: Path, config: Config, case: Case, arrays: dict[str, np.ndarray] | None = None
) -> Simulator:
    """The model of `config`, with the weights of the checkpoint in `folder`, or `arrays` like them.

    Each of the checkpoint's arrays must be used, and each of the model's must be filled.
    """
    theirs = _Parameters(arrays or read_parameters(folder))
    like = eqx.filter_eval_shape(create_model, config, case, key=jax.random.key(0))
    advice = (
        f"Check that --data, {config.data}, is what it was trained on: the inputs depend on the "
        "axes, on periodicity and on whether there is a force."
    )
    try:
        ours = dict(_TRANSLATIONS[config.model.name](theirs, config.model, case))
    except ValueError as error:
        raise et.InputError(
            f"{folder} does not hold the {config.model.name} model that its config.yaml "
            f"describes: {error}. {advice}"
        ) from None
    # What was not taken keeps Haiku's name, under which it is refused.
    return kit.fill_weights(like, ours | theirs.left, origin=folder, advice=advice)


class _Parameters:
    """A checkpoint's parameters, each of which can be taken once."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.left = arrays

    def take(self, name: str) -> np.ndarray:
        if name not in self.left:
            raise ValueError(f"it lacks {name}")
        return self.left.pop(name)

    def dense(self, path: str, module: str, *, bias: bool = True) -> Named:
        yield f"{path}.weight", self.take(f"{module}/w")
        if bias:
            yield f"{path}.bias", self.take(f"{module}/b")

    def perceptron(self, path: str, module: str, first: int, *, bias: bool = True) -> Named:
        """Two layers from `module`, with the number `first` and the next. `bias` is the last's."""
        yield from self.dense(f"{path}.first", _numbered(module, first))
        yield from self.dense(f"{path}.second", _numbered(module, first + 1), bias=bias)

    def embedding_without_types(self, path: str, module: str) -> Named:
        """A layer on the speeds alone. Ours also sees the types, so those get weights of 0."""
        yield f"{path}.weight", np.pad(self.take(f"{module}/w"), [(0, NUM_TYPES), (0, 0)])
        yield f"{path}.bias", self.take(f"{module}/b")


def _numbered(module: str, number: int) -> str:
    """Haiku's name for one of several modules of a kind. The first has no number."""
    return f"{module}_{number}" if number else module


def _gns(theirs: _Parameters, config: ModelConfig, case: Case) -> Named:
    def mlp(path: str, part: str, number: int) -> Named:
        module, norm = (_numbered(f"gns/~_{part}/{kind}", number) for kind in ("MLP", "layer_norm"))
        for layer in range(config.mlp_layers):
            yield from theirs.dense(f"{path}.layers.{layer}", f"{module}/~/linear_{layer}")
        if part != "decoder":
            yield f"{path}.norm.weight", theirs.take(f"{norm}/scale")
            yield f"{path}.norm.bias", theirs.take(f"{norm}/offset")

    yield "embedding", theirs.take(EMBEDDING)
    yield from mlp("node_encoder", "encoder", 0)
    yield from mlp("edge_encoder", "encoder", 1)
    for n in range(config.depth):
        yield from mlp(f"blocks.{n}.edge", "processor", 2 * n)
        yield from mlp(f"blocks.{n}.node", "processor", 2 * n + 1)
    yield from mlp("decoder", "decoder", 0)


def _egnn(theirs: _Parameters, config: ModelConfig, case: Case) -> Named:
    yield from theirs.embedding_without_types("embedding", "egnn/scalar_emb")
    for n in range(config.depth):
        path, module = f"layers.{n}", f"egnn/layer_{n}/~"
        for part, mlp in {"edge": "mlp_xav", "node": "mlp_xav_1"}.items():
            yield from theirs.dense(f"{path}.{part}.first", f"{module}/{mlp}/~/linear_0")
            yield from theirs.dense(f"{path}.{part}.second", f"{module}/{mlp}/~/linear_1")
        yield from theirs.perceptron(f"{path}.push", f"{module}/linear_xav", 0, bias=False)
        yield from theirs.perceptron(f"{path}.drift", f"{module}/linear_xav", 2, bias=False)


def _painn(theirs: _Parameters, config: ModelConfig, case: Case) -> Named:
    yield from theirs.embedding_without_types("scalar_embedding", "painn/~/scalar_embedding")
    # Their vector inputs are the velocities, the force and the walls. Ours have the force last.
    velocities, force, walls = np.split(
        theirs.take("painn/~/vector_embedding/w"),
        np.cumsum([case.features.history - 1, case.force is not None]),
    )
    yield "vector_embedding.weight", np.concatenate([velocities, walls, force])
    yield "centres", theirs.take("~/offset")
    yield "widths", theirs.take("~/widths")
    # One layer holds the filters of all rounds. Theirs sum at the senders and ours at the
    # receivers. Every edge exists both ways, so only the sign of the direction's filters differs.
    signs = np.repeat([1, -1, 1], config.width)
    for name, short in {"weight": "w", "bias": "b"}.items():
        filters = np.split(theirs.take(f"painn/~/filter_net/{short}"), config.depth, axis=-1)
        yield from ((f"layers.{n}.filters.{name}", x * signs) for n, x in enumerate(filters))
    for n in range(config.depth):
        path, module = f"layers.{n}", f"painn/~/layer_{n}/~"
        yield from theirs.perceptron(f"{path}.message", f"{module}/linear_xav", 0)
        yield from theirs.dense(f"{path}.mix", f"{module}/vector_mixing_block", bias=False)
        yield from _swap_gates(theirs.perceptron(f"{path}.update", f"{module}/linear_xav", 2))
    for n, name in enumerate(("0", "out")):
        path, module = f"readout.{n}", f"painn/readout_block_{name}/~"
        yield from theirs.dense(f"{path}.mix", f"{module}/vector_mix_net", bias=False)
        gate = theirs.perceptron(f"{path}.gate", f"{module}/linear_xav", 0)
        # Their first block rounds an odd width down, and ours does not.
        yield from _add_idle_unit(gate) if n == 0 and config.width % 2 else gate


def _add_idle_unit(perceptron: Named) -> Named:
    """The same function with one more hidden unit, whose weights are 0."""
    for path, array in perceptron:
        widths = [(0, 0)] * array.ndim
        if not path.endswith(".second.bias"):
            widths[-1 if ".first." in path else 0] = (0, 1)
        yield path, np.pad(array, widths)


def _swap_gates(update: Named) -> Named:
    """PaiNN's update has three outputs. Their second gates the vectors, where our third does."""
    for path, array in update:
        if ".second." in path:
            change, gate, by_product = np.split(array, 3, axis=-1)
            array = np.concatenate([change, by_product, gate], axis=-1)
        yield path, array


def _linear(theirs: _Parameters, config: ModelConfig, case: Case) -> Named:
    """The model has a single module, so its name does not matter."""
    yield from theirs.dense("dense", min(theirs.left, default="").rpartition("/")[0])


_TRANSLATIONS = {"gns": _gns, "egnn": _egnn, "painn": _painn, "linear": _linear}
