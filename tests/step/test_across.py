"""Losses of several terms, and losses across examples, give the whole batch's result."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from tests.models import KEY, RUN_KEY, assert_close, one_device

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 16)).astype("f4")
# Most microbatches have no example of the second task.
TASKS = {"x": X, "y": Y, "first": RNG.random(16) < 0.6, "second": np.arange(16) % 8 == 1}
PAIRS = dict(zip("ab", RNG.normal(size=(2, 16, 4)).astype("f4"), strict=True))
WEIGHT = RNG.normal(size=(4, 3)).astype("f4")
slow = pytest.mark.slow


def two_tasks(w, batch, key):
    first = et.Mean(((w - batch["x"]) ** 2).sum(where=batch["first"]), batch["first"].sum())
    second = et.Mean(((w - batch["y"]) ** 2).sum(where=batch["second"]), batch["second"].sum())
    return 0.5 * (first + 3 * second + (w * batch["x"]).mean()) + w**2


def two_tasks_by_numpy(w):
    first, second = w - X[TASKS["first"]], w - Y[TASKS["second"]]
    loss = 0.5 * (np.mean(first**2) + 3 * np.mean(second**2) + w * X.mean()) + w**2
    return loss, first.mean() + 3 * second.mean() + X.mean() / 2 + 2 * w


@pytest.mark.parametrize("lift", [lambda fn: fn, et.per_example], ids=["batch", "example"])
@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (2, 4)])
def test_each_term_keeps_its_own_count(lift, devices, accumulate):
    layout, (loss, gradient) = et.data_parallel(devices), two_tasks_by_numpy(2.0)
    step = et.make_step(lift(two_tasks), optax.sgd(1), layout=layout, accumulate=accumulate)
    first = step.init(jnp.float32(2), key=KEY)
    state, metrics = step(first, TASKS)
    assert (metrics["loss"], 2 - state.model) == pytest.approx((loss, gradient), 1e-5)
    assert et.evaluate(step, first, et.Loader(TASKS, 6))["loss"] == pytest.approx(loss, 1e-5)


def test_a_row_of_the_log_merges_each_term_also_across_a_pause(tmp_path):
    step = one_device(two_tasks, optax.sgd(0))

    def fit(*run_dir, **options):
        config = et.FitConfig(4, *run_dir, quiet=True, **options)
        return et.fit(step, step.init(jnp.float32(2), key=KEY), et.Loader(TASKS, 4), config).train

    fit(tmp_path, stop_at=2)
    assert fit(tmp_path) == fit()
    assert fit()["loss"] == pytest.approx(two_tasks_by_numpy(2.0)[0], 1e-5)


def test_a_step_is_skipped_only_if_no_term_has_examples():
    step, none = one_device(two_tasks), np.zeros(16, bool)
    state, empty = step.init(jnp.float32(2), key=KEY), TASKS | {"first": none, "second": none}
    assert (step(state, TASKS | {"first": none})[0].skipped, step(state, empty)[0].skipped) == (
        0,
        1,
    )
    assert np.isnan(et.evaluate(step, state, [empty])["loss"])


def encode(model, pair, key, *, context):
    noise = 0.1 * jax.random.normal(key, (3,))
    return context.cast(pair["a"]) @ model["weight"] + noise, pair["b"] @ model["weight"]


def contrast(model, features):
    logits = model["scale"] * jnp.matmul(features[0], features[1].T)
    # This holds only for the whole batch.
    loss = optax.softmax_cross_entropy(logits, jnp.eye(16)).mean()
    return loss, {"hits": et.Sum((logits.argmax(1) == jnp.arange(16)).sum())}


MODEL = {"weight": WEIGHT, "scale": np.float32(0.7)}


def contrast_by_hand(model):
    keys = [jax.random.fold_in(jax.random.fold_in(RUN_KEY, 0), n) for n in range(16)]
    noise = 0.1 * jnp.stack([jax.random.normal(key, (3,)) for key in keys])
    return contrast(model, (PAIRS["a"] @ model["weight"] + noise, PAIRS["b"] @ model["weight"]))[0]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"layout": et.data_parallel(1)}, 1e-5),
        ({"layout": et.data_parallel(2), "accumulate": 8}, 1e-5),
        pytest.param({"layout": et.fsdp(2, min_size=1), "accumulate": 2}, 1e-5, marks=slow),
        pytest.param({"accumulate": 2, "precision": "f16", "loss_scale": 64.0}, 1e-2, marks=slow),
    ],
)
def test_then_gives_the_whole_batchs_gradient(options, tolerance):
    step = et.make_step(et.per_example(encode, then=contrast), optax.sgd(1), **options)
    state, metrics = step(step.init(MODEL, key=KEY), PAIRS)
    loss, grads = jax.value_and_grad(contrast_by_hand)(MODEL)
    assert_close(
        (metrics["loss"], jax.tree.map(np.subtract, MODEL, state.model)), (loss, grads), tolerance
    )


@slow
def test_then_works_without_compiling():
    step = one_device(et.per_example(encode, then=contrast), accumulate=2)
    state = step.init(MODEL, key=KEY)
    with jax.disable_jit():
        assert_close(step.gradients(state, PAIRS), jax.grad(contrast_by_hand)(MODEL))


def test_then_works_in_the_explicit_mode():
    def spread(model, features):
        return jax.sharding.reshard(features, jax.P()).std()

    loss_fn = et.per_example(lambda model, x, key: jnp.tanh(x @ model), then=spread)
    layout = et.Layout(jax.make_mesh((4,), ("data",)), explicit=True)
    step = et.make_step(loss_fn, optax.sgd(1), layout=layout, accumulate=2)
    state, by_hand = step.init(WEIGHT, key=KEY), lambda w, x: jnp.tanh(x @ w).std()
    assert_close(step.gradients(state, PAIRS["a"]), jax.grad(by_hand)(WEIGHT, PAIRS["a"]))
    loss = et.evaluate(step, state, [PAIRS["a"][:7]])["loss"]
    assert loss == pytest.approx(float(by_hand(WEIGHT, PAIRS["a"][:7])), 1e-5)


@pytest.mark.parametrize(("exact", "calls"), [(True, 1), (False, 4)])
def test_then_passes_the_layer_state_on_only_between_batches_of_their_own(exact, calls):
    def count(model, x, key, seen):
        return model * x, seen + 1

    step = one_device(
        et.per_example(count, then=lambda model, y: y.std()), accumulate=4, exact=exact
    )
    state, metrics = step(step.init(jnp.ones(()), key=KEY, model_state=jnp.int32(0)), X)
    assert (state.model_state, metrics["loss"]) == (calls, pytest.approx(X.std(), 1e-5))


def test_then_holds_the_activations_of_one_microbatch():
    def temporaries(accumulate):
        loss_fn = et.per_example(
            lambda model, tokens, key: jax.vmap(model)(tokens).mean(0),
            then=lambda model, y: jax.nn.logsumexp(y @ y.T, 1).mean(),
        )
        step = one_device(loss_fn, accumulate=accumulate, donate=True)
        batch = jax.ShapeDtypeStruct((64, 128, 16), "f4")
        return et.plan(step, lambda key: eqx.nn.MLP(16, 16, 64, 3, key=key), batch).memory[
            "temporaries"
        ]

    assert temporaries(8) < temporaries(1) / 4


def test_a_private_optimiser_refuses_then():
    step = one_device(et.per_example(encode, then=contrast), optax.contrib.dpsgd(0.1, 1, 0.1, 0))
    with pytest.raises(et.InputError, match="without `then`"):
        step(step.init(MODEL, key=KEY), PAIRS)


@pytest.mark.parametrize("devices", [1, 4, 8])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_function_of_a_batch_sees_that_batch_whole(devices, as_list):
    def spread(model, x, key):
        return (model * x).std(), {"drawn": jax.random.uniform(key)}

    def evaluate(devices):
        step = et.make_step(spread, optax.sgd(1), layout=et.data_parallel(devices))
        batches = [X[:10], X[10:]] if as_list else et.Loader(X, 10)
        return et.evaluate(step, step.init(jnp.ones(()), key=KEY), batches)

    assert evaluate(devices)["loss"] == pytest.approx((10 * X[:10].std() + 6 * X[10:].std()) / 16)
    assert evaluate(devices)["drawn"] == evaluate(1)["drawn"]
