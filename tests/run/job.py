"""A small run with everything that resuming must get right; also a script, for tests to kill."""

import csv
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

if __name__ == "__main__" and len(sys.argv) > 2:
    from tests.processes import join_pair

    join_pair(*sys.argv[2:])

import functools

import equinox as eqx
import jax
import numpy as np
import optax
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eqtrain as et
from eqtrain.step.state import KEY_MASK
from eqtrain.store import checksum
from eqtrain.store.migrate import SEED
from tests import models


def jitter(example, rng):
    return example | {"x": example["x"] + rng.normal(0, 0.1, (2, 6, 6)).astype("f4")}


@functools.cache
def make_step(devices=1, fsdp=False, trainable=eqx.is_inexact_array):
    layout = et.fsdp(devices, min_size=16) if fsdp else et.data_parallel(devices)
    optimizer = optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.01, 100, 0.1))
    return et.make_step(
        models.conv_loss,
        optimizer,
        layout=layout,
        ema=0.9,
        loss_scale="dynamic",
        trainable=trainable,
    )


@functools.cache
def first_state(step):
    model, model_state = models.conv_net()
    return step.init(model, key=models.KEY, model_state=model_state)


def run(run_dir=None, *, step=None, steps=20, callbacks=(), batches=None, fit=None, **options):
    step = step or make_step()
    options = {"log_every": 3, "eval_every": 5, "quiet": True} | options
    loader = batches or et.Loader(models.pictures(40), 8, transform=jitter, workers=2)
    fit = {"valid": et.Loader(models.pictures(8, seed=1), 8), "callbacks": callbacks} | (fit or {})
    return et.fit(step, first_state(step), loader, et.FitConfig(steps, run_dir, **options), **fit)


def store_as_format_2(checkpoint):
    """Rewrites a checkpoint's record as 0.2.0 would have written it."""
    path = checkpoint / "record/metadata"
    old = json.loads(path.read_text()) | {"format": 2}
    facts = old["identity"]["facts"]
    facts[SEED] = json.dumps([word ^ KEY_MASK for word in json.loads(facts[SEED])])
    del old["begun_in"], old["record_checksum"], facts["step.inexact_microbatches"]
    old["probe"]["environment"] |= {"eqtrain": "0.2.0"}
    path.write_text(json.dumps(old | {"record_checksum": checksum.of_json(old)}))


def store_as_format_1(checkpoint, totals=(), applied=0):
    """Rewrites a checkpoint's record as 0.1.0 would have written it, with this open row."""
    store_as_format_2(checkpoint)
    path = checkpoint / "record/metadata"
    record = json.loads(path.read_text())
    progress = record["progress"] | {"window": {"totals": dict(totals), "applied": applied}}
    del progress["best_loss"]
    old = {name: record[name] for name in ("arrays", "checksum", "identity")}
    old |= {"format": 1, "progress": progress, "position": record["positions"][0]}
    path.write_text(json.dumps(old | {"record_checksum": checksum.of_json(old)}))


def read_csv(path):
    """The rows of a log, without the one column that differs between equal runs."""
    with Path(path).open(newline="") as file:
        return [{k: v for k, v in row.items() if k != "time"} for row in csv.DictReader(file)]


def read_tensorboard(run_dir, split):
    folder = str(run_dir / "tensorboard" / split)
    reader = EventAccumulator(
        folder, {"scalars": 0, "images": 0}, purge_orphaned_data=False
    ).Reload()
    curves = {
        tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }
    pictures = {
        tag: [(e.step, e.encoded_image_string) for e in reader.Images(tag)]
        for tag in reader.Tags()["images"]
    }
    return curves | pictures


def assert_same_run(actual, expected):
    for split in ("train", "valid"):
        assert read_csv(actual / f"{split}.csv") == read_csv(expected / f"{split}.csv")
        assert read_tensorboard(actual, split) == read_tensorboard(expected, split)
    like = first_state(make_step())
    for which in ("last", "best"):
        states = [et.load_state(folder, like, step=which) for folder in (actual, expected)]
        models.assert_identical(*states)
    for name in ("model.h5", "best.h5"):
        weights = [
            et.load_weights(folder / name, models.conv_net()) for folder in (actual, expected)
        ]
        models.assert_identical(*weights)
    assert (actual / "summary.json").read_text() == (expected / "summary.json").read_text()
    samples = [
        sorted(path.name for path in folder.glob("samples/*")) for folder in (actual, expected)
    ]
    assert samples[0] == samples[1]


def draw(event):
    if event.step % 4 == 0:
        event.log_image("batch", np.full((2, 2), event.step % 256, np.uint8))


def idle():
    """A forked worker, which like PyTorch's ends when its parent does."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.05)


def main(options):
    """Says when it is past its first step. `signals` are sent by process `sender`, to itself."""
    signals, sender = options.pop("signals", {}), options.pop("sender", 0)
    step = make_step(options.pop("devices", 1), options.pop("fsdp", False))
    if options.pop("frozen", False):  # A small model gets a pack only with partial weights.
        step, options["partial_weights"] = make_step(trainable=("*bias",)), True
    pause, started = options.pop("pause", 0), []

    has_worker = options.pop("worker", False)

    def misbehave(event):
        if has_worker and not started:
            multiprocessing.get_context("fork").Process(target=idle, daemon=True).start()
        if not started:
            started.append(print("started", flush=True))
        time.sleep(pause)
        for name in signals.get(str(event.step), ()) if jax.process_index() == sender else ():
            os.kill(os.getpid(), getattr(signal, name))
            time.sleep(0.05)

    run(step=step, callbacks=[draw, misbehave], **options)


if __name__ == "__main__":
    with et.kit.exit_on_error():
        main(json.loads(sys.argv[1]))
