"""Frozen arrays are stored once, have no copy in the EMA, and may have a type of their own."""

import dataclasses
import shutil
from unittest import mock

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.store import checksum, run_weights
from tests import models
from tests.models import KEY
from tests.run import steered

TABLE = np.random.default_rng(0).normal(size=(256, 1024)).astype("f4")  # 1 MiB.
MODEL = {"table": TABLE, "other": TABLE[:8] + 1, "head": np.ones(3, "f4")}


def loss_fn(model, batch, key):
    scale = model["table"][:3, :4].mean(1) + model["other"][0, :3]
    return jnp.mean((batch["x"] @ (model["head"] * scale) - batch["y"]) ** 2)


def make_step(*trainable, layout=None, **options):
    layout = layout or et.data_parallel(1)
    options = {"trainable": trainable, "layout": layout, "ema": 0.5} | options
    return et.make_step(loss_fn, optax.sgd(0.1), **options)


HEAD, MORE = make_step("head"), make_step("head", "other")


def fit(run_dir, config=None, step=HEAD, **options):
    config = {"checkpoint_every": 1, "keep_checkpoints": 2} | (config or {})
    state = step.init(MODEL, key=KEY)
    return steered.fit(run_dir, step=step, state=state, config=config, **options)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def packs(run_dir):
    return sorted(path.name.partition("-")[0] for path in (run_dir / "frozen").iterdir())


def test_they_are_written_once_and_whole_weights_stay_whole(tmp_path):
    result = steered.assert_pauses_change_nothing(tmp_path, fit, [3])
    run_dir = result.run_dir
    assert packs(run_dir) == ["step1"]
    assert size_of(run_dir / "checkpoints/8") < TABLE.nbytes / 100 < size_of(run_dir / "frozen")
    like = make_step("head", layout=et.fsdp(4)).init(MODEL, key=KEY)
    models.assert_identical(et.load_state(run_dir, like), result.state)
    alone = shutil.copy(run_dir / "model.h5", tmp_path / "alone.h5")
    models.assert_identical(et.load_weights(alone, MODEL), result.state.inference_model())
    with h5py.File(alone) as file:
        assert "frozen" not in file.attrs


def negate_table(event):  # This leaves the sum of the table's bits as it was.
    if event.step == 3:
        model = event.state.model | {"table": -event.state.model["table"]}
        event.replace(dataclasses.replace(event.state, model=model))


def test_a_callback_and_a_phase_may_change_what_is_frozen(tmp_path):
    def run(run_dir, config):
        options = {"callbacks": [negate_table], "valid": lambda state: {"loss": state.step}}
        phases = {4: et.Phase(MORE), 6: et.Phase(HEAD)}
        return fit(run_dir, config | {"partial_weights": True}, phases=phases, **options)

    result = steered.assert_pauses_change_nothing(tmp_path, run, [3, 5, 7])
    assert packs(result.run_dir) == ["step1", "step3", "step7"]
    np.testing.assert_array_equal(result.best_state.model["table"], TABLE)
    np.testing.assert_array_equal(result.state.ema_model["table"], -TABLE)
    for which, state in ("last", result.state), ("best", result.best_state):
        loaded = et.load_weights(result.run_dir, MODEL, which=which)
        models.assert_identical(loaded, state.inference_model())


def test_a_pack_that_nothing_needs_is_removed(tmp_path):
    def change_all(event):
        model = jax.tree.map(lambda x: x[::-1], event.state.model)
        event.replace(dataclasses.replace(event.state, model=model))

    result = fit(tmp_path, callbacks=[et.every(3, change_all)], valid=None)
    assert packs(tmp_path) == ["step6"]
    models.assert_identical(et.load_state(tmp_path, result.state), result.state)


def test_partial_weights_need_their_run_folder(tmp_path):
    result = fit(tmp_path / "run", {"partial_weights": True}, steps=2)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert (moved / "model.h5").stat().st_size < TABLE.nbytes / 100
    expected = result.state.inference_model()
    models.assert_identical(et.load_weights(moved / "model.h5", MODEL), expected)
    alone = shutil.copy(moved / "model.h5", tmp_path / "alone.h5")
    models.assert_identical(et.load_weights(alone, MODEL, only=["head"]), expected)
    with pytest.raises(et.InputError, match="partial_weights, and lacks"):
        et.load_weights(alone, MODEL)


def flip_a_bit(run_dir):
    largest = max(
        max(run_dir.glob("frozen/*")).glob("**/d/*"), key=lambda path: path.stat().st_size
    )
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)


def remove_packs(run_dir):
    shutil.rmtree(run_dir / "frozen")


@pytest.mark.parametrize("harm", [flip_a_bit, remove_packs])
@pytest.mark.parametrize("copy", ["given", "donated", "weights", "live"])
def test_a_pack_is_written_again_from_any_sound_copy(tmp_path, harm, copy):
    step = make_step("head", donate=True) if copy == "donated" else HEAD
    config = {"partial_weights": copy != "weights"}
    # Then only the weights files have the table that the run goes on with.
    own = [negate_table] if copy == "weights" else []
    expected = fit(None, step=step, callbacks=own).state
    fit(tmp_path, config | {"stop_at": 4}, step=step, callbacks=own)
    if copy == "live":
        own = [lambda event: event.step == 5 and harm(tmp_path)]
    else:
        harm(tmp_path)
    with pytest.warns(et.EqtrainWarning, match="damaged or missing, and is written again"):
        models.assert_identical(fit(tmp_path, config, step=step, callbacks=own).state, expected)
    for file in tmp_path.glob("*.h5"):
        file.unlink()
    like = jax.eval_shape(lambda: expected)
    models.assert_identical(et.load_state(tmp_path, like), expected)


