"""The `pro` tail: SwinIR (Liang et al., 2021), for images of any size."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

import eqtrain as et
from eqtrain.recipes.superres.config import ModelConfig
from eqtrain.vision import MLP, Attention, Branch, Conv, LayerNorm, split_key

_EPSILON = 1e-5


def to_windows(x: Shaped[Array, "h w c"], side: int) -> Shaped[Array, "windows tokens c"]:
    """Cuts an image into square windows, and flattens each into a sequence of tokens."""
    height, width, channels = x.shape
    x = x.reshape(height // side, side, width // side, side, channels)
    return x.swapaxes(1, 2).reshape(-1, side * side, channels)


def from_windows(
    windows: Float[Array, "windows tokens c"], side: int, height: int
) -> Float[Array, "h w c"]:
    """Undoes `to_windows`, for an image of this `height`."""
    x = windows.reshape(height // side, -1, side, side, windows.shape[-1])
    return x.swapaxes(1, 2).reshape(height, -1, windows.shape[-1])


def _roll(x: Float[Array, "h w c"], shift: int) -> Float[Array, "h w c"]:
    """`jnp.roll` along both sides, in operations that ONNX has for any size."""
    if shift == 0:
        return x
    x = jnp.concatenate([x[-shift:], x[:-shift]])
    return jnp.concatenate([x[:, -shift:], x[:, :-shift]], axis=1)


class Block(eqx.Module):
    """A transformer block whose attention stays within windows.

    The windows are moved down and right by `shift`, which lets alternate blocks connect them.
    `positions` holds a learned bias for each head and each offset between two pixels of a window.
    """

    attention_norm: LayerNorm
    attention: Attention
    positions: Float[Array, "offsets heads"]
    mlp_norm: LayerNorm
    mlp: MLP
    branch: Branch
    window: int = eqx.field(static=True)
    shift: int = eqx.field(static=True)

    def __init__(
        self, config: ModelConfig, *, shifted: bool, drop_path: float, key: PRNGKeyArray
    ) -> None:
        first, second, third = jax.random.split(key, 3)
        width, heads, self.window = config.swin_width, config.swin_heads, config.swin_window
        self.attention_norm, self.mlp_norm = LayerNorm(width, _EPSILON), LayerNorm(width, _EPSILON)
        self.attention = Attention(width, heads, key=first)
        self.positions = 0.02 * jax.random.normal(second, ((2 * self.window - 1) ** 2, heads))
        self.mlp = MLP(width, config.swin_mlp_ratio * width, approximate=True, key=third)
        self.branch = Branch(width, drop_path=drop_path)
        self.shift = self.window // 2 if shifted else 0

    def __call__(
        self, x: Float[Array, "h w width"], *, key: PRNGKeyArray | None
    ) -> Float[Array, "h w width"]:
        first, second = split_key(key, 2)
        x += self.branch(self._attend(self.attention_norm(x)), key=first)
        return x + self.branch(self.mlp(self.mlp_norm(x)), key=second)

    def _attend(self, x: Float[Array, "h w width"]) -> Float[Array, "h w width"]:
        side, (height, width, _) = self.window, x.shape
        places = np.indices((side, side)).reshape(2, -1)
        down, across = places[:, :, None] - places[:, None] + side - 1
        bias = self.positions.T[:, (2 * side - 1) * down + across]
        # Shifting rolls the image, so the last windows mix pixels from opposite edges, which are
        # not neighbours. Number the four zones that the seams make, and mask attention between
        # zones.
        rows, columns = ((jnp.arange(n) >= n - self.shift).astype(int) for n in (height, width))
        zones = to_windows((2 * rows[:, None] + columns[None])[..., None], side)

        def attend(tokens: Float[Array, "tokens width"], zone: Array) -> Array:
            masked = jnp.where(zone == zone.T, bias, bias - 100) if self.shift else bias
            return self.attention(tokens, tokens, tokens, masked)

        windows = jax.vmap(attend)(to_windows(_roll(x, -self.shift), side), zones)
        return _roll(from_windows(windows, side, height), self.shift)


class Group(eqx.Module):
    """Blocks and a final convolution on one residual branch: the paper's RSTB."""

    blocks: list[Block]
    conv: Conv

    def __call__(
        self, x: Float[Array, "h w width"], *, key: PRNGKeyArray | None
    ) -> Float[Array, "h w width"]:
        y = x
        for block, block_key in zip(self.blocks, split_key(key, len(self.blocks)), strict=True):
            y = block(y, key=block_key)
        return x + self.conv(y)


class SwinIR(eqx.Module):
    """Groups of Swin blocks. The input is mirrored to fill whole windows, and cropped again."""

    entry: Conv
    entry_norm: LayerNorm
    groups: list[Group]
    exit_norm: LayerNorm
    exit: Conv
    output: Conv
    window: int = eqx.field(static=True)
    outputs: int = eqx.field(static=True)
    reach: int = eqx.field(static=True)

    def __init__(self, config: ModelConfig, *, key: PRNGKeyArray) -> None:
        width, depths = config.swin_width, config.swin_depths
        keys = iter(jax.random.split(key, 3 + len(depths) + sum(depths)))
        rates = iter(np.linspace(0, config.drop_path, sum(depths)).tolist())
        self.entry = Conv(config.width, width, 3, key=next(keys))
        self.entry_norm, self.exit_norm = LayerNorm(width, _EPSILON), LayerNorm(width, _EPSILON)
        self.groups = []
        for depth in depths:
            blocks = [
                Block(config, shifted=number % 2 == 1, drop_path=next(rates), key=next(keys))
                for number in range(depth)
            ]
            self.groups.append(Group(blocks, Conv(width, width, 3, key=next(keys))))
        self.exit = Conv(width, width, 3, key=next(keys))
        self.output = Conv(width, config.swin_outputs, 3, key=next(keys))
        self.window, self.outputs = config.swin_window, config.swin_outputs
        # A group's first block reaches across a window, and each later one half a window further.
        self.reach = 3 + self.window // 2 * (sum(depths) + len(depths))

    @et.typechecked
    def __call__(
        self, x: Float[Array, "h w inputs"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "h w outputs"]:
        height, width, _ = x.shape
        # This form of padding also works if the sides are symbols, as in an export.
        spare = self.window - 1
        whole = [(side + spare) // self.window * self.window for side in (height, width)]
        mirrored = jnp.pad(x, [(0, spare), (0, spare), (0, 0)], "reflect")
        start = self.entry(jax.lax.dynamic_slice(mirrored, (0, 0, 0), (*whole, x.shape[2])))
        x = self.entry_norm(start)
        for group, group_key in zip(self.groups, split_key(key, len(self.groups)), strict=True):
            x = group(x, key=group_key)
        x = start + self.exit(self.exit_norm(x))
        return jax.nn.leaky_relu(self.output(x))[:height, :width]
