"""Under accumulation, a loss gives the whole batch's result or is refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import eqtrain as et
from tests.models import KEY, assert_close

slow = pytest.mark.slow


def draw(seed, size=32):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, size, 4)).astype("f4")
    mask, weight = rng.random((size, 4)) < 0.7, rng.random(size).astype("f4")
    return rng.normal(size=(4, 4)).astype("f4"), {"x": x, "y": y, "mask": mask, "weight": weight}


def errors(w, batch):
    return (jnp.tanh(batch["x"].astype(w.dtype) @ w) - batch["y"]) ** 2


def masked(w, batch, key):
    return et.Mean(errors(w, batch).sum(where=batch["mask"]), batch["mask"].sum())


def weighted(w, batch, key):
    return et.Mean(errors(w, batch).mean(1) @ batch["weight"], batch["weight"].sum())


def by_halves(w, batch, key):
    labelled, others = jnp.split(errors(w, batch), 2)
    return labelled.mean() + 0.1 * others.mean()


def infonce(w, batch, key):
    logits = (batch["x"] @ w) @ (batch["y"] @ w).T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


SOUND = {
    "plain": lambda w, b, key: errors(w, b).mean() + 0.1 * (w**2).sum(),
    "masked": masked,
    "weighted": weighted,
    "summed terms": lambda w, b, key: masked(w, b, key) + weighted(w, b, key) + errors(w, b).mean(),
    "cancelling": lambda w, b, key: (1e3 + errors(w, b)).mean() - (1e3 + b["y"] ** 2).mean(),
    "by halves": by_halves,
}
COUPLED = {
    "masked": lambda w, b, key: errors(w, b).mean(where=b["mask"]),
    "weighted": lambda w, b, key: jnp.average(errors(w, b).mean(1), weights=b["weight"]),
    "summed": lambda w, b, key: errors(w, b).sum(),
    "root": lambda w, b, key: jnp.sqrt(errors(w, b).mean()),
    "largest": lambda w, b, key: errors(w, b).max(),
    "prior": lambda w, b, key: errors(w, b).mean() + (w**2).sum() / len(b["x"]),
    "weak": lambda w, b, key: errors(w, b).mean() + 0.01 * (b["x"] @ w).var(0).sum(),
    "infonce": infonce,
}


def gradient(loss_fn, w, batch, **options):
    step = et.make_step(loss_fn, optax.sgd(1), **options)
    return step.gradients(step.init(w, key=KEY), batch)


def plain_gradient(loss_fn, w, batch):
    return jax.grad(lambda w: getattr(x := loss_fn(w, batch, KEY), "value", x))(jnp.asarray(w))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[slow] * (n >= 14)) for n in range(42)])
def test_a_drawn_loss_is_exact_or_refused(seed):
    rng, (w, batch) = np.random.default_rng(seed), draw(seed, 64)
    loss_fn = [*SOUND.values(), *COUPLED.values()][seed % 14]
    layouts = et.data_parallel(1), et.data_parallel(4), et.fsdp(2, min_size=1)
    options = {"layout": layouts[rng.integers(3)], "accumulate": int(rng.choice([2, 4, 8]))}
    if loss_fn in SOUND.values():
        assert_close(gradient(loss_fn, w, batch, **options), plain_gradient(loss_fn, w, batch))
    else:
        with pytest.raises(et.InputError, match=r"Mean\(total, count\).*exact=False"):
            gradient(loss_fn, w, batch, **options)


def noisy(w, batch, key):
    first, second, third = jax.random.split(key, 3)
    x = eqx.nn.Dropout(0.3)(batch["x"], key=first) + jax.random.normal(second, batch["x"].shape)
    return errors(w, batch | {"x": x * jax.random.gamma(third, 0.3, (len(x), 1))}).mean()


def chaotic(w, batch, key):
    x = jax.lax.fori_loop(0, 60, lambda _, x: jnp.sin(3 * x @ w), batch["x"].astype(w.dtype))
    return (x**2).mean()


def like_its_teacher(w, batch, key):
    logits = batch["x"].astype(w.dtype) @ w
    teacher = jax.nn.softmax(jax.lax.stop_gradient(logits))
    return optax.kl_divergence(jax.nn.log_softmax(logits), teacher).mean()


def critic_in_half(w, batch, key):
    real, fake = (50 + (batch[x] @ w).astype("bfloat16") for x in "xy")
    return real.mean() - fake.mean()


@pytest.mark.parametrize("loss_fn", [noisy, chaotic, like_its_teacher, critic_in_half])
@pytest.mark.filterwarnings("ignore:The precision is")
def test_noise_and_rounding_are_no_coupling(loss_fn):
    for seed, precision in enumerate(["f32", "bf16", "f16"]):
        w, batch = draw(seed)
        options = {"layout": et.data_parallel(1), "precision": precision, "loss_scale": "none"}
        assert gradient(loss_fn, w, batch, accumulate=4, **options).shape == w.shape


def later(w, batch, key, *, context):
    return errors(w, batch).mean() + jnp.minimum(context.step / 1000, 1) * infonce(w, batch, key)


def behind_sparse_mask(w, batch, key):
    return errors(w, batch).sum(where=jax.random.bernoulli(key, 0.15, batch["x"].shape))


def behind_dropout(w, batch, key):
    return infonce(w, batch | {"x": eqx.nn.Dropout(0.5)(batch["x"], key=key)}, key)


@pytest.mark.parametrize(
    ("loss_fn", "scale", "precision"),
    [
        (later, 1, "f32"),
        (lambda w, b, key: errors(w, b).mean() + (b["x"] @ w).var(0).sum(), 0, "f32"),
        (behind_dropout, 1, "f32"),
        (COUPLED["weak"], 1, "bf16"),
        (behind_sparse_mask, 1, "f32"),
    ],
    ids=["warm-up", "zero weights", "dropout", "half", "sparse mask"],
)
def test_a_hidden_coupling_is_found(loss_fn, scale, precision):
    w, batch = draw(0)
    with pytest.raises(et.InputError, match="together"):
        gradient(loss_fn, scale * w, batch, accumulate=4, precision=precision)


@pytest.mark.parametrize(("kind", "leaf"), [("masked", "mask"), ("weighted", "weight")])
def test_a_mask_that_is_full_in_the_first_batch_hides_nothing(kind, leaf):
    w, batch = draw(0)
    batch[leaf] = np.ones_like(batch[leaf])
    with pytest.raises(et.InputError, match="put zeros"):
        gradient(COUPLED[kind], w, batch, accumulate=4)
    sound = SOUND[kind]
    assert_close(gradient(sound, w, batch, accumulate=4), plain_gradient(sound, w, batch))


@pytest.mark.parametrize(
    ("padding", "counts"),
    [(-100, lambda y: y != -100), (-1, lambda y: y >= 0), (0, lambda y: y != 0)],
)
def test_padding_that_first_comes_in_a_later_batch_is_foreseen(padding, counts):
    def masked(mean):
        def loss_fn(w, batch, key):
            terms = -jax.nn.log_softmax(batch["x"] @ w)[jnp.arange(len(batch["x"])), batch["label"]]
            return mean(terms.sum(where=counts(batch["label"])), counts(batch["label"]).sum())

        return loss_fn

    w, batch = draw(0)
    batch["label"] = np.arange(32, dtype="i4") % 3 + 1
    with pytest.raises(et.InputError, match=f"put {padding} among"):
        gradient(masked(jnp.divide), w, batch, accumulate=4)
    sound = masked(et.Mean)
    assert_close(gradient(sound, w, batch, accumulate=4), plain_gradient(sound, w, batch))


def test_raw_keys_are_no_coupling():
    def draws(w, batch, key, state):
        state, own = jax.random.split(state)
        noise = (jax.random.uniform(x, batch["x"].shape) for x in (own, jax.random.key_data(key)))
        return (errors(w, batch) * sum(noise)).mean(), {}, state

    step, (w, batch) = et.make_step(draws, optax.sgd(1), accumulate=4), draw(0)
    state, _ = step(step.init(w, key=KEY, model_state=jax.random.PRNGKey(0)), batch)
    assert (state.step, state.skipped) == (1, 0)


@pytest.mark.parametrize(
    "factor",
    [
        lambda x, key: jax.random.poisson(key, 3.0),
        lambda x, key: io_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), "f4")),
        lambda x, key: x.reshape(8, 4).size,
    ],
    ids=["poisson", "io_callback", "fixed size"],
)
def test_a_loss_that_cannot_be_tested_does_not_pass_in_silence(factor):
    def loss_fn(w, batch, key):
        return factor(batch["x"], key) * errors(w, batch).sum()

    with pytest.warns(et.EqtrainWarning, match="accumulate=4 .* could not be tested"):
        gradient(loss_fn, *draw(0), accumulate=4, layout=et.data_parallel(1))


def test_every_way_to_take_a_step_refuses(tmp_path):
    w, batch = draw(0)
    step = et.make_step(COUPLED["masked"], optax.sgd(1), accumulate=2)
    state, members = step.init(w, key=KEY), et.ensemble(step, 2)
    outer = et.custom_step(lambda inner, batch, key: step(inner, batch))
    config = et.FitConfig(1, tmp_path, quiet=True)
    for take in (
        lambda: step(state, batch),
        lambda: jax.jit(step)(state, batch),
        lambda: et.fit(step, state, et.Loader(batch, 32), config),
        lambda: members(members.init(w, key=KEY), batch),
        lambda: outer(outer.init(state, key=KEY), batch),
    ):
        with pytest.raises(et.InputError, match="accumulate=2"):
            take()
    # The advice works in the folder of the run that was refused.
    loose = et.make_step(COUPLED["masked"], optax.sgd(1), accumulate=2, exact=False)
    assert et.fit(loose, state, et.Loader(batch, 32), config).step == 1


def test_a_sound_loss_passes_under_the_users_jit_and_prints_only_its_own_lines():
    (w, batch), seen = draw(0), []

    def loss_fn(w, batch, key):
        jax.debug.callback(lambda: seen.append(1))
        return masked(eqx.error_if(w, (w == 0).all(), "No weights."), batch, key)

    step = et.make_step(loss_fn, optax.sgd(1), accumulate=2, layout=et.data_parallel(1))
    for take in jax.jit(step), step:
        state, _ = take(step.init(w, key=KEY), batch)
        assert_close(w - state.model, plain_gradient(masked, w, batch))
    jax.effects_barrier()
    assert len(seen) == 4


def test_inexact_microbatches_are_batches_of_their_own_and_count_on_resuming(tmp_path):
    (w, batch), loss_fn = draw(0), COUPLED["root"]
    parts = [jax.tree.map(lambda x, n=n: x[n::2], batch) for n in range(2)]
    expected = sum(plain_gradient(loss_fn, w, part) for part in parts) / 2
    assert_close(gradient(loss_fn, w, batch, accumulate=2, exact=False), expected)

    def fit(accumulate, steps):
        step = et.make_step(loss_fn, optax.sgd(1), accumulate=accumulate, exact=False)
        config = et.FitConfig(steps, tmp_path, quiet=True)
        return et.fit(step, step.init(w, key=KEY), et.Loader(batch, 32), config)

    fit(2, 1)
    with pytest.raises(et.InputError, match="inexact_microbatches: stored 2, given 4"):
        fit(4, 2)


def with_layer(layer, loss_fn, **options):
    model, layers = eqx.nn.make_with_state(layer)()
    step = et.make_step(loss_fn, optax.sgd(1), layout=et.data_parallel(1), **options)
    return step(step.init(model, key=KEY, model_state=layers), draw(0)[1])[0]


def through_layer(model, example, key, state):
    y, state = model(example["x"], state)
    return ((y - example["y"]) ** 2).mean(), {}, state


def test_batch_statistics_are_refused_however_the_loss_is_written():
    def norm():
        return eqx.nn.BatchNorm(4, "batch", mode="batch")

    def by_hand(model, batch, key, state):
        mapped = jax.vmap(through_layer, (None, 0, None, None), (0, None, None), "batch")
        losses, _, state = mapped(model, batch, key, state)
        return losses.mean(), {}, state

    for loss_fn in et.per_example(through_layer), by_hand:
        with pytest.raises(et.InputError, match="exact=False"):
            with_layer(norm, loss_fn, accumulate=2)


def test_a_state_that_moves_at_each_call_moves_once_in_a_step():
    def layer():
        linear = eqx.nn.Linear(4, 4, key=KEY)
        return eqx.nn.SpectralNorm(linear, "weight", key=KEY)

    whole, parts = (with_layer(layer, et.per_example(through_layer), accumulate=n) for n in (1, 4))
    assert_close((parts.model, parts.model_state), (whole.model, whole.model_state))


def test_mixing_is_exact_in_even_microbatches_and_refused_in_odd_ones():
    augment = et.vision.Augmentation(mixup=0.4, cutmix=True)
    preprocessing = et.vision.Preprocessing((4, 4))
    rng = np.random.default_rng(0)
    batch = {
        "image": rng.integers(256, size=(12, 4, 4, 3), dtype="u1"),
        "y": np.eye(12, dtype="f4"),
    }

    @et.per_example
    def loss_fn(w, example, key):
        x, y = augment(example["image"], example["y"], key, preprocessing)
        return optax.softmax_cross_entropy(x.ravel() @ w, y)

    w, layout = np.ones((48, 12), "f4"), et.data_parallel(1)
    whole, parts = (gradient(loss_fn, w, batch, layout=layout, accumulate=n) for n in (1, 3))
    assert_close(parts, whole)
    with pytest.raises(et.InputError, match="microbatches of 3"):
        gradient(loss_fn, w, batch, layout=layout, accumulate=4)
