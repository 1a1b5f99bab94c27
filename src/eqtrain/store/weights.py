"""Portable weights: saving the leaves of a tree under their paths, and loading them by those."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError
from eqtrain._base.matcher import Rename, is_chosen, match
from eqtrain._base.paths import as_path
from eqtrain._base.typecheck import typechecked
from eqtrain._base.types import PathLike
from eqtrain.optim.lora import require_same_alphas
from eqtrain.sharding import placement, processes
from eqtrain.store.folder import Weights
from eqtrain.store.weight_paths import (
    arrays_among,
    is_layer_state,
    leaves_of,
    model_and_state,
    number_paths,
)
from eqtrain.store.weight_sources import open_weights, write_weights
from eqtrain.store.weights_hdf5 import Snapshot

_ADVICE = (
    "Build it with the settings that it was saved with. In load_weights, `rename` translates "
    "names, `only` loads a part, and `cast` converts types."
)


@typechecked
def save_weights(path: PathLike, tree: PyTree) -> None:
    """Writes the arrays and numbers of `tree` to a file, atomically.

    Use it to keep or share a model without its optimiser. A run folder has such files already.

    The file is safetensors if its name ends in `.safetensors`, and otherwise HDF5. `tree` is a
    model, a pair `(model, model_state)` or any other pytree. `path` may be a `gs://` or `s3://`
    URL. With several processes, all call this and the first writes.

    >>> et.save_weights("weights.h5", {"scale": jnp.array([1.0, 2.0])})
    >>> et.load_weights("weights.h5", like={"scale": jnp.zeros(2)})["scale"].tolist()
    [1.0, 2.0]

    See also: `et.load_weights`, `et.export`.
    """
    snapshot = Snapshot.of(*model_and_state(tree))
    processes.on_first(lambda: write_weights(as_path(path), snapshot))


@typechecked
def load_weights(
    path: PathLike,
    like: PyTree,
    *,
    which: Weights = "best",
    rename: Rename | None = None,
    only: Sequence[str] | None = None,
    cast: bool | None = None,
    quiet: bool = False,
) -> PyTree:
    """Returns a copy of `like` that has the stored weights.

    Use it to apply or fine-tune a trained model. Arrays are matched by their paths, and an error
    names any that do not match. They are read one at a time, and each goes to its devices before
    the next is read.

    Args:
        path: A weights file in HDF5 or safetensors, an index of safetensors shards, a folder with
            one of these, a run folder, or a name on the Hugging Face hub.
        like: The tree to fill, which may come from `eqx.filter_eval_shape`. The result has its
            shardings, and its modules' settings, such as `inference` and dropout rates. For a
            model with layer state, pass `(model, model_state)` to get both.
        which: Which weights to read from a run folder. `"best"` are those that validated best, or
            the last if the run did not validate. `"last"` are the last, and `"raw"` are the last as
            they were trained, rather than their EMA.
        rename: Called with the name and the NumPy value of each stored array. It returns
            `(path, array)`, or `None` to drop the array, or a dict from paths to arrays to split
            or share it.
        only: Patterns, as for `trainable`, of the paths in `like` to load. The rest of `like`
            stays as it is.
        cast: Whether to convert floats, and integers, to the types of `like`. By default those
            from safetensors are converted, and those from HDF5 must match.
        quiet: Omits the lines on standard error that say which arrays were not used, not loaded,
            or rounded.

    >>> key = jax.random.key(0)
    >>> model = eqx.nn.Linear("scalar", "scalar", key=key)
    >>> et.save_weights("model.h5", model)
    >>> like = eqx.filter_eval_shape(eqx.nn.Linear, "scalar", "scalar", key=key)  # Only shapes.
    >>> bool(eqx.tree_equal(et.load_weights("model.h5", like), model))
    True

    See also: `et.save_weights`, `et.load_state`, `et.for_inference`.
    """
    options = {"which": which, "rename": rename, "only": only, "cast": cast, "quiet": quiet}
    return read_weights(path, like, **options, advice=_ADVICE)


def read_weights(
    path: PathLike,
    like: PyTree,
    *,
    which: Weights,
    rename: Rename | None = None,
    only: Sequence[str] | None,
    cast: bool | None,
    quiet: bool,
    advice: str,
) -> PyTree:
    """`load_weights` for a caller with other options, whose `advice` on a mismatch names those."""
    only = [only] if isinstance(only, str) else only
    if only is not None and not only:
        raise InputError("`only` is empty, so nothing would be loaded. For all, give None.")
    with open_weights(path, which) as stored:
        parts = model_and_state(like, stateful=any(map(is_layer_state, stored.arrays)))
        leaves, arrays = leaves_of(*parts), stored.arrays
        if not any(map(is_layer_state, leaves)):  # The caller wants the model alone.
            arrays = {name: array for name, array in arrays.items() if not is_layer_state(name)}
        found = match(
            stored.path,
            arrays,
            arrays_among(leaves),
            place=place_like,
            rename=rename,
            only=only,
            cast=not stored.is_hdf5 if cast is None else cast,
            advice=advice,
        )
    loaded = {
        x: alpha for x, alpha in stored.numbers.items() if x.replace("_alpha", "_b") in found.loaded
    }
    require_same_alphas(stored.path, loaded, parts[0])
    if not quiet and processes.is_first() and (report := found.report(path)):
        print(report, file=sys.stderr)
    numbers = [name for name in number_paths(*parts) if is_chosen(name, only)]
    values = found.loaded | {x: stored.numbers[x] for x in numbers if x in stored.numbers}
    return jax.tree.structure(like).unflatten([values.get(*item) for item in leaves.items()])


def place_like(stored: np.ndarray, leaf: Any) -> Any:
    """The stored value as an array of the same kind as `leaf`, and on the same devices."""
    if isinstance(leaf, np.ndarray | np.generic):
        return stored
    value = trees.from_bits(jnp.asarray(stored), leaf) if trees.is_key(leaf) else stored
    sharding = getattr(leaf, "sharding", None)
    is_sharded = isinstance(sharding, NamedSharding)
    # Transfers that were left to queue up would each keep their array on the host.
    return jax.block_until_ready(
        placement.place(value, sharding) if is_sharded else jnp.asarray(value)
    )
