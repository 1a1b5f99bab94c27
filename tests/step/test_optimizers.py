"""Every Optax optimiser equals a plain loop, or is refused with the reason."""

import functools
import inspect
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import eqtrain as et
from tests import models
from tests.models import (
    KEY,
    RUN_KEY,
    assert_close,
    assert_identical,
    learned,
    linear,
    one_device,
    points,
)

slow = pytest.mark.slow


def smooth_mlp():
    return models.build(eqx.nn.MLP, 3, "scalar", 4, 1, jnp.tanh)


def example_loss(model, example, key):
    return (model(example["x"]) + 0.1 * jax.random.normal(key) - example["y"]) ** 2


def plain_loop(optimizer, model, keywords=(), *, steps=4, trainable=eqx.is_array, each=False):
    """The parameters and the optimiser's state after a loop that uses nothing of eqtrain."""
    params, rest = eqx.partition(model, trainable)
    looks_ahead = keywords == "lookahead"

    @jax.jit
    def update(params, opt_state, batch, key):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(batch["y"])))

        def one(params, example, key):
            return example_loss(eqx.combine(params, rest), example, key)

        def value_fn(params):
            return jax.vmap(one, (None, 0, 0))(params, batch, keys).mean()

        value, grad = jax.value_and_grad(value_fn)(params.fast if looks_ahead else params)
        offer = {"value": value, "grad": grad, "value_fn": value_fn, "obj_fn": value_fn}
        offer["grad_fn"] = lambda params, _: jax.grad(value_fn)(params)
        if each:
            grad = jax.vmap(jax.grad(one), (None, 0, 0))(params, batch, keys)
        extras = {name: x for name, x in offer.items() if name in keywords}
        updates, opt_state = optimizer.update(grad, opt_state, params, **extras)
        return optax.apply_updates(params, updates), opt_state

    if looks_ahead:
        params = optax.LookaheadParams.init_synced(params)
    opt_state = optimizer.init(params)
    for n in range(steps):
        params, opt_state = update(
            params, opt_state, points(seed=n), jax.random.fold_in(RUN_KEY, n)
        )
    return params, opt_state


def trained(optimizer, model, *, steps=4, layout=None, **options):
    layout = layout or et.data_parallel(1)
    step = et.make_step(et.per_example(example_loss), optimizer, layout=layout, **options)
    state = step.init(model, key=KEY)
    for n in range(steps):
        state, _ = step(state, points(seed=n))
    assert state.skipped == 0
    return state


SEARCH = "value", "grad", "value_fn"


def backtracking(**options):
    return optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10, **options))


def sam(**options):
    ascent = optax.chain(contrib.normalize(), optax.sgd(0.05))
    return contrib.sam(optax.adam(0.05), ascent, **options)


def short_lbfgs():
    """Its search gives up before the step is so small that the weights round back."""
    return optax.lbfgs(linesearch=optax.scale_by_zoom_linesearch(5))


def lookahead():
    return optax.lookahead(optax.adam(0.05), 3, 0.5)


def dpsgd():
    return contrib.dpsgd(0.1, 1.0, 0.5, 7, momentum=0.9)


def on_a_list(optimizer):
    def update(grads, state, params, **_):
        updates, state = optimizer.update(jax.tree.leaves(grads), state, jax.tree.leaves(params))
        return jax.tree.structure(params).unflatten(updates), state

    return optax.GradientTransformation(lambda x: optimizer.init(jax.tree.leaves(x)), update)


def aliases():
    """All of Optax's functions that make a whole optimiser from at most a learning rate."""
    for module in optax, contrib:
        for name, make in vars(module).items():
            if inspect.isfunction(make) and not name.startswith("scale_by"):
                parameters = inspect.signature(make).parameters
                needed = {x.name for x in parameters.values() if x.default is x.empty}
                if "learning_rate" in parameters and needed <= {"learning_rate"}:
                    yield pytest.param(make, id=name)


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:optax", "ignore:.*optimistic_adam")
@pytest.mark.parametrize("make", list(aliases()))
def test_every_alias_equals_a_plain_loop(make):
    options = {"key": 0} if make is optax.noisy_sgd else {}
    optimizer = optax.with_extra_args_support(make(learning_rate=0.01, **options))
    if make is contrib.galore:  # By itself, it fails on a model that has been filtered.
        optimizer = on_a_list(optimizer)
    keywords = SEARCH if make is optax.lbfgs else ("value", "obj_fn")
    expected, _ = plain_loop(optimizer, smooth_mlp(), keywords)
    state = trained(make(learning_rate=0.01, **options), smooth_mlp())
    assert_close(state.model, expected, 1e-4)


