"""Each member of an ensemble trains as it would alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import eqtrain as et
from eqtrain.report.plot import plot
from tests import models
from tests.models import KEY
from tests.recipes.commands import command
from tests.run import steered
from tests.run.job import read_csv
from tests.run.steered import LOADER, VALID

RATES = [0.01, 0.05, 0.1]
SWEEP = et.ensemble(steered.adam(), 3, hyperparams={"learning_rate": RATES})


def build(key):
    return eqx.nn.MLP(3, "scalar", 8, 1, key=key)


@pytest.mark.slow
def test_a_sweep_through_fit_equals_plain_loops(tmp_path, capsys):
    def run(run_dir, config):
        state = SWEEP.init_from(build, key=KEY)
        return steered.fit(run_dir, step=SWEEP, state=state, config=config)

    result = steered.assert_pauses_change_nothing(tmp_path, run, [4])
    predictions = et.predict(SWEEP, result.state, VALID, lambda m, b, k: jax.vmap(m)(b["x"]))
    batch, losses = models.points(8, seed=1), []
    for i, key in enumerate(jax.random.split(KEY, 3)):
        batches = map(LOADER.batch, range(8))
        model, _ = steered.plain_loop(
            build(key), optax.inject_hyperparams(optax.adam)(RATES[i]), batches
        )
        models.assert_close(et.member(result.state, i).model, model)
        models.assert_close(predictions[:, i], jax.vmap(model)(batch["x"]))
        losses.append(float(models.squared_error(model, batch, None)))
    expected = {"loss": np.mean(losses)} | {f"loss/{i}": x for i, x in enumerate(losses)}
    assert result.valid == pytest.approx(expected, rel=1e-4)
    row = read_csv(result.run_dir / "train.csv")[-1]
    assert [float(row[f"learning_rate/{i}"]) for i in range(3)] == pytest.approx(RATES)
    assert "loss/2" in read_csv(result.run_dir / "valid.csv")[0]
    assert "learning_rate 0.05333 (0.01 to 0.1)" in (result.run_dir / "log.txt").read_text()
    plot((result.run_dir,), output=tmp_path / "curves.svg")
    assert (tmp_path / "curves.svg").read_text().count("<!-- 2 -->") >= 4
    command("report", result.run_dir)
    page = (result.run_dir / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("over 3 members", "valid loss/2</title>", ">loss/2</th>"))


def tensor_parallel():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    return et.Layout(mesh, {"up.weight": PartitionSpec("model", None)})


@pytest.mark.slow
@pytest.mark.parametrize("layout", [et.fsdp(4, min_size=16), tensor_parallel()], ids=str)
def test_members_draw_and_are_sharded_as_they_would_be_alone(layout):
    options = {"layout": layout, "accumulate": 2, "ema": 0.5}
    step = et.make_step(models.token_loss, optax.sgd(0.1, momentum=0.9), **options)
    together = et.ensemble(step, 4)
    state, metrics = together(together.init(models.TokenModel(), key=KEY), models.sentences())
    alone = step.init(models.TokenModel(), key=jax.random.split(KEY, 4)[2])
    alone, own_metrics = step(alone, models.sentences())
    models.assert_close(et.member(state, 2), alone)
    assert metrics["loss/2"] == pytest.approx(float(own_metrics["loss"]), rel=1e-5)
    assert metrics["loss/2"] != metrics["loss/1"]
    own = alone.model.up.weight.sharding.spec
    assert any(own) and state.model.up.weight.sharding.spec == PartitionSpec(None, *own)
    assert step(et.member(state, 2), models.sentences())[0].step == 2


@pytest.mark.slow
def test_members_have_their_own_layer_state_and_weights_files(tmp_path):
    step = models.one_device(models.conv_loss, ema=0.5)
    together, loader = et.ensemble(step, 2), et.Loader(models.pictures(), 8)

    def run(step, key, run_dir=None, **options):
        state = step.init_from(lambda key: models.conv_net(), key=key)
        config = et.FitConfig(3, run_dir, quiet=True, **options)
        return et.fit(step, state, loader, config, valid=loader)

    result, alone = run(together, KEY, tmp_path), run(step, jax.random.split(KEY)[1])
    models.assert_close(et.member(result.state, 1), alone.state)
    assert result.valid["accuracy/1"] == alone.valid["accuracy"]
    config = et.FitConfig(0, init_weights=tmp_path, quiet=True)
    restarted = et.fit(together, result.state, loader, config).state
    models.assert_identical(restarted.model, result.state.inference_model())


def test_a_diverged_member_neither_stops_nor_spoils_the_others():
    def run(*rates):
        step = et.ensemble(steered.adam(), 3, hyperparams={"learning_rate": rates})
        return steered.fit(step=step, config={"max_nonfinite": 2})

    sound, mixed = run(*RATES), run(0.01, 1e30, 0.1)
    for i in (0, 2):
        models.assert_identical(et.member(mixed.state, i), et.member(sound.state, i))
    assert mixed.state.nonfinite.tolist() == [0, 7, 0]
    assert [mixed.train[f"skipped/{i}"] for i in range(3)] == [0, 2, 0]
    for row in (mixed.train, mixed.valid):
        assert not np.isfinite(row["loss/1"])
        assert row["loss"] == pytest.approx((row["loss/0"] + row["loss/2"]) / 2)
    with pytest.raises(et.NonFiniteError, match="At step 3 the loss went bad"):
        run(1e30, 1e30, 1e30)


@pytest.mark.slow
def test_an_ensemble_of_alternating_steps_goes_through_phases():
    def pair(**options):
        steps = (steered.adam(trainable=(f"layers.{n}",), **options) for n in (0, 1))
        return et.alternate(*steps, repeats=(2, 1))

    def run(lift, key):
        step, phases = lift(pair()), {2: et.Phase(lift(pair(ema=0.5)))}
        return steered.fit(step=step, state=step.init_from(build, key=key), steps=4, phases=phases)

    result = run(lambda step: et.ensemble(step, 2), KEY)
    alone = run(lambda step: step, jax.random.split(KEY)[1])
    models.assert_close(et.member(result.state, 1), alone.state)
    for name in ("loss", "a/loss"):
        assert result.train[f"{name}/1"] == pytest.approx(alone.train[name], rel=1e-5)
        assert result.valid[f"{name}/1"] == pytest.approx(alone.valid[name], rel=1e-5)


def test_a_member_with_a_huge_loss_ends_the_run_for_no_other():
    def valid(state):
        losses = {"loss/0": 1 / state.step, "loss/1": 10.0**state.step, "loss/2": np.nan}
        return losses | {"loss": losses["loss/1"] / 2}

    result = steered.fit(step=SWEEP, valid=valid, config={"patience": 1})
    assert (result.stopped, result.best_step, result.best_score) == ("completed", 8, 1 / 8)


def test_a_placeholder_that_is_an_integer_takes_fractions():
    step = models.one_device(optimizer=optax.inject_hyperparams(optax.sgd)(learning_rate=0))
    assert start(step, learning_rate=[0, 0.5]).opt_state.hyperparams["learning_rate"][1] == 0.5


def test_members_overflow_a_capacity_under_one_name():
    with pytest.raises(et.CapacityError) as caught:
        et.evaluate(SWEEP, steered.start(SWEEP), VALID, lambda *_: {"edges": et.Demand(9, 4)})
    assert caught.value.needs == {"edges": 9}


def test_a_plan_counts_every_member():
    one, three = (et.plan(step, build, LOADER) for step in (steered.adam(), SWEEP))
    assert (three.flops, three.memory["weights"]) == (3 * one.flops, 3 * one.memory["weights"])


def start(step, **hyperparams):
    return steered.start(et.ensemble(step, 2, hyperparams=hyperparams))


SCHEDULED = models.one_device(optimizer=et.OptimizerConfig().build())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: start(steered.adam(), learning_rate=RATES), "each of the 2 members"),
        (lambda: start(steered.adam(), learning_rat=[1, 2]), "Did you mean 'learning_rate'"),
        (lambda: start(models.one_device(), learning_rate=[1, 2]), "inject_hyperparams"),
        (lambda: start(SCHEDULED, learning_rate=[1, 2]), "follows a schedule"),
        (lambda: et.member(start(steered.adam()), 2), "from 0 to 1"),
        (lambda: et.member(steered.start(steered.adam()), 0), "no members"),
        (lambda: et.member(models.linear(), 0), "whole state"),
        (lambda: SWEEP(start(steered.adam()), LOADER.batch(0)), "state has 2 members"),
        (lambda: steered.adam()(start(steered.adam()), jnp.ones(8)), r"member\(state, i\)"),
        (lambda: et.ensemble(SWEEP, 2), "already"),
        (lambda: et.alternate(SWEEP, SWEEP), r"ensemble\(alternate"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(et.InputError, match=message):
        mistake()
