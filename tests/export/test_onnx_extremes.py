"""Each rule, in each type and on extreme values, gives what JAX gives or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import eqtrain as et
from eqtrain.exports.to_onnx.rules import RULES

UNARY = "abs neg sign floor ceil sqrt rsqrt erf erfc exp expm1 log log1p sin cos tanh logistic"
BINARY = "add sub mul div pow max min eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"
TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "f2", "f4"]


def small(x):
    """Sums depend on their order where they overflow or cancel."""
    return abs(x).clip(0.5, 2) if x.dtype.kind == "f" else x


def pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 2), (1, 2), "VALID")


def convolve(x, padding, **options):
    return lax.conv_general_dilated(
        small(x)[:, None], np.ones((1, 1, 3), x.dtype), [1], [padding], **options
    )


CASES = {
    **{name: lambda x, y, name=name: getattr(lax, name)(x) for name in UNARY.split()},
    **{name: getattr(lax, name) for name in BINARY.split()},
    **{f"to {t}": lambda x, y, t=t: x.astype(t) for t in TYPES},
    **{f"power {n}": lambda x, y, n=n: lax.integer_pow(x, n) for n in (-1, 0, 3, 6)},
    "not": lambda x, y: ~x,
    "square": lambda x, y: lax.square(x),
    "round": lambda x, y: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "clamp": lambda x, y: lax.clamp(y, x, jnp.flip(y, 1)) if x.dtype != bool else x,
    "where": lambda x, y: jnp.where(x < y, x, y),
    "sum": lambda x, y: [small(x).sum(1), small(x).sum(1, dtype=x.dtype)],
    "product": lambda x, y: small(x)[:, :2].prod(1),
    "extremes": lambda x, y: [x.max(1), x.min(1), x.argmax(1), x.argmin(1)],
    "matrices": lambda x, y: small(x) @ small(y).T,
    "moves": lambda x, y: [
        *jnp.unstack(jnp.stack(jnp.split(jnp.concatenate([x, y], 1), 2, 1), 1), axis=1),
        jnp.pad(lax.slice_in_dim(x, 0, 4, 2, axis=1), 1, constant_values=1).T,
        x[:, np.array([2, 0])],
        lax.dynamic_slice_in_dim(x, y[0, 0].astype("i4"), 2, 1),
    ],
    "scatter": lambda x, y: x.at[:, 1:].add(y[:, 1:]),
    "max pool": lambda x, y: pool(jnp.nan_to_num(x), -jnp.inf, lax.max),  # XLA's may skip a NaN.
    "sum pool": lambda x, y: pool(small(x), np.zeros((), x.dtype), lax.add),
    "convolution": lambda x, y: convolve(x, (1, 2)),
    "transposed": lambda x, y: [convolve(x, p, lhs_dilation=[2]) for p in [(2, 4), (5, 0)]],
}


def values(dtype):
    rng = np.random.default_rng(0)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2.4, 2.6, 4, 9, 17, 80, 255.5, 1e-8, 1e-4, 2**31, 2**32, 1e30]
        edges += [limits.max, np.inf, np.nan, *10 ** rng.uniform(-6, 3, 13)]
        with np.errstate(over="ignore"):
            return np.array([*edges, *np.negative(edges[1:]), 3], dtype)
    if dtype.kind == "b":
        return rng.random(8) < 0.5
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(
        [0, 1, 2, 7, -1, -2, low, low + 1, high, high - 1, *rng.integers(low, high, 6)]
    ).astype(dtype)


def pairs(dtype):
    x, y = np.meshgrid(*[values(np.dtype(dtype))] * 2)
    order = np.random.default_rng(1).permutation(x.size)
    return {"x": x.ravel()[order].reshape(-1, 4), "y": y.ravel()[order].reshape(-1, 4)}


@pytest.mark.parametrize("dtype", TYPES)
def test_what_is_written_agrees_with_jax(tmp_path, dtype):
    batch, written, wrong = pairs(dtype), {}, {}
    for name, case in CASES.items():
        try:
            jax.eval_shape(case, *batch.values())
        except (TypeError, ValueError, OverflowError):
            continue  # JAX has no such operation for this type.
        try:
            et.export(tmp_path / "a.onnx", lambda batch, case=case: case(*batch.values()), batch)
            written[name] = case
        except et.InputError:
            assert dtype != "f4", name

    def everything(batch):
        return {name: case(*batch.values()) for name, case in written.items()}

    et.export(tmp_path / "a.onnx", everything, batch)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    expected = jax.tree.leaves(jax.jit(everything)(batch))
    relative, tiny = (4e-3, 1e-7) if dtype == "f2" else (3e-4, 1e-37)
    for output, found, wanted in zip(
        session.get_outputs(), session.run(None, batch), expected, strict=True
    ):
        tolerances = (relative, tiny) if wanted.dtype.kind == "f" else (0, 0)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if not (close := np.isclose(found, wanted, *tolerances, equal_nan=True)).all():
            inputs = [x[~close][:3] for x in batch.values() if x.shape == close.shape]
            wrong[output.name] = str([*inputs, found[~close][:3], np.asarray(wanted)[~close][:3]])
    assert len(written) > 20
    assert not wrong, "\n".join(map(str, wrong.items()))


def test_the_cases_cover_the_rules():
    texts = ""
    for dtype in "i4", "f4":
        for case in CASES.values():
            try:
                texts += str(jax.make_jaxpr(case)(*pairs(dtype).values()))
            except (TypeError, ValueError, OverflowError):
                continue
    without_values = {
        "add_any",
        "copy",
        "dim_as_value",
        "iota",
        "name",
        "sharding_constraint",
        "stop_gradient",
        "reshape",
    }
    assert {name for name in RULES if f" {name}" not in texts} <= without_values
