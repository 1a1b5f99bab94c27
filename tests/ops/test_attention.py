import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain import ops
from tests.ops import definitions as define


def arrays(queries, keys, key_heads=2):
    return define.random((queries, 4, 3), (keys, key_heads, 3), (keys, key_heads, 5))


@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "causal", "mask_shape"),
    [
        (2, 5, 4, False, None),
        (7, 5, 1, False, (5,)),
        (7, 5, 2, False, (4, 1, 5)),
        (5, 7, 2, True, (5, 7)),
        (9, 9, 2, True, (4, 9, 9)),
        (9, 3, 2, True, (9, 1)),
    ],
)
def test_attention_is_its_definition(small_blocks, queries, keys, key_heads, causal, mask_shape):
    mask = None
    if mask_shape:
        mask = jnp.asarray(define.random(mask_shape)[0] > 0).at[..., 0].set(True)
    fns = (functools.partial(x.attention, causal=causal, mask=mask) for x in (ops, define))
    define.assert_same_function(*fns, *arrays(queries, keys, key_heads))


def test_a_long_sequence_agrees_with_jax():
    q, k, v = map(jnp.asarray, define.random((2100, 2, 4), (2100, 1, 4), (2100, 1, 4)))
    expected = jax.jit(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True))(q, k, v)
    define.assert_close(jax.jit(lambda *x: ops.attention(*x, causal=True))(q, k, v), expected)


def test_second_derivatives_are_those_of_the_definition(small_blocks):
    fns = (functools.partial(x.attention, causal=True) for x in (ops, define))
    define.assert_close(*(define.curvature(fn, *arrays(5, 5)) for fn in fns))


def test_a_query_that_sees_nothing_gives_zeros_and_finite_gradients(small_blocks):
    fn = functools.partial(ops.attention, causal=True, mask=jnp.arange(5) >= 2)
    value, gradients = define.value_and_gradients(fn, *arrays(5, 5))
    assert not value[:2].any()
    define.assert_close(value[2:], define.attention(*(x[2:] for x in arrays(5, 5)), causal=True))
    assert all(np.isfinite(x).all() and not x[:2].any() for x in gradients)


def test_scores_beyond_the_range_of_float16_do_not_overflow():
    q, k, v = (jnp.asarray(300 * x, "f2") for x in arrays(3, 3))
    result = jax.jit(ops.attention)(q, k, v)
    assert result.dtype == "f2"
    define.assert_close(result, define.attention(*(x.astype("f4") for x in (q, k, v))), 1e-3)


def test_the_gradients_of_many_blocks_are_not_summed_in_half_precision(small_blocks):
    q, k, v = jnp.zeros((2000, 1, 1), "bfloat16"), *jnp.ones((2, 1, 1, 1), "bfloat16")
    gradient = jax.jit(jax.grad(lambda v: ops.attention(q, k, v).sum()))(v)
    assert gradient.item() == 2000  # A sum of twos in bfloat16 would stop at 512.


def test_memory_is_linear_in_the_tokens():
    short, long = (define.temporaries(ops.attention, *[(n, 2, 8)] * 3) for n in (2048, 8192))
    assert long < 4.2 * short
    assert long < 2 * 8192**2 * 4 / 4  # A quarter of the scores.


def test_unsuitable_shapes_are_refused():
    q, k, v = map(jnp.asarray, arrays(2, 5, key_heads=3))
    with pytest.raises(et.InputError, match="4 heads of q cannot share the 3"):
        ops.attention(q, k, v)
    with pytest.raises(et.InputError, match=r"shape \(5, 2\).*\(3, 2, 5\)"):
        ops.attention(q[:, :3], k, v, mask=jnp.ones((5, 2), bool))
    with pytest.raises(TypeError, match="'mask'"):
        ops.attention(q[:, :3], k, v, mask=jnp.ones((2, 5)))
