"""LagrangeBench's settings as the options of this recipe."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import eqtrain as et
from eqtrain.recipes.particles.lagrangebench.settings import (
    DEFAULTS,
    DEFAULTS_NAME,
    flatten,
    places_to_look,
    read_chain,
    resolve,
)

_THEIR_DEFAULTS = dict(flatten(DEFAULTS))

_RENAMED = {
    "seed": "seed",
    "model.name": "model.name",
    "model.input_seq_length": "features.history",
    "model.num_mp_steps": "model.depth",
    "model.num_mlp_layers": "model.mlp_layers",
    "model.latent_dim": "model.width",
    "model.magnitude_features": "features.magnitudes",
    "model.isotropic_norm": "features.isotropic",
    "model.lmax_attributes": "model.lmax_attributes",
    "model.lmax_hidden": "model.lmax_hidden",
    "train.batch_size": "batch_size",
    "train.step_max": "steps",
    "train.num_workers": "workers",
    "train.noise_std": "features.noise",
    "train.optimizer.lr_start": "optimizer.learning_rate",
    "train.optimizer.lr_final": "optimizer.final_rate",
    "train.optimizer.lr_decay_rate": "optimizer.decay_factor",
    "train.optimizer.lr_decay_steps": "optimizer.horizon",
    "train.pushforward.steps": "pushforward.after",
    "train.pushforward.unrolls": "pushforward.unrolls",
    "train.pushforward.probs": "pushforward.weights",
    "train.loss_weight.acc": "loss.acceleration",
    "train.loss_weight.vel": "loss.velocity",
    "train.loss_weight.pos": "loss.position",
    "eval.n_rollout_steps": "rollout.frames",
    "eval.train.metrics_stride": "rollout.stride",
    "eval.train.batch_size": "rollout.batch_size",
    "eval.train.metrics": "rollout.metrics",
    "eval.infer.metrics_stride": "test.stride",
    "eval.infer.batch_size": "test.batch_size",
    "eval.infer.metrics": "test.metrics",
    "eval.infer.n_extrap_steps": "test.beyond",
    "logging.log_steps": "log_every",
}
"""The keys whose values carry over unchanged, with our names for them."""

_FORMATS = {"none": [], "pkl": ["pkl"], "vtk": ["vtk"]}
_CHOICES: dict[str, dict[str, dict[str, Any]]] = {
    "dtype": {"float32": {"float64": False}, "float64": {"float64": True}},
    "model.segnn_norm": {
        norm: {"model.batch_norm": norm == "batch", "model.instance_norm": norm == "instance"}
        for norm in ("none", "batch", "instance")
    },
    "model.velocity_aggregate": {
        "avg": {"model.steer_by": "mean"},
        "last": {"model.steer_by": "newest"},
    },
    "eval.train.out_type": {name: {"rollout.save": save} for name, save in _FORMATS.items()},
    "eval.infer.out_type": {name: {"test.save": save} for name, save in _FORMATS.items()},
}
"""The keys that choose among words, with the options that each word sets."""

_FIXED = {
    "optimizer.name": "adamw",
    "optimizer.momentum": 0.9,
    "optimizer.beta2": 0.999,
    "optimizer.decay_share": et.OptimizerConfig.decay_share,
    "optimizer.schedule": "exponential",
    "optimizer.warmup": 0,
    "optimizer.weight_decay": 1e-8,
    "optimizer.clip_norm": None,
}
"""How LagrangeBench always trains, without a key for it."""

_INSTEAD = {
    "config": "it only records which file was read",
    "load_ckp": "run `eqtrain particles import` on it, and give the result as --init-weights",
    "gpu": "choose devices with CUDA_VISIBLE_DEVICES or JAX_PLATFORMS",
    "xla_mem_fraction": "set XLA_CLIENT_MEM_FRACTION",
    "box": "the box comes from the data's metadata.json",
    "eval.rollout_dir": "rollouts are written to the run folder",
    "neighbors.backend": "there is one neighbour search, and it handles padding",
}
"""The keys that have no counterpart, with what takes their place."""


def translate(
    values: Mapping[str, Any], path: Path, our_defaults: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The options that LagrangeBench's file at `path` stands for, or `None` if it is not theirs.

    `values` are the file's own, and `our_defaults` shows which options we have. It says which files
    it has read, and which of their keys have no counterpart.
    """
    keys, ours = dict(flatten(values)).keys(), dict(flatten(our_defaults)).keys()
    has_their_keys = bool(keys & (_THEIR_DEFAULTS.keys() - ours))
    if "extends" not in values and (_only_ours(keys, ours) or not has_their_keys):
        return None
    chain = read_chain(path)
    files = {name: content for name, content in chain.items() if name != DEFAULTS_NAME}
    written = dict.fromkeys(key for content in files.values() for key, _ in flatten(content))
    if DEFAULTS_NAME not in chain and (mixed := _only_ours(written, ours)):
        raise et.InputError(
            f"{path} has `extends`, which only LagrangeBench's files have, but also eqtrain's "
            f"option {mixed[0]}. Put all of eqtrain's options into one file, without `extends`."
        )
    settings = dict(flatten(resolve(chain)))
    if settings.get("mode") == "infer":
        raise et.InputError(
            f"{path} has `mode: infer`, which asks for no training. Run `eqtrain particles import` "
            "on its checkpoint, and then `eqtrain particles rollout`."
        )
    options = _as_options(settings, path)
    unused = _without_counterpart({key: settings.get(key) for key in written}, settings)
    print(
        f"Read as LagrangeBench's configuration: {', which extends '.join(map(str, chain))}.",
        *(["These keys have no counterpart, and are not used:"] if unused else []),
        *(f"  {key}: {advice}" for key, advice in unused.items()),
        sep="\n",
        file=sys.stderr,
    )
    return options