def asks_for_everything():
    def update(grads, state, params, *, value, grad, value_fn, grad_fn, obj_fn):
        rate = 0.1 * value / (value_fn(params) + obj_fn(params))
        return jax.tree.map(lambda a, b: -rate * (a + b), grad, grad_fn(params, 0)), state

    return optax.GradientTransformationExtraArgs(lambda params: (), update)


OTHERS = {
    "backtracking": (backtracking, SEARCH),
    "storing": (functools.partial(backtracking, store_grad=True), SEARCH),
    "sam": (sam, ()),
    "opaque sam": (functools.partial(sam, opaque_mode=True, sync_period=3), ("grad_fn",)),
    "chained sam": (lambda: optax.chain(optax.clip(0.5), sam()), ()),
    "sophia": (lambda: contrib.sophia(0.01, update_interval=2), ("obj_fn",)),
    "polyak": (lambda: optax.polyak_sgd(0.1), ("value",)),
    "mechanic": (lambda: contrib.mechanize(optax.adam(1.0), s_init=0.01), ()),
    "split": (lambda: contrib.split_real_and_imaginary(optax.adam(0.01)), ()),
    "injected": (lambda: optax.inject_hyperparams(optax.lbfgs, "memory_size")(1.0), SEARCH),
    "own": (asks_for_everything, (*SEARCH, "grad_fn", "obj_fn")),
}


@pytest.mark.parametrize(
    "name",
    [x if x in ("backtracking", "opaque sam") else pytest.param(x, marks=slow) for x in OTHERS],
)
def test_optimisers_that_ask_for_more_equal_a_plain_loop(name):
    make, keywords = OTHERS[name]
    expected, _ = plain_loop(make(), smooth_mlp(), keywords)
    assert_close(trained(make(), smooth_mlp(), accumulate=2).model, expected, 1e-4)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"layout": et.data_parallel(2), "accumulate": 4, "loss_scale": 64.0},
        {"layout": et.fsdp(4, min_size=1), "accumulate": 2},
    ],
)
def test_lbfgs_searches_the_same_loss_under_any_layout(options):
    def is_head(model):
        return eqx.tree_at(lambda m: m.layers[1], jax.tree.map(lambda _: False, model), True)

    model = smooth_mlp()
    expected, _ = plain_loop(optax.lbfgs(), model, SEARCH, trainable=is_head(model))
    state = trained(optax.lbfgs(), model, freeze=["layers.0"], **options)
    assert_close(state.model.layers[1], expected, 1e-4)
    assert_identical(state.model.layers[0], model.layers[0])


@slow
@pytest.mark.parametrize("precision", ["bf16", "f16", "p=bf16,c=bf16"])
@pytest.mark.parametrize("make", [optax.lbfgs, lambda: contrib.sophia(0.05)])
def test_the_loss_is_run_again_in_its_own_precision(make, precision):
    types = set()

    def loss_fn(model, batch, key, *, context):
        types.add(model.weight.dtype)
        return models.squared_error(model, context.cast(batch), key)

    options = {"precision": precision, "accumulate": 2, "loss_scale": 8.0, "exact": False}
    step = et.make_step(loss_fn, make(), layout=et.data_parallel(2), **options)
    state, losses = step.init(linear(), key=KEY), []
    for _ in range(8):
        state, metrics = step(state, points())
        losses.append(metrics["loss"])
    assert (len(types), state.skipped) == (1, 0)
    assert losses[-1] < 0.8 * losses[0]


def test_a_search_runs_once_and_leaves_the_layer_state_alone():
    seen = []

    def loss_fn(model, batch, key, calls):
        jax.debug.callback(lambda calls: seen.append(int(calls)), calls)
        return 10 * (model**2).sum(), {}, calls + 1

    step = one_device(loss_fn, backtracking())
    state, _ = step(step.init(jnp.ones(2), key=KEY, model_state=jnp.int32(0)), None)
    jax.effects_barrier()
    assert seen == [0] * (1 + int(state.opt_state[1].info.num_linesearch_steps))
    assert state.model_state == 1


