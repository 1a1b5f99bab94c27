"""A batch arrives on the devices with the values that it was given, or a warning says why not."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.data.loader import evaluation_batches
from eqtrain.sharding import narrow
from eqtrain.step.rows import Rows

IDS = 1_700_000_000_000 + np.arange(16)


def layout_of(devices):
    return et.data_parallel(jax.devices()[:devices])


def placed(data, layout):
    return [Rows().place(data, layout) for _ in range(3)]


def streamed(data, layout, workers=0):
    with contextlib.closing(et.Loader(data, 8, workers=workers).stream(layout)) as batches:
        return [next(batches) for _ in range(3)]


def threaded(data, layout):
    return streamed(data, layout, workers=3)


def evaluated(data, layout):
    return [batch for *_, batch in evaluation_batches(et.Loader(data, 8, workers=2), layout)]


WAYS = pytest.mark.parametrize("way", [placed, streamed, threaded, evaluated])


@WAYS
@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(
    "value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(-1e39)], ids=str
)
def test_a_value_that_does_not_fit_32_bits_is_named(way, devices, value):
    column = np.zeros(16, value.dtype)
    column[:] = value
    batch, *_ = way({"label": np.arange(16), "meta": {"id": column}}, layout_of(devices))
    ((_, message),) = narrow.lost_values(batch)
    assert message.startswith(f"batch.meta.id has {value.dtype} values")
    assert f"{value} would be read as" in message and "JAX_ENABLE_X64=1" in message


def test_values_that_fit_arrive_as_jax_would_put_them_there():
    batch = (
        np.array([-(2**31), 2**31 - 1, 0, 1]),
        np.array([2**32 - 1, 2**31, 0, 1], np.uint64),
        np.array([np.inf, np.nan, 3.4e38, 1e-60]),
        np.array([0.1, 1 / 3, 1j, 2**24 + 1]),
    )
    with np.errstate(all="raise"):
        found = Rows().place(batch, layout_of(1))
    for ours, theirs in zip(found, jax.device_put(batch), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@WAYS
def test_64_bits_are_kept_where_they_are_enabled(way):
    with jax.enable_x64():
        for batch in way(IDS, layout_of(1)):
            assert batch.dtype == np.int64 and np.isin(batch, IDS).all()


@pytest.mark.parametrize("devices", [1, 4])
def test_a_value_that_does_not_fit_is_refused_only_where_it_is_read(devices):
    data = {"x": np.ones(16), "id": IDS}

    def ways(name):
        def loss_fn(w, batch, key):
            return ((w - batch[name]) ** 2).mean()

        step = et.make_step(loss_fn, optax.sgd(0.5), layout=layout_of(devices), accumulate=2)
        state, loader = step.init(jnp.zeros(()), key=jax.random.key(0)), et.Loader(data, 8)
        yield lambda: step(state, data)[0].model
        yield lambda: -step.gradients(state, data) / 2
        yield lambda: et.evaluate(step, state, et.Loader(data, 7))["loss"]
        yield lambda: et.fit(step, state, loader, et.FitConfig(2, fuse=2, quiet=True)).state.model

    assert [take() for take in ways("x")] == [1] * 4
    for take in ways("id"):
        with pytest.raises(et.InputError, match=r"batch\.id has int64.*subtract an offset"):
            take()


def aligned(shape):
    """An array that starts at a multiple of 64 bytes, whose memory a CPU device would share."""
    raw = np.zeros(np.prod(shape) + 16, np.float32)
    return raw[-raw.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


class Tensor:
    """Like PyTorch's, it gives NumPy its own memory, and takes no `copy` argument."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None):
        return self.array


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("wrap", [np.asarray, read_only, Tensor, lambda array: array[:, ::2]])
@pytest.mark.parametrize("beside", [None, jnp.zeros], ids=["alone", "beside a JAX array"])
def test_a_placed_batch_does_not_change_with_its_buffer(devices, wrap, beside):
    buffer, layout, batches = aligned((8, 1024)), layout_of(devices), []
    for n in range(4):
        buffer[:] = n
        batches.append(Rows().place((wrap(buffer), beside and beside(8)), layout)[0])
    buffer[:] = -1
    assert [np.unique(batch).tolist() for batch in batches] == [[0], [1], [2], [3]]


def test_steps_in_a_plain_loop_see_each_filling_of_one_buffer():
    def loss_fn(model, batch, key):
        slow = jnp.linalg.matrix_power(model * (1 + 0 * batch[0, 0]), 8)
        return slow.mean(), {"seen": batch.mean()}

    step = et.make_step(loss_fn, optax.sgd(1e-3), layout=layout_of(1))
    state, buffer, seen = step.init(jnp.eye(200), key=jax.random.key(0)), aligned((8, 1024)), []
    for n in range(10):
        buffer[:] = n
        state, metrics = step(state, buffer)
        seen.append(metrics["seen"])
    assert jax.device_get(seen) == list(range(10))


def test_a_loaders_own_batches_are_not_copied_again():
    batch = aligned((8, 4))
    assert narrow.narrowed(batch, lambda x: x) is batch


def test_no_batch_stays_none():
    assert Rows().place(None, layout_of(4)) is None


X, Y = np.zeros((40, 3), np.float32), np.zeros(40, np.int32)
HINT = r"columns of 40 examples, pass a tuple, as in Loader\(\(x, y\)"


def sweep(loader):
    return list(evaluation_batches(loader, layout_of(1)))


def test_a_list_of_columns_that_fails_gets_a_hint():
    with pytest.raises(et.InputError, match=f"exceeds the 2 examples.*{HINT}"):
        et.Loader([X, Y], 16).batch(0)
    with pytest.raises(et.InputError, match=f"exceeds the 1 examples.*{HINT}"):
        et.Loader(et.data.split([X, Y], 0.1)[0], 16).batch(0)
    with pytest.raises(et.InputError, match=f"cannot hold both.*{HINT}"):
        sweep(et.Loader([X, Y], 16))
    with pytest.raises(IndexError, match=HINT):
        sweep(et.Loader([X, Y], 16, transform=lambda example, rng: example["x"]))


@pytest.mark.parametrize(("columns", "batch_size"), [([X, X], 16), ([X, X], 64), ([X, Y], 1)])
def test_a_list_of_columns_that_can_be_read_gets_one_warning(columns, batch_size):
    loader = et.Loader(columns, batch_size)
    with pytest.warns(et.EqtrainWarning, match=HINT) as caught:
        sweep(loader), sweep(loader)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("examples", "batch_size"),
    [
        ([X] * 10, 16),
        ([X, X], 2),
        ([X], 16),
        ([(X, Y), (X, Y)], 16),
        ([np.zeros((32, 32, 3), np.uint8)] * 2, 16),
        ([np.zeros((40, 2)), np.zeros((40, 5))], 1),
    ],
)
def test_a_list_of_examples_gets_no_warning(examples, batch_size):
    with warnings.catch_warnings(action="error"):
        sweep(et.Loader(examples, batch_size))
