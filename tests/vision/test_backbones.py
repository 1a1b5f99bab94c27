import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.vision import Classifier, create_backbone, create_model
from eqtrain.vision.backbones.resnet import ResNet
from tests import models
from tests.models import KEY
from tests.vision import definitions as define

pytestmark = pytest.mark.slow

COUNTS = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "vit_ti_patch16": 5_717_416,
    "vit_s_patch16": 22_050_664,
    "vit_b_patch16": 86_567_656,
    "vit_b_patch32": 88_224_232,
    "vit_l_patch16": 304_326_632,
    "vit_l_patch32": 306_535_400,
    "mixer_s_patch16": 18_528_264,
    "mixer_s_patch32": 19_104_624,
    "mixer_b_patch16": 59_880_472,
    "mixer_b_patch32": 60_293_428,
    "mixer_l_patch16": 208_196_168,
    "mixer_l_patch32": 206_939_264,
    "cait_xxs_24": 11_956_264,
    "cait_xxs_36": 17_299_720,
    "cait_xs_24": 26_560_648,
    "cait_xs_36": 38_557_432,
    "cait_s_24": 46_916_200,
    "cait_s_36": 68_220_712,
    "cait_s_48": 89_525_224,
    "cait_m_24": 185_850_088,
    "cait_m_36": 270_929_512,
    "cait_m_48": 356_008_936,
    # Stem, patches, class token and positions, blocks, attention across layers, norm and head.
    **{
        f"ceit_{size}": 9536
        + 1025 * w
        + 198 * w
        + 12 * (12 * w**2 + 71 * w)
        + (12 * w**2 + 25 * w)
        + 1002 * w
        + 1000
        for size, w in {"t": 192, "s": 384, "b": 768}.items()
    },
    "cvt-13": 19_997_480,
    "cvt-21": 31_622_696,
    "cvt-w24": 277_196_392,
    "tnt_s_patch16": 23_768_584,
    "tnt_b_patch16": 65_428_680,
    "botnet_t3": 33_659_480,
    "botnet_t4": 54_898_328,
    "botnet_t5": 75_436_952,
}
TINY = {
    "resnet4": {"widths": (8,)},
    "vit_ti_patch16": {"width": 8, "depth": 2, "heads": 2, "patch_size": 4},
    "mixer_s_patch16": {"width": 8, "depth": 2, "patch_size": 4},
    "cait_xxs_24": {"width": 8, "depth": 1, "heads": 2, "patch_size": 4},
    "ceit_t": {"width": 8, "depth": 2, "heads": 2, "patch_size": 1},
    "cvt-13": {"widths": (4, 8), "depths": (1, 1), "stage_heads": (1, 2)},
    "tnt_s_patch16": {"width": 8, "depth": 2, "heads": 2, "inner_width": 8, "patch_size": 8},
    "botnet_t3": {"widths": (8, 16), "depths": (1, 1), "heads": 2},
}
# These act on the last block's patches alone, which the papers' models compute and never read.
UNREAD = {
    "ceit_t": r"blocks\[1\]\.(widen|depthwise|narrow)",
    "cvt-13": r"stages\[1\]\.blocks\[0\]\.projections\[0\]",
}
IMAGE = define.random(8, 12, 2)


def tiny(name, shape=IMAGE.shape, **options):
    return define.build(create_backbone, name, shape, key=KEY, **TINY[name] | options)


def assert_features(backbone, state, expected, image=IMAGE):
    np.testing.assert_allclose(define.run(backbone, image, state)[0], expected, 1e-3, 1e-4)


