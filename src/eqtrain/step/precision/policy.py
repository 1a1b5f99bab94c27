"""The floating-point types in which a model is stored and run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from eqtrain._base.errors import InputError, suggest, warn
from eqtrain._base.promotion import wide_type

_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_ROLES = {
    "p": "param",
    "params": "param",
    "c": "compute",
    "o": "output",
    "n": "norm",
    "f": "frozen",
}


@dataclasses.dataclass(frozen=True)
class Precision:
    """A mixed-precision policy. Types are JAX's, or `"f32"`, `"bf16"`, `"f16"` and `"f64"`.

    For the usual policies, give `make_step` a string such as `precision="bf16"`. Make a `Precision`
    when some submodules or the frozen arrays need a type of their own.

    Args:
        param: The type in which weights are stored and updated. By default float32.
        compute: The type to which weights are cast for the loss.
        output: The type to which the model's outputs are cast. By default it is float32, or in an
            override the compute type of the enclosing module.
        norm: The type in which normalisation layers compute: Equinox's, and others whose
            class name ends in `Norm`. By default float32.
        overrides: Policies for submodules, by class or by a pattern over their paths. Calling
            such a submodule casts its arguments to its own compute type. A pattern that matches
            no submodule may name single arrays, such as `"inv_freq"`.
        frozen: The type in which arrays that are not trained are stored, by default `param`.
            With `"keep"`, they stay in the type that they came in, also when they are used.

    >>> def loss_fn(model, x, key):  # The model is to learn y = 3x.
    ...     return ((jax.vmap(model)(x) - 3 * x) ** 2).mean()
    >>> key, policy = jax.random.key(0), et.Precision(compute="bf16", frozen="bf16")
    >>> step = et.make_step(loss_fn, optax.sgd(0.5), precision=policy, freeze=["weight"])
    >>> state = step.init(eqx.nn.Linear("scalar", "scalar", key=key), key=key)
    >>> print(state.model.weight.dtype, state.model.bias.dtype)
    bfloat16 float32
    >>> et.Precision("f32", "bf16", overrides={"head": "f32"})
    Precision(p=f32,c=bf16,n=f32; head: p=f32,c=f32,n=f32)

    See also: `et.make_step`, `et.LossScale`.
    """

    param: Any = None
    compute: Any = "f32"
    output: Any = None
    norm: Any = None
    overrides: "Mapping[Any, Any]" = dataclasses.field(default_factory=dict)
    frozen: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        wide = wide_type(_as_dtype(self.compute))
        for role in ("param", "compute", "output", "norm"):
            dtype, default = getattr(self, role), None if role == "output" else wide
            object.__setattr__(self, role, default if dtype is None else _as_dtype(dtype))
        if not isinstance(self.frozen, str | None) or self.frozen not in (None, "keep"):
            object.__setattr__(self, "frozen", _as_dtype(self.frozen, "keep"))
        overrides = {key: Precision.parse(value) for key, value in self.overrides.items()}
        object.__setattr__(self, "overrides", overrides)

    @staticmethod
    def parse(policy: Any) -> "Precision":
        """Reads a compute type, such as `"bf16"`, or a policy, such as `"p=f32,c=f16,o=f32"`."""
        if isinstance(policy, Precision):
            return policy
        if not isinstance(policy, str) or "=" not in policy:
            return Precision(compute=policy)
        dtypes = {}
        for entry in policy.split(","):
            role, _, dtype = (word.strip() for word in entry.partition("="))
            role = _ROLES.get(role, role)
            if role not in _ROLES.values():
                raise InputError(
                    f"The precision {policy!r} has the unknown part {role!r}. The parts are "
                    "p (parameters), c (compute), o (output), n (normalisation) and f (frozen)."
                )
            if dtypes.get(role, dtype) != dtype:
                warn(f"The precision {policy!r} sets {role} twice, and the last counts. Keep one.")
            dtypes[role] = dtype
        return Precision(**dtypes)

    def __str__(self) -> str:
        short = {name: abbreviation for abbreviation, name in _DTYPES.items()}
        dtypes = {"p": self.param, "c": self.compute, "o": self.output, "n": self.norm}
        own = ",".join(f"{k}={short[v.name]}" for k, v in dtypes.items() if v is not None)
        if self.frozen is not None:
            own += f",f={short.get(str(self.frozen), self.frozen)}"
        others = [f"{getattr(k, '__name__', k)}: {v}" for k, v in self.overrides.items()]
        return "; ".join([own, *others])

    def __repr__(self) -> str:
        return f"Precision({self})"


def _as_dtype(dtype: Any, *also_known: str) -> np.dtype:
    name = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _DTYPES.values():
        raise InputError(f"{name!r} is no precision. {suggest(name, [*_DTYPES, *also_known])}")
    return jnp.dtype(name)


def half_types(policy: Precision) -> set[np.dtype]:
    """The 16-bit types in which any part of the model computes."""
    own = {policy.compute} if policy.compute.itemsize == 2 else set()
    return own.union(*map(half_types, policy.overrides.values()))


def storage_types(policy: Precision) -> set[str]:
    """What the policy says of stored arrays beyond the default, such as `{"p=bfloat16"}`."""
    own = {f"p={policy.param}", f"f={policy.frozen}"} - {"p=float32", "f=None"}
    return own | {
        f"{getattr(target, '__name__', target)}: {entry}"
        for target, override in policy.overrides.items()
        for entry in storage_types(override)
    }


def treats_frozen_apart(policy: Precision) -> bool:
    return policy.frozen is not None or any(map(treats_frozen_apart, policy.overrides.values()))
