"""Changing the step or the data within one run."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.run.logs.overview import describe_phase
from eqtrain.run.phases import Stage
from tests import models
from tests.run import combined, steered
from tests.run.job import read_csv
from tests.run.steered import LOADER

HEAD, WHOLE = steered.adam(trainable=("layers.1",), ema=0.5), steered.adam(0.01, ema=0.5)
LARGER = et.Loader(models.points(32, seed=2), 16)
PHASES = {"1ep": et.Phase(step=WHOLE), 6: et.Phase(batches=LARGER)}


def unfrozen_by_hand():
    model = models.mlp()
    is_head = jax.tree.map_with_path(lambda path, _: "[1]" in jax.tree_util.keystr(path), model)
    batches = map(LOADER.batch, range(4))
    model, (head, _) = steered.plain_loop(model, optax.adam(0.05), batches, trainable=is_head)
    # The head goes on with its own Adam, and the rest begins with another.
    labels = jax.tree.map(lambda x: "head" if x else "body", is_head)
    labels = eqx.filter(labels, jax.tree.map(eqx.is_array, model))
    optimizer = optax.partition(dict.fromkeys(("head", "body"), optax.adam(0.01)), lambda _: labels)
    opt_state = optimizer.init(eqx.filter(model, eqx.is_array))
    own = opt_state.inner_states["head"]
    own = jax.tree.unflatten(jax.tree.structure(own), jax.tree.leaves(head))
    opt_state = opt_state._replace(inner_states=opt_state.inner_states | {"head": own})
    batches = [LOADER.batch(4), LOADER.batch(5), LARGER.batch(6), LARGER.batch(7)]
    return steered.plain_loop(model, optimizer, batches, opt_state)[0]


@pytest.mark.parametrize("fuse", [1, 5])
def test_unfreezing_and_a_larger_batch(tmp_path, fuse):
    def run(run_dir, config):
        config |= {"fuse": fuse, "eval_every": 5}
        return steered.fit(run_dir, step=HEAD, config=config, phases=PHASES)

    result = steered.assert_pauses_change_nothing(tmp_path, run, [3, 4, 5, 6])
    models.assert_close(result.state.model, unfrozen_by_hand())
    rows = read_csv(result.run_dir / "train.csv")
    assert [float(row["learning_rate"]) for row in rows] == pytest.approx([0.05, 0.01, 0.01])
    log = (result.run_dir / "log.txt").read_text()
    assert "after step 4: 41 trainable, 0 frozen" in log
    assert "Starting afresh: 4 of the 9 arrays of ScaleByAdamState, the learning rate." in log


def test_the_best_state_and_a_fallback_may_be_of_an_earlier_phase(tmp_path):
    def run(name):
        options = {"valid": lambda state: {"loss": state.step}, "config": {"checkpoint_every": 4}}
        return steered.fit(tmp_path / name, step=HEAD, phases={4: PHASES["1ep"]}, **options)

    unbroken = run("a")
    models.assert_identical(unbroken.best_state, steered.fit(step=HEAD, steps=2).state)
    (tmp_path / "a/checkpoints/8/record/metadata").write_text("{")
    with pytest.warns(et.EqtrainWarning, match="Falling back to step 4"):
        models.assert_identical(run("a").state, unbroken.state)


@pytest.mark.parametrize("fail_at", [2, 3, 4, 5])
def test_iterables_resume_around_the_start_of_a_phase(tmp_path, fail_at):
    first, second = ([loader.batch(n) for n in range(4)] for loader in (LOADER, LARGER))
    phases, seen = {2: et.Phase(step=WHOLE), 4: et.Phase(batches=second)}, {}

    def look(event):
        seen[event.step] = np.asarray(event.batch["y"]).tolist()

    def fail(event):
        if event.step == fail_at:
            raise RuntimeError

    def run(callback, **config):
        options = {"batches": first, "phases": phases, "callbacks": [callback], "config": config}
        return steered.fit(tmp_path, step=HEAD, steps=None, **options)

    with pytest.raises(RuntimeError):
        run(fail)
    run(look, stop_at=fail_at)
    assert run(look).stopped == "data ended"
    assert list(seen.values()) == [x["y"].tolist() for x in (first + second)[fail_at - 1 :]]


def test_a_phase_may_be_added_ahead_of_a_run_but_not_behind_it(tmp_path):
    steered.fit(tmp_path, step=HEAD, steps=4)
    extended = steered.fit(tmp_path, step=HEAD, phases=PHASES)
    models.assert_close(extended.state.model, unfrozen_by_hand())
    with pytest.raises(et.InputError, match=r"phases so far: stored \[4, 6\], given \[3, 6\]"):
        steered.fit(tmp_path, step=HEAD, phases={3: PHASES["1ep"], 6: PHASES[6]})


def test_a_changed_rate_of_a_later_phase_takes_effect(tmp_path):
    steered.fit(tmp_path, step=HEAD, steps=5, phases={4: et.Phase(step=WHOLE)})
    changed = {"step": HEAD, "phases": {4: et.Phase(steered.adam(ema=0.5))}}
    with pytest.raises(et.InputError, match=r"learning_rate: stored 0\.01, given 0\.05"):
        steered.fit(tmp_path, **changed)
    result = steered.fit(tmp_path, **changed, config={"accept_changes": True})
    assert result.train["learning_rate"] == pytest.approx(0.05)


def test_an_error_in_the_first_step_of_a_phase_loses_nothing(tmp_path):
    broken = models.one_device(lambda model, batch, key: batch["typo"], optax.adam(0.1))
    with pytest.raises(KeyError):
        steered.fit(tmp_path, step=HEAD, valid=None, phases={4: et.Phase(broken)})
    mended = steered.fit(tmp_path, step=HEAD, valid=None, phases=PHASES)
    models.assert_close(mended.state.model, unfrozen_by_hand())


def test_a_phase_extends_a_run_whose_data_ended(tmp_path):
    options = {"batches": [LOADER.batch(0)] * 2, "steps": None}
    steered.fit(tmp_path, **options)
    assert (
        steered.fit(tmp_path, phases={2: et.Phase(batches=[LOADER.batch(1)])}, **options).step == 3
    )


def test_a_phase_has_the_horizon_of_its_own_schedule():
    constant, cosine = (
        models.one_device(optimizer=et.OptimizerConfig(schedule=shape).build(8))
        for shape in ("constant", "cosine")
    )
    result = steered.fit(
        step=constant, steps=5, valid=None, phases={2: et.Phase(cosine, restart_schedule=False)}
    )
    assert result.train["learning_rate"] == pytest.approx(1e-3 / 2)


def test_adopting_keeps_only_what_is_of_the_same_kind():
    state = steered.fit(step=WHOLE).state
    other = optax.inject_hyperparams(optax.lion)(learning_rate=0.3)
    step = et.make_step(models.squared_error, other, layout=et.fsdp(2, min_size=8), loss_scale=4.0)
    adopted = step.adopt(state)
    models.assert_identical((adopted.model, adopted.key), (state.model, state.key))
    lion = adopted.opt_state.inner_state[0]
    assert (adopted.step, lion.count, adopted.loss_scale.value, adopted.ema_model) == (
        8,
        0,
        4,
        None,
    )
    assert not any(x.any() for x in jax.tree.leaves(lion.mu))
    assert [x.sharding for x in jax.tree.leaves(eqx.filter(adopted, eqx.is_array))] == (
        step.layout.shardings(adopted)
    )
    models.assert_identical(WHOLE.adopt(state), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": {4: PHASES[6], "1ep": PHASES[6]}}, "both start after step 4"),
        ({"phases": {4: WHOLE}}, r"Phase\(step="),
        ({"phases": {"soon": PHASES[6]}}, "Give steps"),
        ({"phases": {4: et.Phase(batches=models.points())}}, "Loader"),
        ({"phases": {4: et.Phase(steered.adam(trainable=("head",)))}}, "'head' matches no array"),
        ({"phases": {4: et.Phase(et.ensemble(WHOLE, 2))}}, "2 members"),
        ({"phases": PHASES, "retry": lambda needs: HEAD}, "`retry` of its own"),
    ],
)
def test_a_phase_that_cannot_work_is_refused_before_the_run(tmp_path, options, message):
    with pytest.raises(et.InputError, match=message):
        steered.fit(tmp_path, step=HEAD, **options)
    assert not list(tmp_path.iterdir())


def test_a_phase_beyond_the_end_is_pointed_out():
    with pytest.warns(et.EqtrainWarning, match="phase 6 never starts"):
        steered.fit(step=HEAD, steps=6, phases=PHASES)


@pytest.mark.slow
def test_lora_in_phases_under_fsdp_on_two_processes_survives_a_kill(tmp_path):
    combined.assert_survives_a_kill(tmp_path / "killed", tmp_path / "unbroken")
    logs = [read_csv(tmp_path / name / "train.csv") for name in ("killed", "unbroken")]
    assert logs[0] == logs[1]


def drawn_loss(model, batch, key):
    assert batch is None
    return (model - jax.random.normal(key)) ** 2


@pytest.mark.parametrize(("devices", "fuse"), [(1, 1), (4, 3)])
def test_without_data_the_loss_draws_from_its_key(tmp_path, devices, fuse):
    step = et.make_step(drawn_loss, optax.sgd(0.25), layout=et.data_parallel(devices))

    def run(run_dir, config):
        state, config = step.init(jnp.ones(()), key=models.KEY), config | {"fuse": fuse}
        options = {"batches": None, "valid": [None], "config": config}
        return steered.fit(run_dir, step=step, state=state, **options)

    expected = 1
    for n in range(8):
        expected = (expected + jax.random.normal(jax.random.fold_in(models.RUN_KEY, n))) / 2
    result = steered.assert_pauses_change_nothing(tmp_path, run, [4])
    models.assert_close(result.state.model, expected)


def test_without_data_there_is_nothing_to_split():
    for options in ({"accumulate": 2}, {"loss_fn": et.per_example(drawn_loss)}):
        step = models.one_device(**{"loss_fn": drawn_loss} | options)
        with pytest.raises(et.InputError, match="Without data"):
            step(step.init(jnp.ones(()), key=models.KEY), None)


@pytest.mark.parametrize(
    ("optimizer", "said"),
    [
        (optax.adam(0.01), "Kept: the model, the optimiser's state."),
        (
            optax.chain(optax.clip(1.0), optax.adam(0.01)),
            "Kept: the model. Starting afresh: the optimiser's state.",
        ),
        (
            optax.adam(optax.constant_schedule(0.01)),
            "Kept: the model, ScaleByAdamState. Starting afresh: ScaleByScheduleState.",
        ),
        (
            optax.inject_hyperparams(optax.sgd)(0.01),
            "Kept: the model. Starting afresh: the learning rate.",
        ),
    ],
)
def test_a_phase_says_what_it_keeps(optimizer, said):
    old, new = (models.one_device(optimizer=x) for x in (optax.adam(0.1), optimizer))
    state = new.init(models.linear(), key=models.KEY)
    stages = (Stage(start, step, None, None, 0) for start, step in [(0, old), (4, new)])
    assert describe_phase(*stages, state).endswith(said)


def test_the_raw_weights_are_the_last_after_a_phase_without_an_ema(tmp_path):
    last = steered.fit(tmp_path, step=WHOLE, phases={4: et.Phase(steered.adam())}).state.model
    models.assert_identical(et.load_weights(tmp_path, last, which="raw"), last)