@pytest.mark.parametrize("name", COUNTS)
def test_a_named_size_has_its_parameters(name):
    build = eqx.nn.make_with_state(create_model)
    model, _ = eqx.filter_eval_shape(build, name, (224, 224, 3), 1000, key=KEY)
    assert models.count_parameters(model) == COUNTS[name]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_resnet_is_its_definition(version, bottleneck):
    options = {"depths": (1, 1), "widths": (8, 16), "version": version, "bottleneck": bottleneck}
    image = define.random(16, 24, 2)
    net, state = define.build(ResNet, image.shape, key=KEY, **options)

    def conv(layer, x, stride):
        size = len(layer.weight)
        return define.conv(layer, x, stride, ((size - stride) // 2, (size - stride + 1) // 2))

    def normed(layer, x, stride):
        y = define.conv(layer.conv, x, stride, (0, 0)) if len(layer.conv.weight) == 1 else None
        return define.batch_norm(layer.norm, conv(layer.conv, x, stride) if y is None else y, state)

    def activate(norm, x):
        return define.relu(define.batch_norm(norm, x, state))

    x = conv(net.stem, image, 2)
    x = activate(net.norm, x) if version == 1 else x
    x = define.windows(x, 3, 2, 0, 1, fill=-np.inf).max((3, 4))
    for stride, (block,) in enumerate(net.stages, 1):
        strides, y = [1, stride, 1] if bottleneck else [stride, 1], x
        if version == 1:
            for number, layer in enumerate(block.layers):
                y = normed(layer, define.relu(y) if number else y, strides[number])
            x = define.relu(y + (x if stride == 1 else normed(block.shortcut, x, 2)))
        else:
            for norm, layer, own in zip(block.norms, block.convs, strides, strict=True):
                y = conv(layer, activate(norm, y), own)
            x = y + (
                x if stride == 1 else define.conv(block.shortcut, activate(block.norms[0], x), 2)
            )
    assert_features(net, state, (x if version == 1 else activate(net.norm, x)).mean((0, 1)), image)


def test_a_vit_is_its_definition():
    net, state = tiny("vit_ti_patch16")
    x = np.concatenate([net.class_token, define.embed(net.patches, IMAGE, 4)]) + net.positions
    for block in net.blocks:
        x = define.block(block, np.array(x), heads=2)
    assert_features(net, state, define.layer_norm(net.norm, x[0]))


def test_a_mixer_is_its_definition():
    net, state = tiny("mixer_s_patch16")
    x = define.embed(net.patches, IMAGE, 4)
    for block in net.blocks:
        x = x + define.mlp(block.token_mlp, define.layer_norm(block.token_norm, x).T).T
        x = x + define.mlp(block.channel_mlp, define.layer_norm(block.channel_norm, x))
    assert_features(net, state, define.layer_norm(net.norm, x).mean(0))


def test_cait_has_talking_heads_layer_scale_and_class_attention():
    net, state = tiny("cait_xxs_24")
    x, token = define.embed(net.patches, IMAGE, 4) + np.array(net.positions), net.class_token
    x = define.block(net.blocks[0], x, heads=2, talking=True, scaled=True)
    for block in net.class_blocks:
        token = define.block(block, np.vstack([token, x]), heads=2, rows=slice(1), scaled=True)
    assert_features(net, state, define.layer_norm(net.norm, token[0]))


def test_ceit_has_convolutional_mlps_and_attends_across_layers():
    net, state = tiny("ceit_t")

    def normed(layer, x, **options):
        return define.batch_norm(layer.norm, define.conv(layer.conv, x, **options), state)

    x = define.windows(normed(net.stem, IMAGE, stride=2), 3, 2, 1, 1, fill=-np.inf).max((3, 4))
    x, tokens = (
        np.vstack([net.class_token, define.embed(net.patches, x, 1)]) + np.array(net.positions),
        [],
    )
    for block in net.blocks:
        x = x + define.attention(
            block.attention, *[define.layer_norm(block.attention_norm, x)] * 3, 2
        )
        y = define.layer_norm(block.mlp_norm, x)
        z = define.gelu(normed(block.widen, y[1:].reshape(2, 3, 8)))
        z = normed(block.narrow, define.gelu(normed(block.depthwise, z, depthwise=True)))
        x = x + np.vstack([y[:1], z.reshape(6, 8)])
        tokens.append(x[0])
    (last,) = define.block(
        net.layer_block, tokens + np.array(net.layer_positions), 2, rows=slice(1, 2)
    )
    assert_features(net, state, define.layer_norm(net.norm, last))


def test_cvt_has_convolutional_projections():
    x = image = define.random(16, 24, 2)
    net, state = tiny("cvt-13")
    for stage, (stride, pad), heads in zip(net.stages, [(4, 2), (2, 1)], (1, 2), strict=True):
        grid = define.layer_norm(stage.norm, define.conv(stage.conv, x, stride, (pad, pad)))
        (own,), width = stage.blocks, grid.shape[-1]
        x = np.vstack([*[net.class_token] * (heads - 1), grid.reshape(-1, width)])
        token, patches = np.split(define.layer_norm(own.block.attention_norm, x), [heads - 1])
        inputs = []
        for layer, every in zip(own.projections, (1, 2, 2), strict=True):
            y = define.conv(layer.conv, patches.reshape(grid.shape), every, depthwise=True)
            inputs.append(np.vstack([token, *define.batch_norm(layer.norm, y, state)]))
        x = x + define.attention(own.block.attention, *inputs, heads, scale=width**-0.5)
        x = x + define.mlp(own.block.mlp, define.layer_norm(own.block.mlp_norm, x))
        x = x.reshape(grid.shape) if heads == 1 else x[0]
    assert_features(net, state, define.layer_norm(net.norm, x), image)


def test_tnt_has_an_inner_transformer_that_feeds_the_outer():
    image = define.random(16, 24, 2)
    net, state = tiny("tnt_s_patch16", image.shape)

    def summarize(summary, inner):
        flat = define.layer_norm(summary.inner_norm, np.reshape(inner, (6, -1)))
        return define.layer_norm(summary.outer_norm, define.dense(summary.dense, flat))

    inner = [define.conv(net.pixels, patch, 4).reshape(4, 8) for patch in define.patches(image, 8)]
    inner = inner + np.array(net.inner_positions)
    x = np.vstack([net.class_token, summarize(net.summary, inner)]) + np.array(net.positions)
    for inner_block, summary, outer_block in net.layers:
        inner = [define.block(inner_block, tokens, heads=4) for tokens in inner]
        x = define.block(outer_block, x + np.vstack([np.zeros(8), summarize(summary, inner)]), 2)
    assert_features(net, state, define.layer_norm(net.norm, x[0]), image)


def test_botnet_has_relative_positions_and_gates():
    net, state = tiny("botnet_t3")

    def silu(x):
        return x / (1 + np.exp(-x))

    def normed(layer, x, *options):
        return define.batch_norm(layer.norm, define.conv(layer.conv, x, *options), state)

    def attend(layer, x):
        q, k, v = define.dense(layer.projection, x).reshape(6, 3, 2, 2).swapaxes(0, 1)
        places = np.indices((2, 3)).reshape(2, -1).T
        down, across = np.moveaxis(places - places[:, None] + [1, 2], -1, 0)
        relative = np.array(layer.row_keys)[down] + np.array(layer.column_keys)[across]
        logits = np.einsum("qhd,qkhd->qkh", q, k + relative[:, :, None]) / 2**0.5
        y = np.einsum("qkh,khd->qhd", define.softmax(logits, 1), v)
        return define.batch_norm(layer.norm, y.reshape(x.shape), state)

    x = silu(normed(net.stem, IMAGE, 2, (2, 3)))
    x = define.windows(x, 3, 2, 0, 1, fill=-np.inf).max((3, 4))
    for block, middle in zip(net.blocks, (normed, attend), strict=True):
        first, second, third = block.layers
        y = normed(third, silu(middle(second, silu(normed(first, x)))))
        gate = define.dense(
            block.gate.excite, silu(define.dense(block.gate.squeeze, y.mean((0, 1))))
        )
        x = silu(y / (1 + np.exp(-gate)) + (normed(block.shortcut, x) if block.shortcut else x))
    assert_features(net, state, x.mean((0, 1)))


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("shape", [(1, 1, 1), (13, 30, 5)])
def test_any_image_shape_works(name, shape):
    def logits(image):
        model, state = eqx.nn.make_with_state(create_model)(name, shape, 7, key=KEY, **TINY[name])
        return eqx.nn.inference_mode(model)(image, state)[0]

    assert jax.eval_shape(logits, jax.ShapeDtypeStruct(shape, "f4")).shape == (7,)


@pytest.mark.parametrize("name", TINY)
def test_every_parameter_learns_in_bf16_and_is_saved(name, tmp_path):
    @et.per_example
    def loss_fn(model, example, key, state, *, context):
        logits, state = model(context.cast(example["image"]), state, key=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, example["label"]), {}, state

    def build():
        return Classifier(create_backbone(name, (16, 32, 2), key=KEY, **TINY[name]), 4, key=KEY)

    model, model_state = like = define.build(build)
    batch = {"image": define.random(4, 16, 32, 2), "label": np.arange(4)}
    # The step warns, and so fails here, if no product runs in half precision.
    step = models.one_device(loss_fn, optax.adam(0.02), precision="bf16")
    state = step.init(model, key=KEY, model_state=model_state)
    losses = []
    for _ in range(100):
        state, metrics = step(state, batch)
        losses.append(metrics["loss"].item())
    assert np.median(losses[-9:]) < math.log(4) / 10
    assert np.isfinite(et.evaluate(step, state, et.Loader(batch, 4))["loss"])
    # Adam's second moment is 0 only where every gradient was.
    squares = jax.tree.leaves_with_path(state.opt_state[0].nu)
    idle = [jax.tree_util.keystr(path) for path, x in squares if not np.any(x)]
    # A softmax ignores what all its logits share, so a key's bias gets only rounding errors.
    idle = [path for path in idle if not path.endswith("key.bias")]
    assert [path for path in idle if not re.search(UNREAD.get(name, "^$"), path)] == []
    et.save_weights(tmp_path / "model.h5", (state.model, state.model_state))
    loaded = et.load_weights(tmp_path / "model.h5", like)
    models.assert_identical(loaded, (state.model, state.model_state))


def test_what_starts_at_zero():
    def start():
        sizes = {"depths": (1,), "widths": (8,)}
        resnet = create_model("resnet50", (8, 8, 1), 3, key=KEY, **sizes)
        vit = create_backbone("vit_ti_patch16", (8, 8, 1), key=KEY, **TINY["vit_ti_patch16"])
        gains = [layer.norm.weight for layer in resnet.backbone.stages[0][0].layers]
        return [jnp.any(x) for x in (*gains, resnet.head.weight, vit.class_token)]

    assert jax.jit(start)() == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet19", {}, "no model 'resnet19'.*resnet18, resnet18_v2.*mixer_l_patch32"),
        ("resnet18", {"heads": 2}, "resnet18 has no option heads"),
        ("vit_ti_patch16", {"heads": 5}, "5 heads cannot share the width 192"),
    ],
)
def test_a_bad_choice_is_named(name, options, message):
    with pytest.raises(et.InputError, match=message):
        eqx.filter_eval_shape(create_backbone, name, (8, 8, 1), key=KEY, **options)


def test_a_transformer_refuses_another_image_size():
    net, state = tiny("vit_ti_patch16")
    with pytest.raises(et.InputError, match="2×3 patches of 4 pixels, but its input is 12×8"):
        define.run(net, IMAGE.swapaxes(0, 1), state)