@pytest.mark.parametrize(
    "make",
    [pytest.param(short_lbfgs, marks=slow), functools.partial(backtracking, store_grad=True)],
)
def test_the_guard_allows_a_failed_search_but_not_a_bad_loss(make):
    def loss_fn(model, batch, key):
        # With a wall, the loss is finite only where the model stands now.
        is_outside = (batch["wall"][0] > 0) & (model != batch["at"][0]).any()
        return ((model - 3) ** 4).sum() * batch["factor"][0] + jnp.where(is_outside, jnp.nan, 0)

    def take(state, wall=0, factor=1.0):
        batch = {"wall": [wall], "at": [state.model], "factor": [factor]}
        return step(state, {name: np.array(x, "f4") for name, x in batch.items()})[0]

    step = one_device(loss_fn, make())
    first = take(step.init(jnp.array([2.5, 2.0]), key=KEY))
    stuck = take(first, wall=1)
    assert stuck.nonfinite == 0
    assert_identical(stuck.model, first.model)
    assert np.isinf(stuck.opt_state[-1].info.decrease_error)
    spoiled = take(first, factor=np.nan)
    assert spoiled.nonfinite == 1
    assert_identical(learned(spoiled), learned(first))


@slow
def test_lbfgs_goes_on_after_it_has_converged():
    step = one_device(optimizer=optax.lbfgs())
    state = step.init(linear(), key=KEY)
    for _ in range(100):
        state, _ = step(state, points())
    assert state.nonfinite == 0
    assert_close(state.model, (np.array([[1, -2, 0.5]]), np.array([0.3])))


@slow
def test_searches_work_in_turns_and_in_ensembles():
    loss_fn = et.per_example(example_loss)
    weights = one_device(loss_fn, optax.lbfgs(), trainable=["weight"])
    both = et.alternate(weights, one_device(loss_fn, lookahead(), trainable=["bias"]))
    alone, _ = weights(weights.init(linear(), key=KEY), points())
    state, _ = both(both.init(linear(), key=KEY), points())
    assert_close(state.model.weight, alone.model.weight)
    assert_identical(state.inference_model().bias, linear().bias)

    for step in both, one_device(loss_fn, dpsgd(), accumulate=2), one_device(loss_fn, sam()):
        many = et.ensemble(step, 2)
        states = many.init(linear(), key=KEY)
        expected, _ = step(et.member(states, 1), points())
        states, _ = many(states, points())
        assert_close(et.member(states, 1).model, expected.model)
        assert_close(states.inference_model().bias[1], expected.inference_model().bias)


@pytest.mark.parametrize("make", [lookahead, lambda: optax.chain(optax.clip(0.5), lookahead())])
def test_lookahead_trains_the_fast_weights_and_predicts_with_the_slow(make, caplog):
    with caplog.at_level(logging.WARNING):
        state = trained(make(), smooth_mlp())
    assert not caplog.records
    expected, _ = plain_loop(make(), smooth_mlp(), "lookahead")
    assert isinstance(state.model, eqx.nn.MLP)
    assert_close(state.model, expected.fast)
    assert_close(state.inference_model(), expected.slow)


def test_predictions_and_the_ema_never_see_the_ascent_of_sam():
    step = one_device(optimizer=sam(), ema=lambda count: count / (count + 1))
    states = [step.init(linear(), key=KEY)]
    for _ in range(5):
        states.append(step(states[-1], points())[0])
    assert (states[5].model.weight != states[4].model.weight).all()
    assert_identical(states[5].inference_model(ema=False), states[4].model)
    assert_identical(states[4].inference_model(ema=False), states[4].model)
    assert_close(states[5].ema_model.weight, (states[2].model.weight + states[4].model.weight) / 2)


def private_adam():
    aggregate = contrib.differentially_private_aggregate(1.0, 0.5, 7)
    return optax.chain(aggregate, optax.MultiSteps(optax.adam(0.05), 2).gradient_transformation())


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (dpsgd, {"accumulate": 2, "layout": et.data_parallel(2), "loss_scale": 8.0}),
        pytest.param(dpsgd, {}, marks=slow),
        pytest.param(private_adam, {"layout": et.fsdp(4, min_size=1)}, marks=slow),
    ],
)
def test_a_private_optimiser_clips_each_examples_gradient(make, options):
    expected, _ = plain_loop(make(), smooth_mlp(), each=True)
    assert_close(trained(make(), smooth_mlp(), **options).model, expected)


