import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import eqtrain as et
from eqtrain import vision
from tests.export.models import randomized

KERNEL = np.random.default_rng(0).normal(size=(3, 3, 4, 4)).astype("f4")


def draw(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f4")


def assert_same_in_onnx(path, fn, batch, atol=1e-5):
    """Exports for one example, and runs on all of `batch` and on one."""
    et.export(path, fn, batch[:1])
    session = onnxruntime.InferenceSession(path)
    expected = jax.tree.leaves(jax.jit(fn)(batch))
    for found, wanted in zip(session.run(None, {"input": batch}), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, atol=atol, rtol=1e-5)
    session.run(None, {"input": batch[:1]})


def convolve(x, kernel=KERNEL, strides=(1, 1), padding="VALID", **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x[None], kernel, strides, padding, dimension_numbers=numbers, **options
    )


def recur(x, reverse):
    def step(carry, row):
        return jnp.tanh(carry @ KERNEL[0, 0] + row), carry.sum()

    return jax.lax.scan(step, jnp.zeros_like(x[0]), x, reverse=reverse)


OF_AN_EXAMPLE = {
    "activations": lambda x: [
        *(f(x) for f in (jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jax.nn.softmax)),
        jax.nn.gelu(x, approximate=False),
        jax.nn.log_softmax(x, 0),
    ],
    "arithmetic": lambda x: [
        *(f(x) for f in (jnp.sin, jnp.cos, jnp.sign, jnp.floor, jnp.ceil, jnp.square)),
        abs(x) ** 1.5 - x**3 + jax.lax.rsqrt(1 + x**2),
        jax.lax.clamp(-0.5, x, 0.25),
        jnp.rint(jnp.floor(8 * x) / 2).clip(0, 255).astype("u1"),
    ],
    "logic": lambda x: [
        (x > 0) & ~(x >= 1) | (x < -1) ^ (x <= 0),
        jnp.where(x != x[:1], x > 0, x == 1),
        (9 * x).astype("i4") & 5,
    ],
    "reductions": lambda x: [x.min(0), x.prod(2), x.var((0, 2)), x.argmax(1), x.argmin()],
    "moves": lambda x: [
        x[1:6:2, ::-1, 2],
        jnp.pad(x, ((1, 2), (0, 0), (3, 0)), constant_values=7),
        jax.lax.pad(x, 1.0, ((-1, 2, 0), (0, -2, 0), (0, 0, 0))),
        jnp.stack(jnp.split(x, 2, 2), 1),
        jnp.unstack(x, axis=2)[3],
        jnp.concatenate([KERNEL[0], x[:2, :4]]),
        jax.lax.reshape(x, (4, 42), (2, 0, 1)),
        x[:, np.array([[4, 0], [1, 1]])],
        jnp.asarray(KERNEL)[(3 * x[0]).astype("i4")],
        jnp.asarray(KERNEL)[:, :, (x[0, 0] > 0).astype("i4")],
        x.at[2:5, 1].add(x[:3, 0]),
        KERNEL,
    ],
    "products": lambda x: [
        x @ KERNEL[0, 0, 0],
        jnp.einsum("abc,dbc->da", x, x),
        jnp.einsum("abc,adc->cdba", x, x),
        jnp.einsum("ijcd,abc->bjdia", KERNEL, x),
        x[0, 0] @ x[1, 1],
    ],
    "convolutions": lambda x: [
        convolve(x, strides=(2, 1), padding=((0, 1), (2, 1)), rhs_dilation=(1, 2)),
        convolve(x, KERNEL[:, :2, :2], feature_group_count=2),
        convolve(x, padding=((0, 1), (2, 3)), lhs_dilation=(2, 3), rhs_dilation=(2, 1)),
        *(vision.conv_transpose(x, jnp.array(KERNEL[..., :3]), stride) for stride in (1, 2, 4)),
    ],
    "pools": lambda x: [
        eqx.nn.MaxPool2d(3, 2, padding=1)(x),
        eqx.nn.AvgPool2d((2, 3), 1, padding=((0, 1), (1, 1)))(x),
        jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (3, 2, 1), (2, 2, 1), "SAME"),
    ],
    "loops": lambda x: [
        recur(x, reverse=False),
        recur(x, reverse=True),
        jax.lax.map(jax.checkpoint(jnp.sin), x),
        jax.lax.cond(KERNEL.sum() > 0, jnp.sin, jnp.cos, x),
    ],
}


@pytest.mark.parametrize("name", OF_AN_EXAMPLE)
def test_operations_compute_what_jax_does(tmp_path, name):
    assert_same_in_onnx(tmp_path / "a.onnx", jax.vmap(OF_AN_EXAMPLE[name]), draw(3, 7, 6, 4))


