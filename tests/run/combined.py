"""A run that uses the means of steering and fine-tuning together. A script, to be killed."""

import os
import signal
import sys

if __name__ == "__main__":
    from tests.processes import join_pair

    join_pair(*sys.argv[3:])

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import optax

import eqtrain as et
from tests import models, processes


class Drift:
    """Keeps a sharded array, a local one and a number, and changes a frozen array with them."""

    def __init__(self):
        self.state = {"sum": None, "local": jnp.zeros(()), "calls": 0}

    def __call__(self, event):
        state, model = self.state, event.state.model
        weight = model.embedding.weight
        state["sum"] = weight if state["sum"] is None else state["sum"] + weight
        state["local"] += 1
        state["calls"] += 1
        drifted = weight + 0.01 * state["sum"] * state["calls"] * float(state["local"])
        model = eqx.tree_at(lambda x: x.embedding.weight, model, drifted)
        event.replace(dataclasses.replace(event.state, model=model))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def build():
    return et.lora(models.TokenModel(), ["up"], rank=2, key=models.KEY)


def run(run_dir, kill_at=0):
    def make_step(*trainable):
        adam = optax.inject_hyperparams(optax.adam)(learning_rate=0.05)
        options = {"layout": et.fsdp(min_size=16), "accumulate": 2, "ema": 0.5, "donate": True}
        return et.make_step(models.token_loss, adam, trainable=trainable, **options)

    def kill(event):
        if event.step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    step, loader = make_step("lora_*"), et.Loader(models.sentences(), 16)
    options = {"eval_every": 1, "checkpoint_every": 1, "partial_weights": True, "quiet": True}
    return et.fit(
        step,
        step.init(build(), key=models.KEY),
        loader,
        et.FitConfig(9, run_dir, log_every=4, **options),
        valid=lambda state: {"loss": int(state.step) % 4},
        callbacks=[et.every(2, Drift()), et.ReduceOnPlateau(patience=2), kill],
        phases={3: et.Phase(make_step("lora_*", "down"))},
    )


def assert_survives_a_kill(run_dir, unbroken):
    """Two processes, killed in the second phase, end with the weights of an unbroken pair."""
    for folder, kill_at in (run_dir, 7), (run_dir, 0), (unbroken, 0):
        pair = processes.start_pair("-m", "tests.run.combined", folder, kill_at)
        processes.finish(*pair, expect="failure" if kill_at else 0)
    for which in ("last", "best", "raw"):
        loaded = (et.load_weights(x, build(), which=which) for x in (run_dir, unbroken))
        models.assert_identical(*loaded)


if __name__ == "__main__":
    run(sys.argv[1], int(sys.argv[2]))