def test_the_gradients_of_a_private_step_have_a_row_for_each_example():
    loss_fn = et.per_example(lambda model, x, key: et.Mean(2 * (model * x).sum(), 2))
    step, batch = one_device(loss_fn, dpsgd(), accumulate=4), points()["x"]
    assert_close(step.gradients(step.init(jnp.ones(3), key=KEY), batch), batch)


def test_a_private_optimiser_refuses_batch_norm_unless_it_is_frozen():
    @et.per_example
    def loss_fn(model, example, key, state):
        logits, state = model(example["x"], state, key)
        return -jax.nn.log_softmax(logits)[example["y"]], {}, state

    model, model_state = models.conv_net()
    step = one_device(loss_fn, dpsgd())
    with pytest.raises(et.InputError, match=r"mixes them.*BatchNorm"):
        step.lower(step.init(model, key=KEY, model_state=model_state), models.pictures())
    model = eqx.tree_at(lambda m: m.norm, model, replace_fn=eqx.nn.inference_mode)
    step.lower(step.init(model, key=KEY, model_state=model_state), models.pictures())


def needs_a_stranger():
    return optax.GradientTransformationExtraArgs(
        lambda params: (), lambda grads, state, params, *, curvature, **_: (grads, state)
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: optax.MultiSteps(dpsgd(), 2), "Put it first"),
        (lambda: optax.chain(optax.scale_by_adam(), dpsgd()), "Put it first"),
        (lambda: optax.masked(dpsgd(), lambda p: jax.tree.map(lambda x: x.size < 0, p)), "first"),
        (lambda: optax.chain(optax.add_decayed_weights(0.1), lookahead()), "Move those inside"),
        (lambda: optax.lookahead(optax.lbfgs(), 2, 0.5), "value_fn.*pass none on"),
        (lambda: optax.chain(sam(), contrib.reduce_on_plateau()), "another part of a chain"),
        (needs_a_stranger, "curvature"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(make, reason):
    with pytest.raises(et.InputError, match=reason):
        trained(make(), linear())


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_an_optimisers_own_error_is_raised_as_it_is_and_at_once(kind):
    calls = []

    def schedule(count):
        calls.append(count)
        raise kind("my schedule_fn got no keyword argument")

    with pytest.raises(kind, match=r"^my schedule_fn") as caught:
        trained(optax.sgd(schedule), linear())
    assert (type(caught.value), len(calls)) == (kind, 1)


def test_an_optimiser_gets_only_the_keywords_that_it_names():
    def update(grads, state, params, *, value):
        return jax.tree.map(lambda grad: -0.01 * value * grad, grads), state

    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    assert_close(trained(optimizer, linear()).model, plain_loop(optimizer, linear(), ["value"])[0])


def test_a_private_optimiser_refuses_a_loss_on_the_whole_batch():
    step = one_device(optimizer=dpsgd())
    with pytest.raises(et.InputError, match="per_example"):
        step(step.init(linear(), key=KEY), points())


def test_labels_that_optax_would_call_are_explained():
    labels = jax.tree.map(lambda _: "all", linear())
    with pytest.raises(Exception, match="lambda _: labels"):
        one_device(optimizer=optax.partition({"all": optax.sgd(0.1)}, labels)).init(
            linear(), key=KEY
        )


@et.per_example
def distilling_loss(model, example, key, *, context):
    gap = model(example["x"]) - context.ema_model(example["x"])
    return example_loss(model, example, key) + gap**2


@pytest.mark.parametrize(
    "make",
    [
        lookahead,
        *(
            pytest.param(make, marks=slow)
            for make in (optax.lbfgs, sam, OTHERS["opaque sam"][0], dpsgd, private_adam)
        ),
        pytest.param(lambda: optax.MultiSteps(optax.adam(0.05), 3), marks=slow),
    ],
)
def test_a_run_that_pauses_in_the_middle_of_a_cycle_resumes_bit_for_bit(tmp_path, make):
    def run(folder, stop_at=None):
        step = one_device(distilling_loss, make(), ema=0.5)
        config = et.FitConfig(8, tmp_path / folder, stop_at=stop_at, quiet=True)
        loader = et.Loader(points(64), 16)
        state = step.init(linear(), key=KEY)
        return et.fit(step, state, loader, config, valid=loader)

    unbroken = run("unbroken")
    assert run("paused", stop_at=5).state.step == 5
    resumed = run("paused")
    assert_identical(resumed.state, unbroken.state)
    assert (resumed.valid, resumed.state.skipped) == (unbroken.valid, 0)
