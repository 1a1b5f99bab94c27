"""Training through PyTorch's real data loaders, whose workers are forked. This is also a script."""

import os
import signal
import sys
import time

import pytest

import eqtrain as et
from tests import models, processes
from tests.run.job import read_csv
from tests.run.killing import saved_steps

torch = pytest.importorskip("torch")
stateful = pytest.importorskip("torchdata.stateful_dataloader")

pytestmark = pytest.mark.filterwarnings("ignore", "error::eqtrain.EqtrainWarning")

STEPS = 40


def fit(run_dir, cls=stateful.StatefulDataLoader, callbacks=(), **options):
    data = models.points(4 * STEPS)
    examples = [{"x": x, "y": y} for x, y in zip(data["x"], data["y"], strict=True)]
    shuffling = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
    batches = cls(examples, 4, num_workers=2, multiprocessing_context="fork", **shuffling)
    step, config = models.one_device(), et.FitConfig(STEPS, run_dir, 3, quiet=True, **options)
    state = step.init(models.linear(), key=models.KEY)
    return et.fit(step, state, batches, config, callbacks=callbacks)


def test_a_stateful_loader_resumes_exactly_after_signals_to_its_whole_group(tmp_path):
    saved = [0]
    for number in (signal.SIGINT, signal.SIGTERM):
        process = processes.start(__file__, tmp_path / "broken", start_new_session=True)
        while (line := process.stdout.readline()) != "training\n":
            assert line
        os.killpg(process.pid, number)
        processes.finish(process, expect=128 + number)
        saved.append(saved_steps(tmp_path / "broken")[-1])
    assert saved[0] < saved[1] < saved[2] < STEPS
    models.assert_identical(*(fit(tmp_path / name).state for name in ("broken", "unbroken")))
    assert read_csv(tmp_path / "broken/train.csv") == read_csv(tmp_path / "unbroken/train.csv")


def test_a_plain_loader_with_a_seed_resumes_exactly(tmp_path):
    plain = torch.utils.data.DataLoader
    assert fit(tmp_path, plain, stop_at=5).step == 5
    models.assert_identical(fit(tmp_path, plain).state, fit(None, plain).state)


if __name__ == "__main__":

    def ask_for_the_signal(event):
        # The workers go idle first. A busy one may die with a lock that PyTorch needs to exit.
        time.sleep(0.3)
        print("training", flush=True)
        time.sleep(0.5)

    with et.kit.exit_on_error():
        fit(sys.argv[1], callbacks=[et.every(3, ask_for_the_signal)])