def _as_options(settings: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Our options, in nested groups, for the resolved and flattened `settings` of a file."""
    # YAML reads `None` and `null` as no value, where the word `none` is meant.
    nones = {k: "none" for k, x in settings.items() if x is None and "none" in _CHOICES.get(k, ())}
    settings = {**settings, **nones}
    for key, value in settings.items():
        _check(key, value, path)
    given = {key: value for key, value in settings.items() if value is not None}
    options = _FIXED | {ours: given[theirs] for theirs, ours in _RENAMED.items() if theirs in given}
    for key in _CHOICES.keys() & given.keys():
        options |= _CHOICES[key][given[key]]
    for key, group in {"eval.train.n_trajs": "rollout", "eval.infer.n_trajs": "test"}.items():
        if key in given:
            options[f"{group}.count"] = None if given[key] == -1 else given[key]
    # Without a mode, a file that says how to test wants a test.
    if "mode" in given or any(key.startswith(("eval.test", "eval.infer.")) for key in given):
        split = "test" if given.get("eval.test") else "valid"
        options["test.split"] = None if given.get("mode") == "train" else split
    if "logging.eval_steps" in given:
        options["eval_every"] = options["checkpoint_every"] = given["logging.eval_steps"]
    if "neighbors.multiplier" in given:
        options["spare_capacity"] = given["neighbors.multiplier"] - 1
    if "dataset.src" in given:
        source = str(given["dataset.src"])
        options["data"] = next((x for x in places_to_look(source, path) if x.is_dir()), source)
    return options | _destinations(given)


def _destinations(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that say where the run is stored and logged."""
    data = str(given.get("dataset.name", Path(str(given.get("dataset.src", "vortex"))).name))
    # The original adds the time to this name. Without it, repeating a command resumes the run.
    name = str(given.get("logging.run_name", f"{given.get('model.name', 'gns')}_{data}"))
    options: dict[str, Any] = {}
    if given.keys() & {"logging.ckp_dir", "logging.run_name"}:
        options["run_dir"] = f"{given.get('logging.ckp_dir', 'runs')}/{name}"
    if given.get("logging.wandb"):
        options["wandb.project"] = str(given.get("logging.wandb_project", data))
        options |= {"wandb.entity": given.get("logging.wandb_entity"), "wandb.name": name}
    return options


def _check(key: str, value: Any, path: Path) -> None:
    """Refuses a value of the wrong kind, under the name that it has in the file."""
    words = ("train", "infer", "all") if key == "mode" else tuple(_CHOICES.get(key, ()))
    default = _THEIR_DEFAULTS.get(key)
    if words:
        wanted = None if value in words else f"one of {', '.join(words)}"
    elif any(known.startswith(f"{key}.") for known in _THEIR_DEFAULTS):
        wanted = None if value is None else "a group of settings"
    else:
        wanted = None if _kind(default) in (None, _kind(value)) else _kind(default)
    if wanted:
        found = "empty" if value is None else repr(value)
        raise et.InputError(f"{path}: {key} must be {wanted}, but is {found}.")


def _kind(value: Any) -> str | None:
    kinds = {bool: "true or false", int: "a number", float: "a number", list: "a list"}
    return kinds.get(type(value))


def _without_counterpart(written: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """Those of the `written` keys that have no effect here, each with the reason."""
    reasons = dict(_INSTEAD)
    if settings.get("model.name") == "segnn" and settings.get("model.num_mlp_layers") != 2:
        reasons["model.num_mlp_layers"] = "SEGNN has two layers for each message and update"
    return {
        key: reasons.get(key, "LagrangeBench has no such setting either")
        for key, value in written.items()
        if value is not None and (key in reasons or key not in _THEIR_DEFAULTS)
    }


def _only_ours(keys: Collection[str], ours: Collection[str]) -> list[str]:
    """Those of `keys` that are our options, and not also LagrangeBench's."""
    return [x for x in keys if x.replace("-", "_") in ours and x not in _THEIR_DEFAULTS]
