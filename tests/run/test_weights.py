import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain._base import trees
from eqtrain.store.weights_hdf5 import FORMAT
from tests import disk, models
from tests.models import KEY, assert_identical


def mixed(seed):
    return {
        "bfloat16": jnp.array(seed + 1 / 3, "bfloat16"),
        "keys": jax.random.split(jax.random.key(seed, impl="rbg")),
        "nested": [np.array([np.nan, -0.0, seed], "f8"), np.int8(seed), jnp.zeros((0, 2))],
        "numbers": (seed, seed / 10, bool(seed)),
        "function": jnp.tanh,
        **{x: np.full(2, seed + len(x)) for x in ("/a", "a//b", "a/./c", "b", "b/c", "c/~/w")},
    }


def test_every_kind_of_leaf_comes_back_bit_for_bit(tmp_path):
    et.save_weights(str(tmp_path / "new" / "a.h5"), mixed(1))
    loaded = et.load_weights(tmp_path / "new" / "a.h5", mixed(0))
    assert_identical(loaded, mixed(1))
    assert (loaded["numbers"], loaded["function"]) == ((1, 0.1, True), jnp.tanh)
    assert loaded["keys"].dtype == mixed(0)["keys"].dtype


def test_a_model_loads_into_its_outline_with_or_without_its_state(tmp_path):
    model, state = models.conv_net()
    _, _, state = eqx.filter_jit(models.conv_loss)(model, models.pictures(), KEY, state)
    et.save_weights(
        tmp_path / "a.h5",
        (eqx.tree_at(lambda m: m.dropout, model, eqx.nn.Dropout(0.9, True)), state),
    )
    outline = eqx.filter_eval_shape(models.conv_net)
    assert_identical(et.load_weights(tmp_path / "a.h5", outline), (model, state))
    assert eqx.tree_equal(et.load_weights(tmp_path / "a.h5", outline[0]), model)
    with h5py.File(tmp_path / "a.h5") as file:
        assert_identical(file["conv.weight"][...], model.conv.weight)


def test_equinox_still_spells_the_markers_that_name_stored_layer_state():
    class Net(eqx.Module):
        norms: dict

        def __init__(self):
            self.norms = {"a": [et.vision.BatchNorm(2)]}

    _, state = eqx.nn.make_with_state(Net)()
    advice = "Equinox has changed its markers. `_layer_path` must give the same paths as before."
    assert list(state.tree_flatten()[1]) == ["Net.norms['a'][0].statistics"], advice
    paths = [path for path, _ in trees.named_arrays(state)]
    assert paths == ["norms.a.0.statistics.mean", "norms.a.0.statistics.variance"], advice


def test_weights_take_the_sharding_of_their_template(tmp_path):
    (sharding,) = et.fsdp(min_size=1).shardings(np.zeros(16))
    et.save_weights(tmp_path / "a.h5", jnp.arange(16.0))
    loaded = et.load_weights(tmp_path / "a.h5", jax.device_put(jnp.zeros(16), sharding))
    assert (loaded.sharding, loaded.tolist()) == (sharding, list(range(16)))


def test_every_mismatch_is_named(tmp_path):
    et.save_weights(tmp_path / "a.h5", {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.ones(1)})
    with pytest.raises(et.InputError) as refusal:
        et.load_weights(
            tmp_path / "a.h5", {"a": jnp.ones(3), "b": jnp.ones(2, int), "d": jnp.ones(1)}
        )
    assert [line.strip() for line in str(refusal.value).splitlines()[1:-1]] == [
        "a: stored float32[2], given float32[3]",
        "b: stored float32[2], given int32[2]",
        "c: stored float32[1], given nothing",
        "d: stored nothing, given float32[1]",
    ]


def test_files_that_are_no_weights_are_refused(tmp_path):
    (tmp_path / "text.h5").write_text("hello")
    h5py.File(tmp_path / "foreign.h5", "w").close()
    with h5py.File(tmp_path / "newer.h5", "w") as file:
        file.attrs["eqtrain_weights"] = FORMAT + 1
    messages = {
        "absent": "There is no",
        "text": "damaged",
        "foreign": "did not write",
        "newer": "Upgrade",
    }
    for name, message in messages.items():
        with pytest.raises(et.InputError, match=message):
            et.load_weights(tmp_path / f"{name}.h5", jnp.ones(1))


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    et.save_weights(tmp_path / "a.h5", np.ones(3))
    with disk.full_beyond(50_000), pytest.raises(et.StorageError, match=r"a\.h5: File too large"):
        et.save_weights(tmp_path / "a.h5", [np.zeros(1000)] * 100)
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]
    assert et.load_weights(tmp_path / "a.h5", np.zeros(3)).tolist() == [1, 1, 1]
