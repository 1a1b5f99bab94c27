"""Real processes, really killed."""

import io
import json
import multiprocessing
import os
import signal
import sys
import time

import h5py
import pytest

import eqtrain as et
from tests import models, processes
from tests.models import assert_close
from tests.run import job, killing
from tests.run.killing import arguments, saved_steps
from tests.run.test_fit import small_fit

pytestmark = pytest.mark.usefixtures("hang_ups")


@pytest.mark.endurance
@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    broken, homes = tmp_path / "broken", [tmp_path / "home"]
    options, tally = killing.kill_repeatedly(broken, homes, killing.kills(5, share=0.3))
    assert tally["during a save"]
    processes.run(*arguments(broken, **options))
    job.run(tmp_path / "unbroken", callbacks=[job.draw], **options)
    job.assert_same_run(broken, tmp_path / "unbroken")
    assert not killing.is_saving(broken)


@pytest.mark.endurance
@pytest.mark.slow
@pytest.mark.skipif("EQTRAIN_KILLS" not in os.environ, reason="is part of `nox -s soak`")
def test_a_run_that_also_loses_files_ends_with_the_same_weights(tmp_path):
    broken, homes, count = tmp_path / "broken", [tmp_path / "home"], killing.kills(0, share=0.4)
    options, tally = killing.kill_repeatedly(broken, homes, count, harms=True, frozen=True)
    for name in "broken", "unbroken":
        processes.run(*arguments(tmp_path / name, **options))
    for name in "model.h5", "best.h5", "raw.h5":
        with h5py.File(broken / name) as found, h5py.File(tmp_path / "unbroken" / name) as wanted:
            models.assert_identical(*({k: x[...] for k, x in f.items()} for f in (found, wanted)))
    assert tally["files harmed"] > count / 2


@pytest.mark.endurance
@pytest.mark.slow
def test_two_processes_that_are_killed_end_as_unbroken_ones(tmp_path):
    homes, count = [tmp_path / "host0", tmp_path / "host1"], killing.kills(2, share=0.1)
    options, _ = killing.kill_repeatedly(tmp_path / "broken", homes, count, devices=2, fsdp=True)
    for name in ("broken", "unbroken"):
        processes.finish(*killing.launch(tmp_path / name, homes, **options))
    job.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_hang_up_or_a_warning_saves_even_if_sigterm_follows(tmp_path, number):
    def callback(event):
        for each in (number, number, signal.SIGTERM):
            signal.raise_signal(each)
            time.sleep(0.3)

    with pytest.raises(SystemExit, match=str(128 + number)):
        small_fit(3, tmp_path, fit={"callbacks": [callback]})
    assert (saved_steps(tmp_path), signal.getsignal(number)) == ([1], signal.SIG_DFL)


def test_a_program_keeps_its_own_handler_of_sigusr1():
    calls = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: calls.append("called"))
    try:
        small_fit(3, fit={"callbacks": [lambda event: signal.raise_signal(signal.SIGUSR1)]})
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(calls) == 3


def test_a_pipe_that_ctrl_c_broke_does_not_prevent_the_save(tmp_path, monkeypatch):
    class Broken(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    def interrupt(event):
        monkeypatch.setattr(sys, "stderr", Broken())
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(et.Interrupted):
        small_fit(3, tmp_path, quiet=False, log_every=1, fit={"callbacks": [interrupt]})
    assert saved_steps(tmp_path) == [1]
    assert "Stopped after step 1 (SIGINT)" in (tmp_path / "log.txt").read_text()


def handlers():
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return [signal.getsignal(number) for number in numbers], blocked


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_have_neither_our_handlers_nor_our_lock(tmp_path):
    context, usual, seen, lasting = multiprocessing.get_context("fork"), handlers(), [], []

    def callback(event):
        with context.Pool(2) as pool:  # Leaving this sends its workers SIGTERM.
            seen.append(pool.apply(handlers))
        lasting.append(context.Process(target=time.sleep, args=[300]))
        lasting[-1].start()

    try:
        assert small_fit(2, tmp_path, fit={"callbacks": [callback]}).stopped == "completed"
        assert small_fit(3, tmp_path).step == 3
    finally:
        for child in lasting:
            child.terminate()
            child.join()
    assert [child.exitcode for child in lasting] == [-signal.SIGTERM] * 2
    assert seen == [usual] * 2
    assert handlers() == usual


def test_sigterm_and_its_echo_finish_the_step_and_save(tmp_path):
    processes.run(*arguments(tmp_path, signals={4: ["SIGTERM", "SIGTERM"]}), expect=143)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["step"], summary["stopped"], saved_steps(tmp_path)) == (4, "SIGTERM", [4])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_ignored_signal_stays_ignored(number):
    previous = signal.signal(number, signal.SIG_IGN)
    try:
        result = small_fit(3, fit={"callbacks": [lambda event: signal.raise_signal(number)]})
        assert (result.state.step, signal.getsignal(number)) == (3, signal.SIG_IGN)
    finally:
        signal.signal(number, previous)


@pytest.mark.slow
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
