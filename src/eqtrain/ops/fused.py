"""Attention by the TPU kernel that ships with JAX, fitted to `vmap`, a mesh and derivatives."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from eqtrain.sharding.layout import Layout

_LANES = 128
"""The kernel's blocks of tokens, and its heads' sizes, are multiples of this."""
_LARGEST_BLOCK = 512


def suits_kernel(q: Array, k: Array, v: Array, layout: Layout) -> bool:
    """Whether the kernel can take these arrays, on devices that split nothing but the batch."""
    return (
        q.dtype == jnp.bfloat16
        and len(q) == len(k) >= 2 * _LARGEST_BLOCK
        and len(q) % _LANES == 0
        and q.shape[2] == v.shape[2] in (_LANES // 2, _LANES, 2 * _LANES)
        and layout.mesh.size == layout.batch_shards
        and not jax.sharding.get_abstract_mesh().manual_axes
    )


def splash_attention(
    q: Float[Array, "tokens heads size"],
    k: Float[Array, "tokens key_heads size"],
    v: Float[Array, "tokens key_heads size"],
    *,
    causal: bool,
    interpret: bool = False,
) -> Float[Array, "tokens heads size"]:
    """JAX's splash attention, whose scores never leave the chip. `interpret` runs it on CPU."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    tokens, heads, size = q.shape
    block = math.gcd(tokens, _LARGEST_BLOCK)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    blocks: dict[str, Any] = {f"block_{name}": block for name in names}
    mask = (splash.CausalMask if causal else splash.FullMask)((tokens, tokens))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**blocks),
        interpret=interpret,
    )
    scaled = (q.astype(jnp.float32) / math.sqrt(size)).astype(q.dtype)
    output: Any = kernel(*(x.swapaxes(0, 1) for x in (scaled, k, v)))
    return output.swapaxes(0, 1)


def accelerated(
    portable: Callable[..., Array], kernel: Callable[..., Array], layout: Layout
) -> Callable[..., Array]:
    """`portable`, a function of one example, with its value and its gradient from `kernel`."""

    def gradient_of(fn: Callable[..., Array]) -> Callable[..., Any]:
        return lambda cotangent, *args: jax.vjp(fn, *args)[1](cotangent)

    forward = _on_each_device(portable, kernel, layout)
    backward = _on_each_device(gradient_of(portable), gradient_of(kernel), layout)
    fn = jax.custom_vjp(lambda *args: forward(*args))
    fn.defvjp(
        lambda *args: (forward(*args), args),
        lambda args, cotangent: backward(cotangent, *args),
    )
    return fn


def _on_each_device(
    portable: Callable[..., Any], kernel: Callable[..., Any], layout: Layout
) -> Callable[..., Any]:
    """`kernel`, which under `vmap` each device runs on its own examples.

    The compiler cannot split a kernel over devices, and JAX cannot differentiate one twice. So
    `portable` stands in for a batch that does not divide, and for higher derivatives.
    """
    spec = layout.batch_sharding.spec

    @custom_vmap
    def on_batch(*args: Array) -> Any:
        if len(args[0]) % layout.batch_shards:
            return jax.vmap(portable)(*args)
        options: dict[str, Any] = {"in_specs": spec, "out_specs": spec, "check_vma": False}
        return jax.shard_map(jax.vmap(kernel), mesh=layout.mesh, **options)(*args)

    @on_batch.def_vmap
    def join_axes(size: int, is_mapped: list[bool], *args: Array) -> Any:
        mapped = (
            x if own else jnp.broadcast_to(x, (size, *x.shape))
            for x, own in zip(args, is_mapped, strict=True)
        )
        outputs = on_batch(*(x.reshape(-1, *x.shape[2:]) for x in mapped))
        outputs = jax.tree.map(lambda y: y.reshape(size, -1, *y.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    @jax.custom_jvp
    def on_example(*args: Array) -> Any:
        return jax.tree.map(lambda y: y[0], on_batch(*(x[None] for x in args)))

    on_example.defjvp(lambda primals, tangents: jax.jvp(portable, primals, tangents))
    return on_example