def test_operations_across_the_batch_know_its_size(tmp_path):
    def fn(x):
        clamped = jax.lax.dynamic_slice_in_dim(x, 9, 2, axis=1)
        return (
            clamped,
            x - x.mean(0)[None],
            x @ x.T,
            jnp.concatenate([x, x]).ravel(),
            x[0],
            jnp.flip(x, 0),
        )

    assert_same_in_onnx(tmp_path / "a.onnx", fn, draw(5, 4))


@pytest.mark.slow
def test_equinoxs_own_layers_are_written(tmp_path):
    key = jax.random.key(0)
    conv, mlp = eqx.nn.Conv2d(2, 4, 3, key=key), eqx.nn.MLP(4, 4, 8, 1, key=key)
    attention, norm = eqx.nn.MultiheadAttention(2, 4, key=key), eqx.nn.GroupNorm(2, 4)

    def fn(image):
        tokens = jax.vmap(mlp)(norm(conv(image)).reshape(4, -1).T)
        return attention(tokens, tokens, tokens, jnp.tril(jnp.ones((4, 4), bool)))

    assert_same_in_onnx(tmp_path / "a.onnx", jax.vmap(fn), draw(3, 2, 4, 4))


def test_long_attention_is_written(tmp_path):
    fn = jax.vmap(lambda x: et.ops.attention(x, x, x, causal=True))
    assert_same_in_onnx(tmp_path / "a.onnx", fn, draw(2, 300, 2, 4))


TRANSFORMER = {"width": 16, "depth": 2, "heads": 2, "patch_size": 4}
BACKBONES = {
    "resnet6": {},
    "resnet50_v2": {"depths": (1, 1), "widths": (8, 16), "stem_stride": 2},
    "vit_ti_patch16": TRANSFORMER,
    "mixer_s_patch16": {"width": 16, "depth": 1, "patch_size": 4},
    "cait_xxs_24": TRANSFORMER,
    "ceit_t": TRANSFORMER | {"patch_size": 2},
    "cvt-13": {"widths": (8, 8, 16), "depths": (1, 1, 1), "stage_heads": (1, 2, 2)},
    "tnt_s_patch16": TRANSFORMER | {"inner_width": 8, "patch_size": 8, "depth": 1},
    "botnet_t3": {"depths": (1, 1), "widths": (16, 32), "heads": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_every_family_of_backbones_is_written(tmp_path, name):
    model, state = randomized(name, (18, 16, 3), **BACKBONES[name])
    fn = jax.vmap(lambda image: model(image, state)[0])
    assert_same_in_onnx(tmp_path / "a.onnx", fn, draw(3, 18, 16, 3), atol=1e-4)


def test_trees_are_named_by_their_paths_and_metadata_travels_inside(tmp_path):
    batch = {"x": draw(3, 2), "more": {"n": np.arange(3)}}
    settings = dict(jax.config.values)
    et.export(
        tmp_path / "a.onnx",
        lambda batch: {"x": 2 * batch["x"], "next": batch["more"]["n"] + 1},
        batch,
        metadata={"classes": np.array(["007", "blå"])},
    )
    assert dict(jax.config.values) == settings
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert [x.shape for x in session.get_inputs()] == [["batch"], ["batch", 2]]
    feed = {"x": batch["x"], "more.n": np.arange(3, dtype="i4")}
    doubled, following = session.run(["output.x", "next"], feed)
    assert (doubled == 2 * batch["x"]).all() and following.tolist() == [1, 2, 3]
    inside = session.get_modelmeta().custom_metadata_map["eqtrain"]
    assert json.loads(inside) == {"classes": ["007", "blå"]}


@pytest.mark.parametrize(
    ("fn", "culprit"),
    [
        (jnp.sort, "uses sort"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "in bfloat16"),
        (lambda x: jax.lax.map(jnp.sin, x), "scan for batch iterations"),
        (lambda x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "cond on a value"),
        (lambda x: jnp.take(x, x[0].astype("i4"), axis=1), "gather for more than"),
        (lambda x: (jax.debug.print("hello"), x)[1], "uses debug_"),
    ],
)
def test_what_onnx_cannot_say_is_refused_by_name(tmp_path, fn, culprit):
    with pytest.raises(et.InputError, match=f"{culprit}.*jaxexport"):
        et.export(tmp_path / "a.onnx", fn, draw(2, 3), metadata={})
    assert not list(tmp_path.iterdir())


def test_an_array_without_elements_keeps_its_shape(tmp_path):
    def fn(x):
        return x[:, :0].reshape(x.shape[0], 6, 0)

    assert_same_in_onnx(tmp_path / "a.onnx", fn, draw(5, 4, 6))


@pytest.mark.parametrize(
    "make", [lambda: jnp.ones(2, "bfloat16"), lambda: jax.random.split(jax.random.key(0))]
)
def test_an_input_of_a_type_that_onnx_lacks_is_refused(tmp_path, make):
    with pytest.raises(et.InputError, match=r"an input or an output in (bfloat16|key)"):
        et.export(tmp_path / "a.onnx", lambda batch: 2 * batch[0], (draw(2), make()))
