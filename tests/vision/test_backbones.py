import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.vision import Classifier, ResNet, create_backbone, create_model
from tests import models
from tests.models import KEY
from tests.vision import definitions as define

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
}
TINY = {
    "resnet4": {"widths": (8,)},
    "vit_ti_patch16": {"width": 8, "depth": 2, "heads": 2, "patch_size": 4},
    "mixer_s_patch16": {"width": 8, "depth": 2, "patch_size": 4},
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
    for _ in range(80):
        state, metrics = step(state, batch)
    assert metrics["loss"] < math.log(4) / 10
    assert np.isfinite(et.evaluate(step, state, et.Loader(batch, 4))["loss"])
    # Adam's second moment is 0 only where every gradient was.
    squares = jax.tree.leaves_with_path(state.opt_state[0].nu)
    assert [jax.tree_util.keystr(path) for path, x in squares if not np.any(x)] == []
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
