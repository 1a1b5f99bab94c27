"""Against values that LagrangeBench computed."""

import dataclasses
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain.recipes.particles import metrics
from eqtrain.recipes.particles.config import PRESETS, Config, FeatureConfig, ModelConfig
from eqtrain.recipes.particles.data import complete_config, make_case, open_split, x64_if_requested
from eqtrain.recipes.particles.loss import push_forward, weighted_error
from eqtrain.recipes.particles.models.gns import GNS
from eqtrain.recipes.particles.models.linear import Linear
from eqtrain.recipes.particles.neighbours import Sizes
from eqtrain.recipes.particles.rollout import RolloutRunner
from eqtrain.recipes.particles.trajectories import Pieces, Windows, padded
from tests.models import KEY

pytestmark = [pytest.mark.reference, pytest.mark.slow]


class Stored:
    def __init__(self, folder, float64):
        self.folder, self.settings = folder, json.loads((folder / "case.json").read_text())
        with np.load(folder / "expected.npz", allow_pickle=False) as file:
            self.arrays = dict(file)
        names = "input_seq_length", "noise_std", "isotropic_norm", "magnitude_features"
        features = FeatureConfig(
            **dict(zip(vars(FeatureConfig()), map(self.settings.get, names), strict=True))
        )
        config = Config(data=folder, features=features, float64=float64, run_force_file=True)
        self.config = complete_config(config)
        self.case = make_case(self.config)
        self.real = self.arrays["particle_type"] != -1
        self.capacity = Sizes(len(self.real) ** 2, len(self.real) ** 2)

    def __getitem__(self, name):
        return jnp.asarray(self.arrays[name], self.case.dtype)

    @property
    def window(self):
        return self["window"].swapaxes(0, 1), jnp.asarray(self.arrays["particle_type"], "i4")

    def check(self, name, actual, tolerance=1e-9, rows=...):
        expected = self.arrays[name] if isinstance(name, str) else np.array(name)
        error = np.abs(np.reshape(actual, expected.shape) - expected)[rows].max()
        allowed = tolerance if self.config.float64 else 1e-3
        assert error <= allowed * np.abs(expected[rows]).max(), name

    def gns(self, prefix="gns.weights"):
        sizes = self.settings["gns"]
        config = ModelConfig(
            width=sizes["latent"],
            depth=sizes["mp_steps"],
            mlp_layers=sizes["mlp_layers"],
            embedding=sizes["embedding"],
        )
        words = {"blocks.": "block", "layers.": "layer", "norm.weight": "norm.scale"}
        words |= {"norm.bias": "norm.offset", "weight": "w", "bias": "b"}

        def fill(key_path, leaf):
            path = jax.tree_util.keystr(key_path, simple=True, separator=".")
            for ours, theirs in words.items():
                path = path.replace(ours, theirs)
            assert self.arrays[f"{prefix}.{path}"].shape == leaf.shape
            return self[f"{prefix}.{path}"]

        return jax.tree.map_with_path(fill, eqx.filter_eval_shape(GNS, config, self.case, key=KEY))

    def loss(self, model, window, types, unrolls=0):
        case, known = self.case, self.case.features.history
        history = window[:known]
        if unrolls:
            history, _ = push_forward(model, case, window, types, unrolls, self.capacity)
        predicted, _ = case.predict(model, history, types, self.capacity)
        true = case.observed(window[known - 2 + unrolls :][:3])
        return weighted_error(self.config.loss, case, predicted, true, types), (history, true)


@pytest.fixture(params=["periodic2d", "walled2d", "lj3d", "padded2d"])
def name(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["float32", "float64"])
def stored(reference, name, request):
    with x64_if_requested(Config(float64=request.param)):
        yield Stored(reference / "particles" / name, request.param)


def test_particles_windows_features_and_models(stored):
    case, settings, (window, types) = stored.case, stored.settings, stored.window
    known, real = case.features.history, stored.real
    length = known + 1 + settings["train_extra_frames"]
    windows = Windows(open_split(stored.folder, "train", case), length)
    # The original pads to the metadata's count, and we only to the largest that occurs.
    example = padded(*windows[settings["train_window_index"]].values(), len(real))
    assert len(windows) == settings["train_windows"]
    np.testing.assert_array_equal(example["position"], window)
    np.testing.assert_array_equal(example["types"], types)
    for short, scale in {"vel": case.velocity, "acc": case.acceleration}.items():
        stored.check(f"stats.{short}_mean", scale.mean)
        stored.check(f"stats.{short}_std", scale.std)

    model = stored.gns()

    @jax.jit
    def look(window):
        graph, _ = case.graph(window[:known], types, stored.capacity)
        return graph, model(graph), *stored.loss(model, window, types)

    noisy = jax.jit(case.add_noise)(window, types, stored["noisy.draws"].swapaxes(0, 1))
    for kind, frames, suffix in [("noisy", noisy, "_noisy"), ("clean", window, "")]:
        graph, output, loss, (history, true) = jax.device_get(look(frames))
        order = np.lexsort((graph.senders, graph.receivers))[: np.sum(graph.senders < len(real))]
        np.testing.assert_array_equal(graph.senders[order], stored.arrays[f"{kind}.senders"])
        np.testing.assert_array_equal(graph.receivers[order], stored.arrays[f"{kind}.receivers"])
        stored.check(f"{kind}.rel_disp", graph.offsets[order])
        stored.check(f"{kind}.rel_dist", graph.distances[order])
        nodes = {"abs_pos": history.swapaxes(0, 1), "vel_hist": graph.velocities}
        nodes |= {"vel_mag": graph.speeds, "bound": graph.walls, "force": graph.force}
        nodes |= dict(zip(("target_acc", "target_vel", "target_pos"), true, strict=True))
        for feature, values in nodes.items():
            assert (values is not None) == (f"{kind}.{feature}" in stored.arrays)
            if values is not None:
                stored.check(f"{kind}.{feature}", values)
        stored.check(f"gns.loss{suffix}", loss)
    stored.check("gns.output", output, rows=real)

    linear = eqx.filter_eval_shape(Linear, ModelConfig(), case, key=KEY)
    weights = stored["linear.w"], stored["linear.b"]
    linear = eqx.tree_at(lambda m: (m.dense.weight, m.dense.bias), linear, weights)
    stored.check("linear.output", eqx.filter_jit(linear)(graph))
    for kind in ("acceleration", "velocity"):
        motion = eqx.filter_jit(case.integrate)(window[:known], kind, stored["integrate.input"])
        stored.check(f"integrate.from_{kind[:3]}", motion.position)

    if "pushforward.loss" in stored.arrays:
        loss, (history, true) = eqx.filter_jit(stored.loss)(
            model, window, types, length - known - 1
        )
        stored.check("pushforward.positions", history.swapaxes(0, 1))
        stored.check("pushforward.target_acc", true.acceleration)
        stored.check("pushforward.loss", loss)


