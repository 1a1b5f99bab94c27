"""Low-rank adaptation (Hu et al., 2021): choosing matrices, adding adapters, and merging them."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqtrain._base import trees
from eqtrain._base.errors import InputError, abridge, require_at_least
from eqtrain._base.typecheck import typechecked
from eqtrain.optim.adapted import Adapted, Adapter, attach, detach, is_transposed, updated

Model = TypeVar("Model")

# The first holds no weights. The others replace the matrix of their layer whenever they are called.
_CLOSED = eqx.nn.StateIndex, eqx.nn.SpectralNorm, eqx.nn.WeightNorm


@typechecked
def lora(
    model: Model,
    patterns: str | Sequence[str],
    *,
    rank: int = 8,
    alpha: int | float = 16,
    key: PRNGKeyArray,
) -> Model:
    """Gives matrices of `model` a low-rank update to train (LoRA; Hu et al., 2021).

    Use it to fine-tune a large model with little memory for gradients and the optimiser's state.

    Each chosen matrix then acts as `matrix + alpha / rank * lora_b @ lora_a`, both when its module
    is called and when any code reads it. `lora_b` starts at zero, so the outputs are the same at
    first. Every array keeps its path, and every module is still an instance of its class. Train the
    new leaves alone with `make_step(..., trainable=["lora_*"])`; `merge_lora` folds them in.

    `eqx.nn.Linear` and `vision.Dense` multiply by the two factors in turn, and never form the
    update. Any other use of a matrix forms it.

    Args:
        model: A module, or any pytree of modules. It may hold only shapes.
        patterns: Shell-style patterns for the ends of paths, as for `trainable`. One that names a
            module chooses all the matrices inside it. Each layer of a stack gets an adapter of its
            own. Biases, norms and the kernels of convolutions are not matrices.
        rank: `lora_a` has the shape (rank, inputs), and `lora_b` (outputs, rank). Both are
            float32, also beside a matrix in half precision.
        alpha: The update is scaled by `alpha / rank`.
        key: Determines `lora_a`, which is uniform within ±1 / √inputs.

    >>> key = jax.random.key(0)
    >>> model = eqx.nn.Linear(4, 3, key=key)
    >>> adapted = et.lora(model, ["weight"], rank=2, key=key)
    >>> adapted.lora_a.shape, adapted.lora_b.shape
    ((2, 4), (3, 2))
    >>> bool((adapted(jnp.ones(4)) == model(jnp.ones(4))).all())
    True

    See also: `et.merge_lora`, `et.load_weights`, `et.make_step`.
    """
    require_at_least(1, rank=rank)
    if not 0 < alpha < math.inf:
        raise InputError(f"alpha must be positive and finite, but is {alpha}.")
    chosen = _choose(model, [patterns] if isinstance(patterns, str) else patterns)

    def adapt(module: Any, prefix: str) -> Any:
        module, adapters = detach(module)
        for name, matrix in trees.children(module):
            path = trees.join(prefix, name)
            if path not in chosen:
                continue
            if name in adapters:
                raise InputError(
                    f"{path} has an adapter already. Narrow the pattern, or call merge_lora first."
                )
            # A key that follows from the path does not depend on what else is adapted.
            own_key = jax.random.fold_in(key, jnp.uint32(zlib.crc32(path.encode())))
            a, b = _factors(matrix, rank, is_transposed(module, name), own_key)
            adapters[name] = Adapter(a, b, alpha / rank)
        return attach(module, adapters)

    return _map_modules(adapt, model)


def merge_lora(model: Model) -> Model:
    """Adds the updates of `lora` to their matrices, and removes the adapters.

    Call it after fine-tuning, before you save or serve the model. The result has the classes,
    paths, shapes and types of the original model, and runs as fast. Because the types are kept, a
    matrix in half precision rounds its update. To avoid that, cast the model to float32 first.

    >>> key = jax.random.key(0)
    >>> adapted = et.lora(eqx.nn.Linear(4, 3, key=key), ["weight"], rank=2, key=key)
    >>> tuned = eqx.tree_at(lambda x: x.lora_b, adapted, jnp.ones((3, 2)))  # As if trained.
    >>> merged = et.merge_lora(tuned)
    >>> type(merged) is eqx.nn.Linear, np.allclose(merged(jnp.ones(4)), tuned(jnp.ones(4)))
    (True, True)

    See also: `et.lora`, `et.export`.
    """
    if not trees.find(model, Adapted):
        raise InputError("The model has no adapters to merge. Pass one that `lora` returned.")

    def merge(module: Any, prefix: str) -> Any:
        module, adapters = detach(module)

        def add(name: str, leaf: Any) -> Any:
            if name not in adapters or isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf
            total = updated(leaf, adapters[name], transposed=is_transposed(module, name))
            return total.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))

        return trees.map_children(add, module)

    return _map_modules(merge, model)


def alphas(model: PyTree, prefix: str = "") -> dict[str, float]:
    """Each adapter's alpha, by a path beside those of its arrays, such as `layers.0.lora_alpha`."""
    modules = (prefix, model), *trees.submodules(model, prefix)
    fields = {path: vars(x) for path, x in modules if isinstance(x, Adapted | Adapter)}
    return {
        trees.join(path, "lora_alpha"): round(own["lora_scale"] * own["lora_a"].shape[-2], 9)
        for path, own in fields.items()
        if trees.is_array(own.get("lora_a"))
    }


