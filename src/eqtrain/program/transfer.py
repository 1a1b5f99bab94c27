"""The options of programs that train a head on a backbone, which may have been trained before."""

import dataclasses
import re
import shlex
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from tyro.conf import arg

from eqtrain._base.errors import EqtrainWarning, InputError, require_at_least, warn
from eqtrain._base.files import is_run
from eqtrain._base.paths import as_path
from eqtrain.config.values import in_steps
from eqtrain.program import inheritance
from eqtrain.program.backbone import (
    AUTO,
    INPUT_OPTIONS,
    TRAINING_OPTIONS,
    AddHead,
    BackboneConfig,
)
from eqtrain.program.holding_out import HoldOut
from eqtrain.program.image_model import ImageModelConfig
from eqtrain.program.train_config import noting_warnings
from eqtrain.run.config import is_asked

if TYPE_CHECKING:
    from eqtrain.data import ImageSource, ImageSplits
    from eqtrain.data.loader import Loader
    from eqtrain.run.phases import Phase
    from eqtrain.step.state import TrainState
    from eqtrain.step.step import Step

_INPUT = "image_size", "channels"
_ADAPTERS = "lora", "lora_rank", "lora_alpha"
_SMALL_SIDE = 64
_WITH_BATCH_NORM = "resnet", "botnet", "convnet"
_SHARE_WITH_BATCH_NORM, _SHARE_OTHERWISE = 0.5, 0.003
_QUICK: dict[str, Any] = {
    "model.name": "convnet",
    "steps": 900,
    "eval_every": 300,
    "batch_size": 128,
    "optimizer.name": "muon",
    "optimizer.learning_rate": 0.01,
    "optimizer.schedule": "wsd",
    "optimizer.warmup": 50,
    "optimizer.decay_share": 0.8,
    "optimizer.momentum": 0.8,
    "optimizer.weight_decay": 0.05,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneTrainConfig(ImageModelConfig):
    """An `ImageTrainConfig` for a model with the fields `backbone` and `head`.

    Extend it for a program like `classify`, and the program gets pretrained weights, LoRA and
    cross-validation. The program calls `inherit`, `open_splits`, `settle_model`, `start`,
    `introduce` and `fit`, in that order. `load_model` reads what it has trained, and `apply`,
    `embed` and `audit` use that. `open_unlabelled` and `read_truth` open new images.

    >>> config = et.kit.BackboneTrainConfig(1000, model=et.kit.BackboneConfig(name="resnet4"))
    >>> config = config.settle_model(et.data.digits())
    >>> config.image_shape, config.model.stem_stride
    ((8, 8, 1), 1)

    See also: `et.kit.ImageTrainConfig`, `et.kit.BackboneConfig`, `et.lora`.
    """

    fold: Annotated[str | None, arg(metavar="K/N")] = None
    """Cross-validation: 2/5 cuts the training images into five parts, by group, and validates on
    the second. It takes the place of --valid-fraction."""
    unfreeze_at: Annotated[int | str | None, arg(metavar="DURATION")] = None
    """After so many steps (500) or epochs (2ep), also train what --freeze or --lora held still."""

    _usual_model: ClassVar[str] = BackboneConfig.name
    """What `auto` stands for, unless the images are small."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, lora_rank=self.lora_rank)
        require_at_least(1, unfreeze_at=in_steps("unfreeze_at", self.unfreeze_at, 1))
        if self.fold is not None:
            found = re.fullmatch(r"(\d+)/(\d+)", self.fold)
            if not found or int(found[2]) < 2 or not 1 <= int(found[1]) <= int(found[2]):
                raise InputError(
                    f"--fold is {self.fold!r}, but must be K/N with N at least 2 and K from 1 to "
                    "N, such as 1/5."
                )
            if self.valid_fraction not in (0, type(self).valid_fraction):
                raise InputError(
                    "--fold and --valid-fraction both say what to hold out. "
                    "Leave out one of them, or set --valid-fraction 0."
                )

    def inherit(self, *names: str, but: tuple[str, ...] = ()) -> Self:
        """Like `TrainConfig.inherit`, and also takes the backbone, its input and its adapters."""
        config, others = self, [f"model.{name}" for name in ("pretrained", *TRAINING_OPTIONS)]
        own, source, pretrained = self._begun(), self.init_config, self.model.pretrained
        is_unchosen = self.model.name in (self._usual_model, BackboneConfig.name)
        opened = {}
        if source and is_unchosen and type(self).model.name == AUTO:
            opened["model.name"] = AUTO
        is_replaced = not own.model.pretrained if own else self.init_only in ((), ("backbone",))
        if source and pretrained and is_replaced:  # As that of a preset is.
            if own is None and is_asked(self, "model.pretrained"):
                warn(f"The weights of {self.init_weights} replace those of {pretrained}.")
            config, pretrained = self._with({"model.pretrained": None}), None
            opened["channels"] = None
        config = config._with({name: x for name, x in opened.items() if not is_asked(self, name)})
        config = super(BackboneTrainConfig, config).inherit(
            *_INPUT, "model", *_ADAPTERS, *names, but=(*others, *but)
        )
        if self.init_weights and source is None and is_run(self.init_weights):
            self._say(
                f"{self.init_weights} is a run of another program, so none of its options are "
                "taken. To use its backbone under a new head, give it as --model.pretrained."
            )
        if pretrained is None or own is None:
            return config
        # A path that is gone can no longer be told from a name on the hub, and is still relative.
        if own.model.pretrained not in (pretrained, str(as_path(pretrained).absolute())):
            return config
        found = inheritance.differing(config, own, inheritance.expand(config, [*_INPUT, "model"]))
        settled = "model.name", "model.pretrained"
        found = {k: v for k, v in found.items() if k in settled or inheritance.is_open(config, k)}
        return config._with(found)

    @noting_warnings
    def open_splits(self, data: Any, **options: Any) -> "ImageSplits":
        """By default, the images' channels suit pretrained weights.

        With `fold`, the validation images come from the training split.
        """
        if self.channels is None and (channels := self.model._pretrained_channels()):
            return self.settle(channels=channels).open_splits(data, **options)
        return super().open_splits(data, **options)

    def introduce(self, train: "ImageSource", valid: "ImageSource | None") -> None:
        """Prints the sizes of the splits, and their classes with counts or their targets."""
        import jax

        from eqtrain.data.images.classes import shown_classes
        from eqtrain.program.overview import describe_splits

        if jax.process_index() != 0:
            return
        self._say(describe_splits(train, valid))
        outputs, shown = len(train.classes or ()), len(shown_classes(train))
        keeps_head = self.init_config is not None and not self.init_only and not self._begun()
        if keeps_head and shown < outputs:
            self._say(
                f"The model keeps all {outputs:,} outputs of {self.init_weights}, although the "
                f"training images have only {shown:,} of its classes. For a new head with just "
                "those, add --init-only backbone."
            )

    @noting_warnings
    def settle_model(self, images: "ImageSource", **outputs: Any) -> Self:
        """Fills in the image size, the channels and the backbone's options, where they are None.

        `outputs` sets the options that give the head's outputs their meaning, such as `classes`. If
        the run of `init_weights` had others, only its backbone is loaded, and this says so.
        """
        if self.model.name == AUTO:
            return self._choose_model(images).settle_model(images, **outputs)
        model, shape = self._backbone().settle(images, self.size)
        model = dataclasses.replace(model, pretrained=self.model.pretrained)
        config = self.settle(model=model, image_size=shape[:2], channels=shape[2])
        return config._with_backbone_share()._settle_head(outputs)

    @noting_warnings
    def start(
        self, loss_fn: Callable[..., Any], loader: "Loader", add_head: AddHead
    ) -> "tuple[Step, TrainState, dict[int | str, Phase]]":
        """The step, the first state and the `phases` to give to `fit`.

        `add_head(backbone, key=key)` makes the whole model.
        """
        import jax

        from eqtrain.run.phases import Phase

        self._require_used()
        adapters_only = {"trainable": ["lora_*", "head"]} if self.lora else {}
        step = self.make_step(loss_fn, loader, **adapters_only)
        state = self._backbone().init(
            step,
            self.image_shape,
            self._adapted(add_head),
            freeze=(*self.freeze, "backbone") if self.lora else self.freeze,
            key=jax.random.key(self.seed),
        )
        if self.unfreeze_at is None:
            self._require_trained_adapters(state.model)
            return step, state, {}
        # Making the first step has already warned of the optimiser and the layout.
        with warnings.catch_warnings(action="ignore", category=EqtrainWarning):
            unfrozen = self.make_step(loss_fn, loader, freeze=())
        return step, state, {self.unfreeze_at: Phase(unfrozen, restart_schedule=False)}

    def with_features(
        self, step: "Step", state: "TrainState", train: "ImageSource", valid: "ImageSource | None"
    ) -> "tuple[ImageSource, ImageSource | None]":
        """These images with `"features"` in place of `"image"`, if the backbone never changes.

        It then runs once, and not in each epoch. Call this only if the images are not augmented.
        """
        from eqtrain.data.images.dataset import Featured
        from eqtrain.program.applying import is_random
        from eqtrain.run.start import state_to_go_on_from

        steps = in_steps("steps", self.steps, len(train) // self.batch_size)
        if (
            "backbone" not in self.freeze
            or (self.unfreeze_at or self.plan or self.find_rate or self.debug or self.model.builder)
            or (steps is not None and steps * self.batch_size <= len(train))
            or train.replace_unreadable
            or is_random(state.model.backbone)
            or (begun := state_to_go_on_from(step, state, self)) is None
        ):
            return train, valid
        _, features = self.embed(step, begun, train, *filter(None, [valid]))
        size = len(train)
        return Featured.of(train, features[:size]), valid and Featured.of(valid, features[size:])

    def _with_backbone_share(self) -> Self:
        """Chooses the share that was left open. A run that began without one keeps its rates."""
        if self.optimizer.backbone_share is not None:
            return self
        share = 1.0
        if (begun := self._begun()) is not None:
            share = begun.optimizer.backbone_share
            if share == 1 and not is_asked(self, "optimizer.learning_rate"):
                rate = begun.optimizer.learning_rate
                return self._with({"optimizer.backbone_share": 1, "optimizer.learning_rate": rate})
        elif self.model.pretrained or self.init_weights:
            has_norms = self.model.name.startswith(_WITH_BATCH_NORM)
            share = _SHARE_WITH_BATCH_NORM if has_norms else _SHARE_OTHERWISE
        return self._with({"optimizer.backbone_share": share})

    def _choose_model(self, images: "ImageSource") -> Self:
        """The network for `auto`. With the quick one go its settings, where none were given."""
        given = {name for name, x in vars(self.model).items() if x is not None}
        suits = given <= {"name", "width", "norm_decay", *INPUT_OPTIONS} and not self.init_weights
        is_quick = suits and max(self.size or images.usual_size()) <= _SMALL_SIDE
        begun = self._begun()
        if not (begun.model.name == _QUICK["model.name"] if begun else is_quick):
            return self._with({"model.name": self._usual_model})
        values = {k: x for k, x in _QUICK.items() if inheritance.is_open(self, k)}
        if "optimizer.name" not in values:
            values = {k: x for k, x in values.items() if not k.startswith("optimizer.")}
        if len(images) < 4 * _QUICK["batch_size"]:
            values.pop("batch_size", None)
        if begun:  # A flag may have asked for the default, and `eqtrain resume` has no flags.
            overruled = inheritance.differing(type(self), begun, values)
            values = {name: x for name, x in values.items() if name in overruled}
        else:
            self._say(f"For small images: {inheritance.as_flags(values)}.")
        return self._with(values | {"model.name": _QUICK["model.name"]})

    def _settle_head(self, outputs: dict[str, Any]) -> Self:
        config, source = self.settle(**outputs), self.init_config
        theirs = {} if source is None else inheritance.differing(config, source, outputs)
        if not theirs or self._begun():
            return config
        ours = {name: getattr(config, name) for name in theirs}
        if not config.init_only:
            self._say(
                f"The model gets a new head, since {self.init_weights} has "
                f"{inheritance.as_flags(theirs)} and this run has {inheritance.as_flags(ours)}."
            )
        return config.settle(init_only=config.init_only or ("backbone",))

    def _hold_out(self) -> HoldOut:
        return HoldOut.asking(self.seed, self.valid_fraction, self.fold)

    def _starting_run(self) -> Path | None:
        pretrained = self.model.pretrained
        return self.init_weights or (None if pretrained is None else as_path(pretrained))

    def _require_used(self) -> None:
        """Refuses options without an effect, which shows only once `inherit` has added others."""
        if self.unfreeze_at is not None and not (self.freeze or self.lora):
            raise InputError("Nothing is frozen for unfreeze_at to release. Add --freeze backbone.")
        for name in ("lora_rank", "lora_alpha"):
            if not self.lora and not inheritance.is_open(self, name):
                raise InputError(f"{name} is set, but nothing is adapted. Add --lora query value.")
        if self.lora and self.model.pretrained is None and self.init_weights is None:
            warn("--lora adapts a backbone of random weights. Add --model.pretrained NAME_OR_RUN.")

    def _require_trained_adapters(self, model: Any) -> None:
        from eqtrain._base import trees

        adapters = [path for path, _ in trees.named_arrays(model) if trees.matches(path, "lora_b")]
        if adapters and all(any(trees.covers(x, y) for y in self.freeze) for x in adapters):
            raise InputError(
                f"--freeze {shlex.join(self.freeze)} would freeze the adapters too. Leave it out: "
                "--lora already holds the rest of the backbone still."
            )

    def _backbone(self) -> BackboneConfig:
        """`model`, without pretrained weights once a checkpoint has taken their place."""
        own = None if self.model.pretrained is None else self._begun()
        is_resumed = own is not None and own.model.pretrained == self.model.pretrained
        return dataclasses.replace(self.model, pretrained=None) if is_resumed else self.model
