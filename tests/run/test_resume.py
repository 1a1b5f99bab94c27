"""Interruption does not change the result."""

import contextlib
import logging
import shutil
import signal
import sys
import time
import warnings

import equinox as eqx
import jax
import numpy as np
import pytest

import eqtrain as et
from tests import disk, models
from tests.models import KEY, assert_close, assert_identical, points
from tests.run import job
from tests.run.test_fit import small_fit


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    job.run(folder, callbacks=[job.draw])
    return folder


@pytest.fixture(scope="module")
def paused_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paused")
    job.run(folder, callbacks=[job.draw], stop_at=7, checkpoint_every=4)
    return folder


@pytest.fixture
def paused(paused_original, tmp_path):
    """A copy of a run with checkpoints at steps 4, 5 and 7."""
    return shutil.copytree(paused_original, tmp_path, dirs_exist_ok=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_pausing_anywhere_changes_neither_the_state_nor_the_logs(tmp_path, unbroken):
    for stop_at in (1, 3, 4, 5, 11, 19, None, None):
        assert job.run(tmp_path, callbacks=[job.draw], stop_at=stop_at).step == (stop_at or 20)
    job.assert_same_run(tmp_path, unbroken)


def test_after_a_crash_the_logs_show_each_step_once(paused, unbroken):
    class Killed(BaseException):
        """Unlike an error, this leaves no checkpoint."""

    def crash(event):
        if event.step == 13:
            raise Killed

    with pytest.raises(Killed):
        job.run(paused, callbacks=[job.draw, crash], eval_every=None, log_every=1)
    for log in [paused / "train.csv", max(paused.glob("tensorboard/train/*"))]:
        log.write_bytes(log.read_bytes()[:-7])
    job.run(paused, callbacks=[job.draw])
    job.assert_same_run(paused, unbroken)


def test_resuming_reads_no_batch_again(paused):
    read = []

    def transform(example, rng):
        read.append(example)
        return example

    job.run(
        paused, steps=9, batches=et.Loader(models.pictures(40), 8, transform=transform, workers=0)
    )
    assert len(read) == 2 * 8


@pytest.mark.slow
def test_a_checkpoint_moves_between_devices_and_layouts(tmp_path, unbroken):
    saved = job.run(tmp_path, step=job.make_step(8, fsdp=True), stop_at=7).state
    for like in (job.first_state(job.make_step(2)), eqx.filter_eval_shape(lambda: saved)):
        assert_identical(et.load_state(tmp_path, like), saved)
    job.run(tmp_path, step=job.make_step(2), stop_at=14)
    final = job.run(tmp_path).state
    assert_close(final, et.load_state(unbroken, final))


def largest_file(folder):
    return max(
        (path for path in folder.rglob("*") if path.is_file()), key=lambda p: p.stat().st_size
    )


def overwrite_bytes(checkpoint):
    """Spoils the middle of every data file, which leaves their sizes and the metadata sound."""
    for path in checkpoint.glob("state/ocdbt.process_0/d/*"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0xFF
        path.write_bytes(data)


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "no record": lambda folder: shutil.rmtree(folder / "record"),
    "no arrays": lambda folder: shutil.rmtree(folder / "state"),
    "truncated": lambda folder: largest_file(folder / "state/ocdbt.process_0").write_bytes(b"x"),
    "overwritten": overwrite_bytes,
    "altered record": lambda folder: replace_in(
        folder / "record/metadata", '"stale": 0', '"stale": 1'
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(paused, unbroken, damage):
    DAMAGE[damage](paused / "checkpoints" / "7")
    assert et.load_state(paused, job.first_state(job.make_step()), step="best").step == 5
    with pytest.warns(et.EqtrainWarning, match="7 is damaged.*Falling back to step 5"):
        job.run(paused, callbacks=[job.draw])
    job.assert_same_run(paused, unbroken)
    assert (paused / "checkpoints" / "7.damaged").is_dir()


def test_with_no_sound_checkpoint_nothing_is_touched(paused):
    for checkpoint in (paused / "checkpoints").iterdir():
        DAMAGE["no arrays"](checkpoint)
    before = contents(paused)
    with pytest.raises(et.InputError, match="no checkpoint that can be read"):
        job.run(paused)
    assert contents(paused) == before


@pytest.mark.parametrize("largest", [100, 1000, 5000])
def test_a_full_disk_is_explained_and_spoils_nothing(paused, unbroken, largest):
    with contextlib.ExitStack() as stack:
        fill = et.every(9, lambda event: stack.enter_context(disk.full_beyond(largest)))
        with pytest.raises(et.StorageError, match=r"Could not write .*before is intact"):
            job.run(paused, callbacks=[job.draw, fill], checkpoint_every=4)
    job.run(paused, callbacks=[job.draw])
    job.assert_same_run(paused, unbroken)


def test_a_failed_run_leaves_the_process_as_it_was_and_does_not_sleep(paused, monkeypatch):
    def settings():
        hooks = sys.unraisablehook, sys.excepthook, warnings.showwarning
        return hooks, list(warnings.filters), list(logging.getLogger("absl").filters)

    def check_then_fail(event):
        assert sys.unraisablehook is before[0][0]
        monkeypatch.setattr(time, "sleep", slept.append)
        raise RuntimeError("out of luck")

    before, slept = settings(), []
    with pytest.raises(RuntimeError, match="out of luck"):
        job.run(paused, callbacks=[check_then_fail])
    assert (settings(), slept) == (before, [])
    assert sys.modules.get("torch", True) is not None


def test_unreadable_data_loses_no_step(tmp_path):
    def batches():
        yield from [points()] * 3
        raise OSError("the share is gone")

    with pytest.raises(OSError, match="the share is gone"):
        small_fit(10, tmp_path, batches=batches())
    expected = small_fit(3, batches=[points()] * 3).state
    assert_identical(et.load_state(tmp_path, expected), expected)


def test_extending_a_run_costs_no_patience_and_no_picture_of_the_users(tmp_path):
    options = {"eval_every": 5, "patience": 2, "fit": {"valid": lambda state: {"loss": state.step}}}
    small_fit(7, tmp_path, **options)
    et.save_image(picture := tmp_path / "samples" / "figure_20261225.png", np.zeros((2, 2)))
    assert small_fit(30, tmp_path, **options).step == small_fit(30, **options).step == 15
    assert picture.exists()


def test_a_second_live_run_is_refused(tmp_path):
    def intrude(event):
        with pytest.raises(et.InputError, match="Another run is live"):
            small_fit(2, tmp_path)
        event.stop("it was refused")

    assert small_fit(2, tmp_path, fit={"callbacks": [intrude]}).stopped == "it was refused"


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml", "log.txt", "checkpoints/1/a"])
def test_a_folder_that_holds_something_else_is_never_touched(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine: true")
    with pytest.raises(et.InputError, match="is no eqtrain run"):
        small_fit(2, tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine: true"}


def test_weights_without_checkpoints_are_not_overwritten(paused):
    shutil.rmtree(paused / "checkpoints")
    with pytest.raises(et.InputError, match="trained weights but no checkpoint"):
        job.run(paused)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("config.yaml", "eqtrain_run: 1", "eqtrain_run: 4"),
        ("checkpoints/7/record/metadata", '"format": 3', '"format": 4'),
    ],
)
def test_a_newer_format_is_refused(paused, file, old, new):
    replace_in(paused / file, old, new)
    with pytest.raises(et.InputError, match=r"format version 4.*Upgrade eqtrain"):
        job.run(paused)


class Counting:
    """An iterator of the kind that Grain makes."""

    def __init__(self):
        self.n = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.n += 1
        return points(seed=self.n)

    def get_state(self):
        return bytes([self.n])

    def set_state(self, state):
        (self.n,) = state


class Stateful:
    """An iterable of the kind that torchdata and Hugging Face make."""

    n = 0

    def __iter__(self):
        while True:
            self.n += 1
            yield points(seed=self.n)

    def state_dict(self):
        return {"n": np.int64(self.n)}

    def load_state_dict(self, state):
        self.n = state["n"]


def generated(seeds=range(9)):
    return (points(seed=n) for n in seeds)


@pytest.mark.parametrize("make", [Counting, Stateful, lambda: list(generated()), generated])
def test_an_iterables_position_is_restored(tmp_path, make):
    def interrupt(event):
        if event.step == 5:
            signal.raise_signal(signal.SIGINT)

    small_fit(8, tmp_path, batches=make(), stop_at=2)
    with pytest.raises(KeyboardInterrupt) as interruption:
        small_fit(8, tmp_path, batches=make(), fit={"callbacks": [interrupt]})
    assert_identical(interruption.value.state, small_fit(5, batches=make()).state)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_identical(
        small_fit(8, tmp_path, batches=make()).state, small_fit(8, batches=make()).state
    )


class Awkward(Stateful):
    def __init__(self, extra):
        self.extra = extra

    def state_dict(self):
        return {"n": self.n, "extra": self.extra}

    def load_state_dict(self, state):
        self.n, self.extra = state["n"], state["extra"]


def test_an_iterables_state_comes_back_with_its_types(tmp_path):
    extra = {
        1: (2, [3.5, None]),
        (4, "a"): {b"\xff"},
        "rng": np.arange(6, dtype="u4").reshape(2, 3),
    }
    small_fit(4, tmp_path, batches=Awkward(extra), stop_at=2)
    small_fit(4, tmp_path, batches=(batches := Awkward(None)))
    assert (repr(batches.extra), batches.n) == (repr(extra), 4)


def test_an_iterable_whose_state_cannot_be_stored_is_read_again(tmp_path):
    small_fit(2, tmp_path, batches=Awkward(range(3)))
    assert_identical(*(small_fit(4, x, batches=Awkward(range(3))).state for x in (tmp_path, None)))


def test_pausing_on_the_last_batch_still_ends_the_log(tmp_path):
    for stop_at in (3, None):
        result = small_fit(None, tmp_path, batches=[points()] * 3, stop_at=stop_at)
    assert (result.stopped, len(job.read_csv(tmp_path / "train.csv"))) == ("data ended", 1)


@pytest.mark.parametrize(
    ("seeds", "problem", "taken"),
    [
        ([9, 8, 7], "batch 1 is another", [9, 8]),
        ([0, 1, 2, 9, 8, 7], "batch 4 is another", [9, 8]),
        ([0, 1, 2], "only 3 now", None),
    ],
)
def test_a_generator_of_other_batches_is_refused_until_accepted(tmp_path, seeds, problem, taken):
    small_fit(7, tmp_path, batches=generated(), stop_at=5)
    before = (tmp_path / "log.txt").read_text()
    with pytest.raises(et.InputError, match=f"5 batches.*{problem}"):
        small_fit(7, tmp_path, batches=generated(seeds))
    assert (tmp_path / "log.txt").read_text() == before
    if taken:
        small_fit(7, tmp_path, batches=generated(seeds), stop_at=6, accept_changes=True)
        resumed = small_fit(7, tmp_path, batches=generated(seeds))
        assert_identical(resumed.state, small_fit(7, batches=generated([*range(5), *taken])).state)


def test_a_generator_may_round_otherwise_and_a_finished_run_does_not_read_it(tmp_path):
    small_fit(4, tmp_path, batches=generated(), stop_at=2)
    rounded = (jax.tree.map(lambda x: np.nextafter(x, 9), batch) for batch in generated())
    assert small_fit(4, tmp_path, batches=rounded).step == 4
    assert small_fit(4, tmp_path, batches=iter([])).step == 4


def test_unusual_leaves_survive_a_checkpoint(tmp_path):
    model = {
        "linear": models.linear(),
        "half": jax.numpy.arange(3, dtype="bfloat16") / 3,
        "a/b": np.array([True, False]),
        "empty": np.zeros((0, 2), "f4"),
        "keys": jax.random.split(KEY),
        "complex": np.array([1j], "c8"),
    }
    step = models.one_device(
        lambda m, batch, key: models.squared_error(m["linear"], batch, key), freeze=["half"]
    )
    state = step.init(model, key=KEY)
    result = et.fit(step, state, [points()], et.FitConfig(1, tmp_path, quiet=True))
    assert_identical(et.load_state(tmp_path, state), result.state)
    assert_identical(et.load_weights(tmp_path / "model.h5", model), result.state.model)