def require_same_alphas(origin: object, stored: Mapping[str, Any], model: PyTree) -> None:
    """Refuses to load adapters that would be scaled otherwise than when they were trained."""
    for path, alpha in alphas(model).items():
        if stored.get(path, alpha) != alpha:
            raise InputError(
                f"The adapters in {origin} were trained with alpha={stored[path]:g}, but {path} is "
                f"{alpha:g}. Give `lora` the same alpha (--lora-alpha {stored[path]:g})."
            )


def _factors(
    matrix: Float[Array, "*stack rows columns"], rank: int, transposed: bool, key: PRNGKeyArray
) -> tuple[Float[Array, "*stack rank inputs"], Float[Array, "*stack outputs rank"]]:
    *stack, outputs, inputs = matrix.shape
    if transposed:
        outputs, inputs = inputs, outputs
    dtype = jnp.result_type(float) if matrix.dtype == jnp.float64 else jnp.float32
    bound = 1 / math.sqrt(inputs)
    a = jax.random.uniform(key, (*stack, rank, inputs), dtype, -bound, bound)
    return a, jnp.zeros((*stack, outputs, rank), dtype)


def _choose(model: PyTree, patterns: Sequence[str]) -> set[str]:
    """The paths of the matrices that `patterns` cover. Each must cover at least one."""
    if not patterns:
        raise InputError('lora needs at least one pattern, such as ["attention.query"].')
    trees.require_matches(patterns, model, "The LoRA pattern", trees.covers)
    matrices, chosen = list(_matrices(model)), set()
    for pattern in patterns:
        covered = [path for path in matrices if trees.covers(path, pattern)]
        if not covered:
            others = [
                f"{path} ({trees.describe(array)})"
                for path, array in trees.named_arrays(model)
                if trees.covers(path, pattern)
            ]
            raise InputError(
                f"The LoRA pattern {pattern!r} matches no matrix that can be adapted, only "
                f"{abridge(others, limit=3)}. Choose floating-point matrices that an eqx.Module "
                "holds, outside norms and convolutions. To train other arrays in full, add them "
                "to `trainable`."
            )
        chosen.update(covered)
    return chosen


def _matrices(node: PyTree, prefix: str = "", stacked: int = 0) -> Iterator[str]:
    """The paths of the matrices that modules hold. `stacked` leading axes count layers."""
    node, _ = detach(node)
    if isinstance(node, _CLOSED):
        return
    stacked = max(stacked, _stacked_axes(node))
    for path, child in trees.children(node, prefix):
        if isinstance(child, eqx.Module):
            yield from _matrices(child, path, stacked)
        elif trees.is_float(child) and child.ndim >= stacked + 2 and _is_matrix_of(node, child):
            yield path


def _stacked_axes(node: PyTree) -> int:
    """How many leading axes `eqx.filter_vmap` seems to have given all the arrays of `node`.

    That tells a stack of vectors, such as biases, from a matrix. A stacked module's arrays agree on
    those axes, and beyond them each has at least one more axis, and some have two.
    """
    shapes = [array.shape for _, array in trees.named_arrays(node) if trees.is_float(array)]
    ranks = [len(shape) for shape in shapes if shape] or [0]
    most = min(min(ranks) - 1, max(ranks) - 2)
    return max((n for n in range(most + 1) if len({x[:n] for x in shapes}) == 1), default=0)


def _is_matrix_of(module: Any, array: Float[Array, "..."]) -> bool:
    # GPT-2 calls its dense layers `Conv1D`, so the name alone does not tell a convolution.
    is_kernel = isinstance(module, eqx.nn.Conv | eqx.nn.ConvTranspose) or (
        "Conv" in type(module).__name__ and array.ndim >= 4
    )
    return isinstance(module, eqx.Module) and not (is_kernel or trees.is_named_as_norm(module))


def _map_modules(fn: Callable[[Any, str], Any], node: PyTree, prefix: str = "") -> PyTree:
    """Replaces each module by `fn(module, path)`, from the innermost outwards."""

    def visit(path: str, child: Any) -> Any:
        return _map_modules(fn, child, path) if isinstance(child, eqx.Module) else child

    node = trees.map_children(visit, node, prefix)
    return fn(node, prefix) if isinstance(node, eqx.Module) else node
