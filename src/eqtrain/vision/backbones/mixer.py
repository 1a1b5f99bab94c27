"""MLP-Mixer (Tolstikhin et al., 2021)."""

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from eqtrain._base.typecheck import typechecked
from eqtrain.sharding.modes import in_either_mode
from eqtrain.vision.layers import LayerNorm, split_key
from eqtrain.vision.model import Backbone
from eqtrain.vision.transformer import MLP, Branch, Patches


class MixerBlock(eqx.Module):
    """An MLP across the tokens, then one across the channels, each on a residual branch."""

    token_norm: LayerNorm
    token_mlp: MLP
    channel_norm: LayerNorm
    channel_mlp: MLP
    branch: Branch

    def __init__(self, tokens: int, width: int, branch: Branch, *, key: PRNGKeyArray) -> None:
        first, second = jax.random.split(key)
        self.token_mlp = MLP(tokens, max(width // 2, 1), key=first)
        self.channel_mlp = MLP(width, 4 * width, key=second)
        self.token_norm, self.channel_norm, self.branch = LayerNorm(width), LayerNorm(width), branch

    @in_either_mode
    def __call__(
        self, x: Float[Array, "tokens width"], *, key: PRNGKeyArray | None
    ) -> Float[Array, "tokens width"]:
        first, second = split_key(key, 2)
        x += self.branch(self.token_mlp(self.token_norm(x).T).T, key=first)
        return x + self.branch(self.channel_mlp(self.channel_norm(x)), key=second)


class Mixer(Backbone):
    """Mixer blocks on an image's patches. The features are the mean over all patches."""

    patches: Patches
    blocks: list[MixerBlock]
    norm: LayerNorm
    features: int = eqx.field(static=True)

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        *,
        width: int,
        depth: int,
        patch_size: int,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        key: PRNGKeyArray,
    ) -> None:
        patch_key, *keys = jax.random.split(key, 1 + depth)
        self.patches = Patches(image_shape, patch_size, width, key=patch_key)
        branch = Branch(width, dropout=dropout, drop_path=drop_path)
        self.blocks = [MixerBlock(self.patches.count, width, branch, key=key) for key in keys]
        self.norm, self.features = LayerNorm(width), width

    @typechecked
    @in_either_mode
    def __call__(
        self,
        image: Float[Array, "height width channels"],
        state: eqx.nn.State,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, " features"], eqx.nn.State]:
        x = self.patches(image)
        for block, block_key in zip(self.blocks, split_key(key, len(self.blocks)), strict=True):
            x = block(x, key=block_key)
        return self.norm(x).mean(0), state


SIZES = {
    f"mixer_{size}_patch{side}": {"width": width, "depth": depth, "patch_size": side}
    for size, (width, depth) in {"s": (512, 8), "b": (768, 12), "l": (1024, 24)}.items()
    for side in (16, 32)
}
