"""Filling a model with arrays that another program trained. Importing this loads no JAX."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def fill_weights(
    like: T,
    arrays: Mapping[str, Any],
    *,
    rename: Callable[[str, Any], Any] | None = None,
    origin: object = "the given arrays",
    advice: str = "Build it with the settings that they were trained with.",
) -> T:
    """Returns a copy of `like` that has these `arrays`, which are matched to its own by path.

    It is `load_weights` for arrays that are in memory, such as those of another program's
    checkpoint. Every array needs a place and every place an array, and an error names all that
    have none or another shape. Floats and integers are converted to the types of `like`.

    Args:
        like: The tree to fill, which may come from `eqx.filter_eval_shape`.
        arrays: NumPy or JAX arrays, by paths such as `layers.0.weight`.
        rename: Translates other names and layouts, as in `load_weights`.
        origin: Where the arrays came from, for the error.
        advice: The error's last sentence, which says what to do.

    >>> like = eqx.filter_eval_shape(eqx.nn.Linear, 2, 1, key=jax.random.key(0))
    >>> model = et.kit.fill_weights(like, {"weight": np.ones((1, 2)), "bias": np.zeros(1)})
    >>> model(jnp.array([3.0, 4.0])).tolist()
    [7.0]

    See also: `et.load_weights`, `et.kit.unpickle_arrays`, `et.kit.write_run`.
    """
    from eqtrain._base import trees
    from eqtrain._base.matcher import LazyArray, by_path, match
    from eqtrain.store.weights import place_like

    stored = {name: LazyArray.of(array) for name, array in arrays.items()}
    wanted = by_path(trees.named_arrays(like))
    found = match(origin, stored, wanted, place=place_like, rename=rename, cast=True, advice=advice)
    return trees.split(like)[1].fill(found.loaded[path] for path in wanted)
