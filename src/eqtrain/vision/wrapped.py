"""Networks of a user's own, called as the recipes call theirs."""

import inspect
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.errors import InputError
from eqtrain.vision.model import Backbone


class Wrapped(eqx.Module):
    """A module of one input, which gets a `state` and a `key` only if its signature has them.

    The input is cast to the type that the weights compute in.

    >>> network = et.vision.Wrapped(eqx.nn.Linear(2, 3, key=jax.random.key(0)))
    >>> network.output_shape((2,)), network(jnp.ones(2), key=None).shape
    ((3,), (3,))

    See also: `et.kit.ModelOptions`, `et.vision.Backbone`.
    """

    network: Any

    def __check_init__(self) -> None:
        if not callable(self.network):
            raise InputError(
                f"The builder returned a {type(self.network).__name__} where a module is needed. "
                "The recipe's page says what to return."
            )

    def __call__(
        self, x: Float[Array, "*inputs"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*outputs"]:
        return self.with_state(x, None, key=key)[0]

    def with_state(
        self, x: Float[Array, "*inputs"], state: Any, *, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "*outputs"], Any]:
        """The output and the new layer state."""
        # Under mixed precision the norms stay in float32, so the narrowest type is the one to use.
        types = [x.dtype for x in jax.tree.leaves(self.network) if eqx.is_inexact_array(x)]
        x = x.astype(min(types, key=lambda dtype: dtype.itemsize, default=x.dtype))
        takes = inspect.signature(self.network.__call__).parameters
        options = {"key": key} if "key" in takes else {}
        if "state" in takes and state is not None:
            return self.network(x, state=state, **options)
        return self.network(x, **options), state

    def output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        def run(wrapped: Wrapped, x: Array) -> Array:
            return wrapped.with_state(x, eqx.nn.State(wrapped), key=jax.random.key(0))[0]

        return eqx.filter_eval_shape(run, eqx.nn.inference_mode(self), jnp.zeros(input_shape)).shape


class WrappedBackbone(Backbone):
    """Any module of an image. All that it puts out are its features."""

    wrapped: Wrapped
    features: int = eqx.field(static=True)

    def __init__(self, wrapped: Wrapped, image_shape: tuple[int, int, int]) -> None:
        self.wrapped, self.features = wrapped, math.prod(wrapped.output_shape(image_shape))

    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        features, state = self.wrapped.with_state(image, state, key=key)
        return features.reshape(-1), state
