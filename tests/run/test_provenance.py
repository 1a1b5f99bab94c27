"""What a configuration remembers beside its options, and what of that reaches a run."""

import dataclasses
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et

WARM_UP = "The run ends within its warm-up"


def parse(*flags):
    usual = "--steps 2 --batch-size 8 --devices 1 --quiet --run-dir run"
    return et.parse_config(et.TrainConfig, " ".join([usual, *flags]).split())


def prepare(config):
    loader = config.make_loader(np.ones(8, "f4"))
    step = config.make_step(lambda model, x, key: (model * x).mean(), loader)
    return step, step.init(jnp.ones(()), key=jax.random.key(0)), loader


def warnings_in(run_dir):
    lines = Path(run_dir, "log.txt").read_text().splitlines()
    return [line.removeprefix("Warning: ") for line in lines if line.startswith("Warning: ")]


def test_provenance_is_no_option():
    typed, settled = parse("--seed 3"), parse().settle(seed=3)
    assert (typed, repr(typed)) == (settled, repr(settled))
    assert (typed.provenance.given, settled.provenance.given) == (None, parse())
    assert "seed" in typed._asked.flags
    assert "seed" not in settled._asked.flags
    assert "seed" in dataclasses.replace(typed, steps=3)._asked.flags
    assert json.loads(json.dumps(dataclasses.asdict(settled), default=str))["seed"] == 3
    Path("a.yaml").write_text("provenance: {flags: [seed]}")
    for flags in "--provenance.flags seed", "--config a.yaml":
        with pytest.raises(SystemExit, match="2"):
            parse(flags)


def test_provenance_is_neither_stored_nor_compared_on_resuming():
    settled = parse("--stop-at 1").settle(seed=3)
    settled.fit(*prepare(settled))
    assert "provenance" not in Path("run/config.yaml").read_text()
    assert et.TrainConfig.of_run("run", as_given=True).seed == 0
    typed = parse("--seed 3")
    assert typed.fit(*prepare(typed)).stopped == "completed"
    assert "Resuming after step 1" in Path("run/log.txt").read_text()


def test_a_replaced_copy_is_stored_as_given_and_has_no_notes_of_the_original():
    settled = parse("--optimizer.warmup 9").settle(seed=3)
    with pytest.warns(et.EqtrainWarning, match=WARM_UP):
        parts = prepare(settled)
    dataclasses.replace(settled, steps=1).fit(*parts)
    given = et.TrainConfig.of_run("run", as_given=True)
    assert (given.steps, given.seed) == (1, 3)
    assert warnings_in("run") == []


def test_a_log_gets_the_warnings_before_and_during_its_own_run_alone():
    def warn(event):
        warnings.warn("During.", RuntimeWarning, stacklevel=1)

    config = parse("--optimizer.warmup 9")
    with pytest.warns(Warning) as shown:
        parts = prepare(config)
        config.settle(steps=1).fit(*parts, callbacks=[warn])
        warnings.warn("Between.", RuntimeWarning, stacklevel=1)
    config.settle(run_dir="next").fit(*prepare(parse()))
    before, during = warnings_in("run")
    assert [str(x.message) for x in shown] == [before, during, "Between."]
    assert (before.startswith(WARM_UP), during, warnings_in("next")) == (True, "During.", [])
