"""Optax's Muon (Jordan et al., 2024), for the hidden matrices and kernels of an Equinox model."""

import math
import re
from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import Array, PyTree
from optax import contrib

from eqtrain._base import trees

_AT_AN_END = re.compile(r"(^|[._])(head|output|stem|embed\w*|positions?|tokens?|in|out)($|[._])")
_SMALLEST_SIDE = 16
_ADAMS_RMS = 0.2


def scale_by_muon(momentum: float, others: optax.GradientTransformation) -> Any:
    """Orthogonal updates as large as Adam's, so that one rate suits both (Liu et al., 2025)."""

    def to_adams_size(updates: PyTree, params: PyTree) -> PyTree:
        def scale(update: Array, axes: contrib.MuonDimensionNumbers) -> Array:
            rows, columns = _sides(update, axes)
            return update * (_ADAMS_RMS * math.sqrt(max(rows, columns)))

        return jax.tree.map(scale, updates, _axes(updates))

    def labels(params: PyTree) -> PyTree:
        def label(path: Any, array: Array, axes: contrib.MuonDimensionNumbers) -> str:
            is_hidden = array.ndim > 1 and not _AT_AN_END.search(trees.dotted(path))
            return "muon" if is_hidden and min(_sides(array, axes)) >= _SMALLEST_SIDE else "others"

        return jax.tree.map_with_path(label, params, _axes(params))

    muon = contrib.scale_by_muon(beta=momentum, weight_dimension_numbers=_axes)
    both: Any = {"muon": optax.chain(muon, optax.stateless(to_adams_size)), "others": others}
    return optax.partition(both, labels)


def _axes(params: PyTree) -> PyTree:
    """How each array is a matrix. One of three axes is taken for a stack of them, as of layers."""

    def of_array(array: Array, *, outputs_first: bool) -> contrib.MuonDimensionNumbers:
        every = tuple(range(array.ndim))
        if outputs_first:
            return contrib.MuonDimensionNumbers(every[1:], every[:1])
        return contrib.MuonDimensionNumbers(every[array.ndim == 3 : -1], every[-1:])

    def is_stock(node: Any) -> bool:
        return isinstance(node, eqx.nn.Conv | eqx.nn.ConvTranspose)

    def of_node(node: Any) -> PyTree:
        return jax.tree.map(lambda x: of_array(x, outputs_first=is_stock(node)), node)

    return jax.tree.map(of_node, params, is_leaf=is_stock)


def _sides(array: Array, axes: Any) -> tuple[int, ...]:
    return tuple(math.prod(array.shape[axis] for axis in group) for group in axes)
