import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqtrain import ops
from tests.ops import definitions as define


def with_labels(labels):
    labels = jnp.asarray(labels)
    return [functools.partial(x.linear_cross_entropy, labels=labels) for x in (ops, define)]


@pytest.mark.parametrize("vocabulary", [5, 24, 29], ids=["one part", "even parts", "padded"])
def test_the_loss_is_its_definition(small_blocks, vocabulary):
    hidden, weight = define.random((vocabulary, 3), (vocabulary, 3))
    labels = np.arange(vocabulary, dtype="u1")[::-1]
    define.assert_same_function(*with_labels(labels), 30 * hidden, weight)


def test_second_derivatives_are_those_of_the_definition(small_blocks):
    arrays = define.random((2, 3), (29, 3))
    define.assert_close(*(define.curvature(fn, *arrays) for fn in with_labels([28, 4])))


def test_a_label_outside_the_vocabulary_has_an_infinite_loss_that_can_be_left_out(small_blocks):
    hidden, weight = define.random((3, 3), (29, 3))
    (ours, _), (_, plain) = with_labels([7, -100, 29]), with_labels([7])
    assert np.isposinf(jax.jit(ours)(hidden, weight)).tolist() == [False, True, True]
    define.assert_same_function(
        lambda *x: ours(*x).sum(where=jnp.arange(3) == 0),
        lambda hidden, weight: plain(hidden[:1], weight).sum(),
        hidden,
        weight,
    )


def test_half_precision_gives_a_float32_loss_that_adds_no_rounding(small_blocks):
    hidden, weight = (jnp.asarray(x, "bfloat16") for x in define.random((4, 3), (24, 3)))
    ours, plain = with_labels([0, 1, 2, 23])
    losses = jax.jit(ours)(hidden, weight)
    assert losses.dtype == "f4"
    define.assert_close(losses, plain(hidden.astype("f4"), weight.astype("f4")))


def test_the_logits_are_never_held_whole():
    tokens, vocabulary = 2048, 50_257
    ours, _ = with_labels(np.zeros(tokens, "i4"))
    assert define.temporaries(ours, (tokens, 8), (vocabulary, 8)) < tokens * vocabulary * 4 / 8


def test_a_transposed_weight_is_refused():
    with pytest.raises(TypeError, match=r"'weight'.*f32\[3,9\].*hidden is f32\[2,3\]"):
        ops.linear_cross_entropy(jnp.ones((2, 3)), jnp.ones((3, 9)), jnp.zeros(2, int))
