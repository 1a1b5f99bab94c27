"""Real processes, really killed."""

import json
import os
import random
import signal
import time

import pytest

import eqtrain as et
from tests import processes
from tests.models import assert_close
from tests.run import job
from tests.run.test_fit import small_fit

KILLS = int(os.environ.get("EQTRAIN_KILLS", "5"))


def arguments(run_dir, **options):
    return job.__file__, json.dumps({"run_dir": str(run_dir), **options})


def saved_steps(run_dir):
    return sorted(int(p.name) for p in run_dir.glob("checkpoints/*") if p.name.isdecimal())


def is_saving(run_dir):
    return any(run_dir.glob("checkpoints/*tmp*"))


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.001)


@pytest.mark.endurance
@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    options = {"steps": 30 * KILLS, "checkpoint_every": 7, "eval_every": 10}
    broken, rng, during_a_save = tmp_path / "broken", random.Random(0), 0
    for kill in range(KILLS):
        process = processes.start(*arguments(broken, pause=0.04, **options))
        while (line := process.stdout.readline()) != "started\n":
            assert line, "The run ended by itself."
        time.sleep(rng.uniform(0, 1))
        if kill % 5 == 4:
            process.terminate()
            processes.finish(process, expect=143)
        else:
            if kill % 2:
                wait_until(lambda: is_saving(broken), process)
                time.sleep(rng.uniform(0, 0.02))
            process.kill()
            processes.finish(process, expect=-signal.SIGKILL)
            during_a_save += is_saving(broken)
        if steps := saved_steps(broken):
            like = job.first_state(job.make_step())
            assert et.load_state(broken, like, step=steps[-1]).step == steps[-1]
    assert during_a_save
    print(f"{KILLS} kills, {during_a_save} of them during a save")
    processes.run(*arguments(broken, **options))
    job.run(tmp_path / "unbroken", callbacks=[job.draw], **options)
    job.assert_same_run(broken, tmp_path / "unbroken")
    assert not is_saving(broken)


def test_sigterm_finishes_the_step_and_saves(tmp_path):
    processes.run(*arguments(tmp_path, signals={4: ["SIGTERM"]}), expect=143)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["step"], summary["stopped"], saved_steps(tmp_path)) == (4, "SIGTERM", [4])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_ignored_signal_stays_ignored(number):
    previous = signal.signal(number, signal.SIG_IGN)
    try:
        result = small_fit(3, fit={"callbacks": [lambda event: signal.raise_signal(number)]})
        assert (result.state.step, signal.getsignal(number)) == (3, signal.SIG_IGN)
    finally:
        signal.signal(number, previous)


def test_a_second_signal_exits_at_once(tmp_path):
    processes.run(*arguments(tmp_path, signals={4: ["SIGTERM", "SIGINT"]}), expect=-signal.SIGINT)
    assert saved_steps(tmp_path) == []


@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_a_step_that_hangs(tmp_path):
    script = """
import jax, eqtrain as et
from tests import models
def hang(event):
    forever = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x * x, x))
    forever(0.0).block_until_ready()
    print("hanging", flush=True)
    forever(1.0).block_until_ready()
step = models.one_device()
state = step.init(models.linear(), key=models.KEY)
et.fit(step, state, [models.points()], et.FitConfig(1), callbacks=[hang])
"""
    process = processes.start("-c", script)
    for awaited in ("hanging", "Finishing the step"):
        while awaited not in (line := process.stdout.readline()):
            assert line
        time.sleep(0.5)
        process.terminate()
    process.communicate(timeout=60)
    assert process.returncode in (143, -signal.SIGTERM)


@pytest.mark.slow
def test_two_processes_stop_together_and_one_device_carries_on(tmp_path):
    options = {"steps": 60, "eval_every": 20, "checkpoint_every": 4}
    pair = {"devices": 4, "fsdp": True, "quiet": False, "signals": {7: ["SIGTERM"]}, "sender": 1}
    launched = processes.start_pair(*arguments(tmp_path / "a", **options, **pair))
    first, second = processes.finish(*launched, expect=143)
    assert "4 × cpu in 2 processes" in first
    assert "step" not in second
    assert 7 <= saved_steps(tmp_path / "a")[-1] < 60

    resumed, unbroken = (job.run(tmp_path / name, **options) for name in "ab")
    assert_close(resumed.state, unbroken.state)
    for split in ("train", "valid"):
        a, b = (job.read_csv(tmp_path / name / f"{split}.csv") for name in "ab")
        assert [row["step"] for row in a] == [row["step"] for row in b]
        assert [float(r["loss"]) for r in a] == pytest.approx(
            [float(r["loss"]) for r in b], abs=1e-5
        )
