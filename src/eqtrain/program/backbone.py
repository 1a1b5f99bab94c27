"""A description of an image model's backbone, and of the input that it expects."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from tyro.conf import arg

from eqtrain._base.errors import InputError, require_at_least, warn
from eqtrain._base.files import is_run
from eqtrain._base.paths import UrlPath, as_path
from eqtrain.config.flags import as_flag
from eqtrain.config.parse import from_values
from eqtrain.config.values import check_fields, field_types
from eqtrain.program.own_model import ModelOptions
from eqtrain.store.folder import read_options

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

    from eqtrain.data import ImageSource
    from eqtrain.step.state import TrainState
    from eqtrain.step.step import Step
    from eqtrain.vision import Backbone, Preprocessing

Shape: TypeAlias = tuple[int, int, int]
AddHead: TypeAlias = Callable[..., Any]
"""`add_head(backbone, key=key)` makes the whole model."""

AUTO, OWN = "auto", "own"
INPUT_OPTIONS = "mean", "std", "crop", "interpolation"
_LARGEST_DEFAULT_SIDE = 224
TRAINING_OPTIONS = "dropout", "drop_path", "norm_decay"
"""The options that act only in training, and so are not taken over with a run's weights."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneConfig(ModelOptions):
    """The network. An option that is not given is the model's own, or follows from the data.

    This is the group of flags that begin with `--model`. `settle` completes it from the data, and
    `build` makes the network.

    >>> config = et.kit.BackboneConfig(name="vit_s_patch16", width=8, heads=2, patch_size=4)
    >>> eqx.filter_eval_shape(config.build, (8, 8, 1), key=jax.random.key(0)).features
    8

    See also: `et.kit.BackboneTrainConfig`, `et.vision.create_backbone`.
    """

    name: Annotated[str, arg(metavar="NAME")] = "resnet8"
    """The architecture, such as resnet50 or vit_s_patch16. `eqtrain models` lists them all. With
    auto, images of up to 64 pixels get convnet and its quick settings, and others a ResNet."""
    pretrained: str | None = None
    """Start from a published ResNet, ViT, DINOv2 or ConvNeXt, as a hub name or a safetensors file,
    or from the backbone of a run. It takes the place of the name. With --freeze backbone, only the
    new head is trained."""
    width: int | None = None
    """The width of a transformer, a Mixer or a convnet."""
    depth: int | None = None
    """The number of blocks of a transformer or a Mixer."""
    heads: int | None = None
    """A transformer's attention heads."""
    patch_size: int | None = None
    """The side of a patch, in pixels."""
    dropout: float | None = None
    """The dropout rate in a transformer's or a Mixer's blocks."""
    drop_path: float | None = None
    """The rate of stochastic depth in a transformer's or a Mixer's blocks."""
    norm_decay: float | None = None
    """The share of its running statistics that each BatchNorm keeps in a step. By default 0.9."""
    epsilon: float | None = None
    """The term that keeps the denominator of a ViT's LayerNorms, or a ConvNeXt's last, from 0."""
    layer_scale: float | None = None
    """Give a ViT's branches a learned factor for each channel, which starts at this."""
    stem_stride: Literal[1, 2, 4] | None = None
    """How much a ResNet's stem shrinks an image: 1 up to 16 pixels, 2 up to 64, and otherwise 4."""
    symmetric_padding: bool | None = None
    """Whether a ResNet pads as PyTorch does, rather than with the odd pixel at the end."""
    mean: tuple[float, ...] | None = None
    """Subtracted from pixels in [0, 1]: one value, or one for each channel."""
    std: tuple[float, ...] | None = None
    """What the pixels are divided by, once the mean is subtracted."""
    crop: str | None = None
    """The part of an image that evaluation sees: crop_resize[_FRACTION], resize_crop_FRACTION, or a
    library's own, such as timm_center_0.95."""
    interpolation: Literal["bicubic", "bilinear"] | None = None
    """How images are resized for evaluation."""

    # The options that an image model's weights depend on. Recipes pass them to `inherit`.
    learned_with: ClassVar[tuple[str, ...]] = (
        *("image_size", "channels"),
        *(f"model.{name}" for name in (*INPUT_OPTIONS, "stem_stride", "symmetric_padding")),
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.pretrained is not None:
            path = as_path(self.pretrained)
            # Otherwise it is a URL, which needs no completing, or a name on the hub.
            if not isinstance(path, UrlPath) and path.exists():
                object.__setattr__(self, "pretrained", str(path.absolute()))
        require_at_least(1, width=self.width, depth=self.depth, heads=self.heads)
        require_at_least(1, patch_size=self.patch_size)
        require_at_least(0, epsilon=self.epsilon)
        for name in TRAINING_OPTIONS:
            rate = getattr(self, name) or 0
            if not 0 <= rate < 1:
                raise InputError(f"{name} must lie in [0, 1), but is {rate}.")

    def settle(
        self, images: "ImageSource | None", size: tuple[int, int] | None
    ) -> "tuple[BackboneConfig, Shape]":
        """Fills in the options that are None, from the pretrained weights or else from `images`.

        Returns the completed configuration, and the shape of the model's images. Only pretrained
        weights can do without `images`.
        """
        from eqtrain.vision import Pretrained
        from eqtrain.vision.catalogue import options_of
        from eqtrain.vision.preprocessing import pixel_statistics

        found: dict[str, Any]
        channels = images.channels if images else self._pretrained_channels() or 3
        if (run := self._pretrained_run()) is not None:
            others = "name", "pretrained", *TRAINING_OPTIONS
            found = {k: v for k, v in vars(run.model).items() if k not in others}
            self._compare_with_pretrained(run.model.name, found, channels)
            name, (height, width) = run.model.name, size or run.image_size
        elif self.pretrained is not None:
            if self.builder is not None:
                raise InputError(
                    f"The weights of {self.pretrained} do not fit a model of your own. Give "
                    "--model.pretrained None. The builder can load them with et.vision.Pretrained."
                )
            source = Pretrained(self.pretrained)
            found = {name: getattr(source.preprocessing, name) for name in INPUT_OPTIONS}
            found |= source.options
            self._compare_with_pretrained(source.name, found, channels)
            name, (height, width) = source.name, size or source.preprocessing.size
        else:
            assert images is not None
            name, (height, width) = OWN if self.builder else self.name, size or images.usual_size()
            if size is None and max(height, width) > _LARGEST_DEFAULT_SIDE:
                height = width = _LARGEST_DEFAULT_SIDE
            found = {"crop": "crop_resize_1", "interpolation": "bicubic"}
            if self.mean is None or self.std is None:
                found["mean"], found["std"] = pixel_statistics(images)
            if not self.builder and "stem_stride" in options_of(name):
                side = min(height, width)
                found["stem_stride"] = 1 if side <= 16 else 2 if side <= 64 else 4
        unset = {option: value for option, value in found.items() if getattr(self, option) is None}
        return dataclasses.replace(self, name=name, **unset), (height, width, channels)

    def _pretrained_channels(self) -> int | None:
        """How many channels the pretrained weights take, if there are any."""
        run = self._pretrained_run()
        return None if self.pretrained is None else 3 if run is None else run.channels

    def _pretrained_run(self) -> "_Run | None":
        if self.pretrained is None:
            return None
        path = as_path(self.pretrained)
        if path.suffix == ".h5" and is_run(path.parent):
            raise InputError(
                f"pretrained takes a run's folder. Give {path.parent}, not {path.name}."
            )
        if not is_run(path):
            return None
        stored = read_options(path, _Run, "config")
        if "stem_stride" not in (stored.get("model") or ()) or not stored.get("image_size"):
            raise InputError(f"The run {path} has no backbone. Give one of classify or regress.")
        return from_values(_Run, {k: stored[k] for k in field_types(_Run) if k in stored}, path)

    def _compare_with_pretrained(self, name: str, own: dict[str, Any], channels: int) -> None:
        """Warns of each option that differs from the pretrained model's `own`."""
        if channels != (own_channels := self._pretrained_channels()):
            raise InputError(
                f"{self.pretrained} takes {own_channels} channels. Set channels to None "
                "(--channels None), and the images are converted."
            )
        if self.name not in (name, AUTO) and not self.name.startswith(BackboneConfig.name):
            warn(f"{self.pretrained} is a {name}, which is used in place of {self.name}.")
        for option in ("mean", "std", "stem_stride", "symmetric_padding"):
            given = getattr(self, option)
            if given not in (None, own.get(option)):
                warn(
                    f"{option} is {given}, but {self.pretrained} had {own.get(option)}. "
                    f"Set it to None ({as_flag(f'model.{option}')} None)."
                )

    def preprocessing(self, image_shape: Shape) -> "Preprocessing":
        from eqtrain.vision.preprocessing import Preprocessing, require_channels

        options = {name: getattr(self, name) for name in INPUT_OPTIONS}
        given = {name: value for name, value in options.items() if value is not None}
        preprocessing = Preprocessing(image_shape[:2], **given)
        require_channels(preprocessing, image_shape[2])
        return preprocessing

    def build(self, image_shape: Shape, *, key: "PRNGKeyArray") -> "Backbone":
        """The backbone with random weights."""
        from eqtrain.vision import Backbone, create_backbone
        from eqtrain.vision.wrapped import Wrapped, WrappedBackbone

        others = "builder", "name", "pretrained", "norm_decay", *INPUT_OPTIONS
        options = {k: v for k, v in vars(self).items() if k not in others and v is not None}
        if self.builder is None:
            return create_backbone(self.name, image_shape, key=key, **options)
        if options:
            flag = as_flag(f"model.{min(options)}")
            raise InputError(f"{flag} has no effect on a model of your own. Set it to None.")
        own = self.build_own(image_shape, key=key)
        return own if isinstance(own, Backbone) else WrappedBackbone(Wrapped(own), image_shape)

    def outline(self, image_shape: Shape, add_head: AddHead) -> tuple[Any, Any]:
        """The shapes of the model and its layer state, which `load_weights` can fill."""
        import equinox as eqx
        import jax

        def build(key: "PRNGKeyArray") -> Any:
            return self._with_decay(add_head(self.build(image_shape, key=key), key=key))

        return eqx.filter_eval_shape(eqx.nn.make_with_state(build), jax.random.key(0))

    def init(
        self,
        step: "Step",
        image_shape: Shape,
        add_head: AddHead,
        *,
        freeze: Sequence[str],
        key: "PRNGKeyArray",
    ) -> "TrainState":
        """The first state of a run. The BatchNorms that `freeze` covers keep their statistics."""
        import equinox as eqx
        import jax

        from eqtrain.vision.model import with_frozen_statistics

        # A plan needs only the shapes, which random weights have too.
        source = None if step.layout.is_virtual else self.pretrained

        def build(key: "PRNGKeyArray") -> Any:
            backbone_key, head_key = jax.random.split(key)
            make = self.build if source is None else self._load
            backbone = make(image_shape, key=backbone_key)
            model = self._with_decay(add_head(backbone, key=head_key))
            return with_frozen_statistics(model, freeze)

        if source is None:
            return step.init_from(eqx.nn.make_with_state(build), key=key)
        # `init_from` builds under `jit`, which would compile the weights into the program.
        model, model_state = eqx.nn.make_with_state(build)(key)
        return step.init(model, key=key, model_state=model_state)

    def _load(self, image_shape: Shape, *, key: "PRNGKeyArray") -> "Backbone":
        """The backbone with its pretrained weights."""
        import equinox as eqx

        from eqtrain.vision import Pretrained

        like, source = eqx.filter_eval_shape(self.build, image_shape, key=key), str(self.pretrained)
        run = self._pretrained_run()
        return run.fill(like, source) if run else Pretrained(source).fill(like)

    def _with_decay(self, model: Any) -> Any:
        """`model` with `norm_decay`, which covers the head's BatchNorms too."""
        from eqtrain.vision.model import with_norm_decay

        return model if self.norm_decay is None else with_norm_decay(model, self.norm_decay)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Run:
    """Those options of a trained run that describe its backbone, and what that has seen."""

    model: BackboneConfig
    image_size: tuple[int, int]
    channels: int
    lora: tuple[str, ...] = ()
    lora_rank: int = 8
    lora_alpha: float = 16.0
    data: Path | None = None
    fold: str | None = None

    def fill(self, like: "Backbone", run_dir: str) -> "Backbone":
        """`like` with the run's best weights and their statistics, and its adapters merged."""
        import jax

        from eqtrain._base import trees
        from eqtrain._base.matcher import match
        from eqtrain.optim.lora import merge_lora
        from eqtrain.store.weight_sources import open_weights

        like = with_adapters(
            self.lora, self.lora_rank, self.lora_alpha, like, key=jax.random.key(0)
        )
        wanted = {_of_layer(path): x for path, x in trees.named_arrays(like, "backbone")}
        with open_weights(run_dir) as stored:
            found = match(
                stored.path,
                {_of_layer(name): array for name, array in stored.arrays.items()},
                wanted,
                place=lambda value, _: jax.numpy.asarray(value),
                only=["backbone"],
                cast=True,
                advice="Leave the sizes of the model and its images as that run has them.",
            )
        backbone = trees.split(like)[1].fill(found.loaded[path] for path in wanted)
        return merge_lora(backbone) if self.lora else backbone


def with_adapters(
    patterns: Sequence[str], rank: int, alpha: float, backbone: "Backbone", *, key: "PRNGKeyArray"
) -> "Backbone":
    """`backbone` with LoRA on the matrices that `patterns` cover, by their paths in a model."""
    from eqtrain.optim.lora import lora

    if not patterns:
        return backbone
    return lora({"backbone": backbone}, patterns, rank=rank, alpha=alpha, key=key)["backbone"]


def _of_layer(path: str) -> str:
    """One name for a layer's state, before and after `make_with_state` takes it out of a model."""
    return re.sub(r"^model_state\.|\.init\b", "", path)
