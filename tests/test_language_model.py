import dataclasses

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import eqtrain as et
from examples import language_model as lm
from tests import models
from tests.models import KEY

pytestmark = pytest.mark.slow


def lm_config(flags):
    tiny = "--width 16 --depth 1 --heads 2 --length 16 --steps 120 --log-every 2 --quiet"
    return et.parse_config(lm.Config, [*tiny.split(), *map(str, flags)])


def losses(result):
    return np.genfromtxt(result.run_dir / "train.csv", delimiter=",", names=True)["loss"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(lm.read_text(None)[:30_000])
    return path


@pytest.fixture(scope="module")
def on_one_device(text, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one")
    return lm.train(lm_config(["--text", text, "--run-dir", run_dir, "--devices", 1]))


@pytest.fixture(scope="module")
def on_a_mesh(text, tmp_path_factory):
    flags = ["--model-axis-size", 2, "--accumulate", 2, "--stop-at", 20]
    return lm.train(lm_config(["--text", text, "--run-dir", tmp_path_factory.mktemp("8"), *flags]))


def test_a_mesh_with_accumulation_gives_the_losses_of_one_device(on_one_device, on_a_mesh):
    np.testing.assert_allclose(losses(on_a_mesh), losses(on_one_device)[:10], rtol=1e-5)


def test_a_mesh_splits_the_weights(on_a_mesh):
    (block,) = on_a_mesh.state.model.blocks
    for layer, shape in [
        (block.attention.query_proj, (8, 16)),
        (block.attention.output_proj, (16, 8)),
        (block.up, (32, 16)),
        (block.down, (16, 32)),
    ]:
        assert [shard.data.shape for shard in layer.weight.addressable_shards] == [shape] * 8


def test_the_language_model_beats_the_frequencies_of_bytes(on_one_device, text):
    _, counts = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_counts=True)
    entropy = -np.sum(counts / counts.sum() * np.log2(counts / counts.sum()))
    assert on_one_device.valid["bits_per_byte"] < entropy - 0.4
    assert on_one_device.valid["bits_per_byte"] == pytest.approx(
        on_one_device.valid["loss"] / np.log(2)
    )


def test_the_language_model_is_causal(on_one_device):
    model = eqx.filter_jit(on_one_device.state.model)
    with jax.set_mesh(on_one_device.state.step.sharding.mesh):
        one, other = (
            np.asarray(model(np.array(list(line), np.int32)))
            for line in [b"the first object", b"the firm objects"]
        )
    np.testing.assert_array_equal(one[:7], other[:7])
    assert (one[7:] != other[7:]).any(-1).all()


def test_the_loss_ignores_padding(on_one_device):
    loss_fn = eqx.filter_jit(lm.loss_fn)
    tight, padded = (lm.encode(b"a line\nand more", length) for length in [9, 16])
    for name in ["inputs", "targets"]:
        padded[name] = np.where(padded["mask"], padded[name], ord("x"))
    model = on_one_device.state.model
    with jax.set_mesh(model.head.weight.sharding.mesh):
        (a, _), (b, _) = (loss_fn(model, rows, KEY) for rows in [tight, padded])
    assert a.count == b.count == len(b"a line\nand more\n")
    assert float(a.total) == pytest.approx(float(b.total), rel=1e-5)


def plain_step(layout, optimizer, model):
    """A step on the same mesh that uses nothing of eqtrain's, and the shardings of its state."""
    params, rest = eqx.partition(model, lambda x: hasattr(x, "shape"))
    state = params, jax.eval_shape(optimizer.init, params)
    of_params = jax.tree.structure(params).unflatten(layout.shardings(params))
    of_optimizer = optax.tree_map_params(
        optimizer,
        lambda _, x: x,
        state[1],
        of_params,
        transform_non_params=lambda _: layout.replicated,
    )
    shardings = of_params, of_optimizer

    def loss(params, batch):
        logits = jax.vmap(eqx.combine(params, rest))(batch["inputs"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return losses.sum(where=batch["mask"]) / batch["mask"].sum()

    def step(state, batch):
        # Virtual devices cannot be set as the mesh, but their axes can.
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            value, grads = jax.value_and_grad(loss)(state[0], batch)
            updates, opt_state = optimizer.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), opt_state), value

    options = {"in_shardings": (shardings, layout.batch_sharding), "donate_argnums": 0}
    return jax.jit(step, out_shardings=(shardings, layout.replicated), **options), state


def test_the_step_equals_a_plain_jit_on_eight_devices():
    config, adam = lm_config(["--model-axis-size", 2]), optax.adam(0.01)
    layout, model = config.make_layout(explicit=True), lm.Transformer(config, KEY)
    loader = et.Loader(lm.encode(lm.read_text(None)[:9000], config.length), 8)
    step = et.make_step(lm.loss_fn, adam, layout=layout)
    state, (plain, _) = step.init(model, key=KEY), plain_step(layout, adam, model)
    params = jax.device_get(eqx.filter(model, eqx.is_array))
    expected = params, jax.device_get(adam.init(params))
    for n in range(3):
        state, metrics = step(state, loader.batch(n))
        expected, loss = plain(expected, loader.batch(n))
        assert metrics["loss"] == pytest.approx(float(loss), 1e-5)
    models.assert_close(state.model, expected[0], 1e-4)


def test_each_byte_of_each_distinct_line_is_predicted_once():
    rows = lm.encode("a long líne\r\n\nabc\nabc\nabcd".encode(), length=4)
    assert bytes(rows["targets"][rows["mask"]].tolist()) == "a long líne\nabc\nabcd\n".encode()
    assert bytes(rows["inputs"][rows["mask"]].tolist()) == "\na long líne\nabc\nabcd".encode()


def test_stored_weights_sample_the_likeliest_bytes_when_cold(on_one_device):
    config = lm.Config.of_run(on_one_device.run_dir)
    like = eqx.filter_eval_shape(lm.Transformer, config, KEY)
    model = et.load_weights(on_one_device.run_dir, like=like)
    with jax.set_mesh(on_one_device.state.step.sharding.mesh):
        drawn = np.asarray(lm.sample(model, config.length, KEY, temperature=1e-6))
        logits = eqx.filter_jit(on_one_device.state.model)(np.array([10, *drawn[:-1]], np.int32))
    np.testing.assert_array_equal(drawn, np.argmax(logits, -1))


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read .*book.txt"), (b"", "too short"), (b"again\n" * 1000, "too short")],
    ids=["missing", "empty", "one line repeated"],
)
def test_unusable_text_is_refused(tmp_path, content, message):
    path = tmp_path / "book.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(et.InputError, match=message):
        lm.train(lm_config(["--text", path, "--run-dir", tmp_path / "run"]))


@pytest.mark.parametrize("heads", [0, 3, 16])
def test_heads_must_fit_the_width(heads):
    with pytest.raises(et.InputError, match="--heads"):
        dataclasses.replace(lm_config([]), heads=heads)