@pytest.mark.parametrize(("harm", "cause"), [(flip_a_bit, "is damaged"), (remove_packs, "frozen")])
def test_without_a_sound_copy_the_pack_is_named(tmp_path, harm, cause):
    fit(tmp_path, {"partial_weights": True}, steps=4, callbacks=[negate_table], valid=None)
    harm(tmp_path)
    for read in (lambda: fit(tmp_path, valid=None), lambda: et.load_weights(tmp_path, MODEL)):
        with pytest.raises(et.EqtrainError, match=cause):
            read()


def test_a_save_reads_no_old_record_and_the_best_weights_take_no_room_twice(tmp_path, monkeypatch):
    read = mock.Mock(wraps=run_weights.read_record)
    monkeypatch.setattr(run_weights, "read_record", read)
    fit(tmp_path, {"keep_checkpoints": 99}, valid=lambda state: {"loss": -state.step})
    assert read.call_count <= 2 * 8
    assert (tmp_path / "best.h5").samefile(tmp_path / "model.h5")


def test_a_run_shares_them_even_if_its_first_state_does_not():
    state = jax.tree.map(jnp.copy, HEAD.init(MODEL, key=KEY))
    trained = steered.fit(step=HEAD, state=state, steps=1).state
    assert trained.ema_model["table"] is trained.model["table"]


@pytest.mark.parametrize("dtype", ["f4", "bfloat16", "i1", "?", "c8"])
def test_a_digest_depends_on_the_order_of_the_values_but_not_on_the_layout(dtype, monkeypatch):
    array = jnp.asarray((TABLE[:8, :8] > 0).astype(jnp.dtype(dtype)))
    on_host = checksum.digests([array, array.T, array[::-1], array[0, 0]])
    assert len(set(on_host)) == 4
    monkeypatch.setattr(checksum, "_LARGEST_ON_HOST", 0)
    sharded = jax.device_put(array, et.data_parallel(4).batch_sharding)
    assert checksum.digests([sharded, array[0, 0]]) == on_host[::3]


@pytest.mark.parametrize("donate", [False, True])
def test_the_ema_is_a_whole_model_without_a_copy_of_them(donate):
    step, batch = make_step("head", donate=donate), models.points(8)
    state, _ = step(step.init(MODEL, key=KEY), batch)
    assert state.ema_model["table"] is state.model["table"]
    np.testing.assert_allclose(state.ema_model["head"], (1 + state.model["head"]) / 2, 1e-6)
    assert et.plan(step, lambda key: MODEL, batch).memory["ema"] == 12
    assert step.lower(state, batch).compile().memory_analysis().argument_size_in_bytes < (
        1.1 * TABLE.nbytes
    )


def test_an_ema_that_was_set_to_the_model_or_belongs_to_another_step_is_still_used():
    batch = models.points(8)
    state = HEAD.init(MODEL, key=KEY)
    reset, _ = HEAD(dataclasses.replace(state, ema_model=state.model), batch)
    models.assert_identical(reset, HEAD(state, batch)[0])
    trained, _ = MORE(MORE.init(MODEL, key=KEY), batch)
    assert et.evaluate(HEAD, trained, [batch]) == et.evaluate(MORE, trained, [batch])


class Rotary(eqx.Module):
    base: eqx.nn.Linear
    head: eqx.nn.Linear
    inv_freq: jax.Array


@pytest.mark.parametrize(
    ("precision", "stored", "used"),
    [
        ("bf16", "f32 f32 f32", "bf16 bf16 bf16"),
        (et.Precision(compute="bf16", frozen="keep"), "f16 f32 f32", "f16 bf16 f32"),
        ("c=bf16,f=bf16", "bf16 f32 bf16", "bf16 bf16 bf16"),
        (et.Precision(frozen=jnp.bfloat16), "bf16 f32 bf16", "f32 f32 f32"),
        (
            et.Precision(compute="bf16", frozen="bf16", overrides={"inv_freq": "f32"}),
            "bf16 f32 f32",
            "bf16 bf16 f32",
        ),
    ],
)
def test_their_types(precision, stored, used):
    def types(model):
        arrays = model.base.weight, model.head.weight, model.inv_freq
        return " ".join(x.dtype.name.replace("float", "f") for x in arrays)

    def loss_fn(model, batch, key, *, context):
        seen.extend([types(model), types(context.ema_model)])
        return jax.vmap(model.head)(context.cast(batch["x"])).sum()

    seen, base = [], jax.tree.map(lambda x: x.astype("f2"), models.linear())
    step = models.one_device(loss_fn, trainable=["head"], precision=precision, ema=0.5)
    state = step.init(Rotary(base, models.linear(), jnp.ones(2)), key=KEY)
    step.lower(state, models.points(8))
    et.evaluate(step, state, [models.points(8)])
    assert (types(state.model), set(seen)) == (stored, {used})
    unfrozen = models.one_device(loss_fn, precision=precision).adopt(state)
    assert types(unfrozen.model) == "f32 f32 f32"
