"""A language model's last layer and its loss in one, a part of the vocabulary at a time."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from eqtrain._base.promotion import widen
from eqtrain._base.typecheck import typechecked
from eqtrain.ops.products import wide_einsum
from eqtrain.ops.target import gather
from eqtrain.sharding.modes import in_either_mode

WORDS_AT_ONCE = 1024
"""The most words whose logits exist at one time, unless the model is wider than this."""


@typechecked
@in_either_mode
def linear_cross_entropy(
    hidden: Float[Array, "tokens width"],
    weight: Float[Array, "vocabulary width"],
    labels: Integer[Array, " tokens"],
) -> Float[Array, " tokens"]:
    """Computes each token's cross-entropy for the logits `hidden @ weight.T`, in little memory.

    With a large vocabulary, the logits take more memory than anything else in a step. This function
    computes them for a part of the vocabulary at a time, keeps two numbers for each token, and
    computes them again in the backward pass (compare Wijmans et al., 2024). Under FSDP, it gathers
    one such part of `weight` at a time.

    Args:
        hidden: The last layer's inputs. They are cast to the type of `weight`, so that under mixed
            precision the product runs in the compute type.
        weight: The last layer's matrix, laid out as in `eqx.nn.Linear` and `eqx.nn.Embedding`.
        labels: The index of each token's right word. One outside the vocabulary, such as -100 for
            padding, has an infinite loss. Leave those out with `losses.sum(where=labels >= 0)`.

    Returns:
        The losses in nats, in at least float32.

    >>> hidden, weight, labels = jnp.ones((2, 3)), jnp.zeros((8, 3)), jnp.array([0, 5])
    >>> losses = et.ops.linear_cross_entropy(hidden, weight, labels)
    >>> np.exp(losses).round(3).tolist()  # All 8 words are equally likely.
    [8.0, 8.0]

    See also: `et.Mean`, `et.ops.attention`.
    """
    vocabulary, width = weight.shape
    count = _count_parts(vocabulary, max(width, WORDS_AT_ONCE))
    size = math.ceil(vocabulary / count)
    # Part i has the words i::count. Taken in strides, every part lies evenly on all devices.
    padded = jnp.pad(weight, [(0, count * size - vocabulary), (0, 0)])
    parts = padded.reshape(size, count, width).swapaxes(0, 1)
    # The parts' gradients are summed in the type in which the loop is given this.
    wide_hidden, labels = widen(hidden), labels.astype(int)

    def summarize(part: tuple[Array, Array]) -> tuple[Array, Array]:
        """The log of the part's total weight, and the label's logit if it is in this part."""
        rows, first = part
        rows, words = gather(rows, shape=weight.shape), first + count * jnp.arange(size)
        logits = wide_einsum("tw,vw->tv", wide_hidden.astype(rows.dtype), rows)
        if count * size > vocabulary:
            logits = jnp.where(words < vocabulary, logits, jnp.finfo(logits.dtype).min / 2)
        return jax.nn.logsumexp(logits, axis=1), logits.sum(1, where=words[None] == labels[:, None])

    totals, chosen = jax.lax.map(
        jax.checkpoint(summarize, prevent_cse=False), (parts, jnp.arange(count))
    )
    losses = jax.nn.logsumexp(totals, axis=0) - chosen.sum(0)
    return jnp.where((labels >= 0) & (labels < vocabulary), losses, jnp.inf)


def _count_parts(vocabulary: int, largest: int) -> int:
    """Into how many parts of at most `largest` words to cut the vocabulary.

    A count that divides it spares a padded copy of the weight. Among those, the best leaves parts
    that can be halved most often, because they split evenly over the most devices.
    """
    least = math.ceil(vocabulary / largest)
    divisors = [count for count in range(least, 2 * least) if vocabulary % count == 0]
    return max(divisors, key=lambda count: math.gcd(vocabulary // count, 2**30), default=least)