@pytest.mark.parametrize("name", ["periodic2d"])
def test_particles_gradients_and_training(stored):
    def loss_fn(model, example, key):
        return stored.loss(model, *example)[0]

    changes = {"learning_rate": 1e-3, "horizon": 10, "final_rate": 5e-4}
    optimizer = dataclasses.replace(PRESETS["original"].optimizer, **changes).build()
    step = et.make_step(et.per_example(loss_fn), optimizer, layout=et.data_parallel(1))
    state, batch = step.init(stored.gns(), key=KEY), [x[None] for x in stored.window]
    grads = step.gradients(state, batch), stored.gns("gns.grads")
    for actual, expected in zip(*map(jax.tree.leaves, grads), strict=True):
        stored.check(expected, actual, 1e-5)
    events = et.train(step, state, [batch] * len(stored.arrays["gns.training_losses"]))
    stored.check("gns.training_losses", [event.metrics["loss"] for event in events], 1e-5)


def test_particles_rollout(stored):
    case, settings, arrays = stored.case, stored.settings, stored.arrays
    valid = open_split(stored.folder, "valid", case)
    pieces = list(Pieces(valid, case.features.history, settings["rollout_steps"], None))
    assert len(pieces) == settings["valid_chunks"]
    real = arrays["rollout.particle_type"] != -1
    piece = padded(*pieces[settings["valid_chunk_index"]].values(), len(real))
    np.testing.assert_array_equal(piece["position"], arrays["rollout.truth"])
    np.testing.assert_array_equal(piece["types"], arrays["rollout.particle_type"])
    (rollout,) = RolloutRunner(case, [piece], 1)(*et.for_inference(stored.gns()), [piece])
    stored.check(arrays["rollout.predicted"][:, real], rollout.predicted)
    stored.check(arrays["rollout.mse"] / real.mean(), metrics.measure(case, rollout, (), 1)["mse"])


@pytest.mark.parametrize("name", ["periodic2d", "walled2d", "lj3d"])
def test_particles_metrics(stored):
    paths = stored.arrays["metrics.predicted"], stored.arrays["metrics.truth"]
    curves = metrics.compare(stored.case, *paths, ("mae", "sinkhorn"), 1)
    tolerances = {"sinkhorn": 1e-4}
    for metric, curve in curves.items():
        stored.check(f"metrics.{metric}", curve, tolerances.get(metric, 1e-9))
    means = metrics.summarize([curves])
    for metric, mean in stored.settings["metric_means"].items():
        stored.check(
            [mean], means["loss" if metric == "mse" else metric], tolerances.get(metric, 1e-9)
        )
    for stride in (1, 10):
        curves = metrics.compare(stored.case, *paths, ("e_kin",), stride)
        stored.check(f"metrics.e_kin_predicted_stride{stride}", curves["e_kin_predicted"])
        stored.check(f"metrics.e_kin_target_stride{stride}", curves["e_kin_target"])
        stored.check(f"metrics.e_kin_mse_stride{stride}", curves["e_kin"].mean())


def test_particles_learning_rate(reference):
    from eqtrain.optim.schedule import RateSchedule

    rates = json.loads((reference / "particles" / "schedule.json").read_text())["learning_rate"]
    # The file does not state the initial rate, so it follows from the earliest one that is listed.
    preset, earliest = PRESETS["original"].optimizer, min(rates, key=int)
    initial = rates[earliest] / preset.decay_factor ** (int(earliest) / preset.horizon)
    decay = preset.schedule, initial, preset.final_rate, preset.decay_factor
    schedule = RateSchedule(*decay, warmup=0, horizon=preset.horizon, steps=None)
    actual = schedule(
        dataclasses.replace(schedule.init(), updates=jnp.array(list(map(int, rates))))
    )
    np.testing.assert_allclose(actual, list(rates.values()), 1e-5)
