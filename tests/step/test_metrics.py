import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: 3 * x,
        lambda x: x / 4 + 0.5,
        lambda x: 1 - x,
        lambda x: x - jnp.float32(2),
        lambda x: np.float32(2) * x + jnp.float32(1) * x,
        lambda x: sum([x, x, -x]),
    ],
)
def test_arithmetic_on_a_mean_is_arithmetic_on_its_value(expression):
    result = expression(et.Mean(6.0, 4))
    assert float(result.value) == pytest.approx(float(expression(1.5)))


@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_term_leaves_the_other_whole(order):
    first, second = [et.Mean(0.0, 0), et.Mean(6.0, 4)][::order]
    assert (first + second).value == 1.5


def test_a_count_below_one_still_divides():
    assert float(et.Mean(1.0, 0.25).value) == 4


def test_a_float16_total_is_widened_before_it_is_scaled():
    assert float((et.Mean(jnp.float16(60_000), 2) * 4).value) == 120_000


def test_a_finished_mean_refuses_arithmetic():
    with pytest.raises(et.InputError, match="Put that into `finish`"):
        et.Mean(1.0, 1, jnp.sqrt) * 2
