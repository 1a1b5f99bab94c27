"""Applying an image model, whether a run has trained it or a library has published it."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from tyro.conf import arg

from eqtrain._base import model_hub
from eqtrain._base.errors import InputError
from eqtrain._base.files import is_run
from eqtrain._base.paths import as_path
from eqtrain.program.backbone import AddHead, BackboneConfig, with_adapters
from eqtrain.program.images import ImageTrainConfig
from eqtrain.store.folder import RunFolder, Weights

if TYPE_CHECKING:
    import numpy as np

    from eqtrain.data import ImageSource
    from eqtrain.data.loader import Loader
    from eqtrain.step.state import TrainState
    from eqtrain.step.step import Step

_AUDITED_SIDE = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageModelConfig(ImageTrainConfig):
    """The half of `BackboneTrainConfig` that uses a model, and does not train it."""

    model: BackboneConfig = BackboneConfig()
    lora: Annotated[tuple[str, ...], arg(metavar="PATTERN ...")] = ()
    """Patterns over the backbone's matrices, such as query value. These get low-rank adapters,
    and only the adapters and the head are trained."""
    lora_rank: int = 8
    """The rank of each adapter."""
    lora_alpha: float = 16.0
    """An adapter's update is scaled by this over the rank."""

    def image_loader(self, images: "ImageSource", **options: Any) -> "Loader":
        """`make_loader` for images, which it cuts to the model's shape as for evaluation."""
        from eqtrain.data.images.dataset import Featured, with_cut
        from eqtrain.vision.preprocessing import parse_crop

        if isinstance(images, Featured):
            return self.make_loader(images, **options)
        preprocessing = self.model.preprocessing(self.image_shape)
        size = preprocessing.size
        # Arrays that have the size already can be read a batch at a time.
        if parse_crop(preprocessing.crop, size)[1] == 1 and (
            cut := with_cut(images, size, preprocessing.cut)
        ):
            return self.make_loader(cut, **options)
        return self.make_loader(images, transform=preprocessing.transform, **options)

    def apply(
        self, step: "Step", state: "TrainState", images: "ImageSource", fn: Callable[..., Any]
    ) -> "tuple[np.ndarray, Any]":
        """The rows of the images that can be read, and what `et.predict` gives for those."""
        from eqtrain.program.applying import readable_outputs
        from eqtrain.run.evaluate import predict

        def outputs(images: "ImageSource") -> Any:
            return predict(step, state, self.image_loader(images), fn, ema=self.use_ema)

        return readable_outputs(outputs, images, self.batch_size)

    def embed(
        self, step: "Step", state: "TrainState", *sources: "ImageSource"
    ) -> "tuple[list[ImageSource], np.ndarray]":
        """Each source's readable images, and the backbone's features for all of those in turn."""
        from eqtrain.program.applying import features_fn, gather_features

        fn = features_fn(self.model.preprocessing(self.image_shape))
        apply = functools.partial(self.apply, step, state, fn=fn)
        width = state.model.backbone.features
        return gather_features(apply, sources, width, self.batch_size, quiet=self.quiet)

    def audit(
        self, output: Path, *, of_targets: bool = False, overwrite: bool = False, **options: Any
    ) -> None:
        """Writes a table and a page of the likely wrong labels, near-duplicates and outliers.

        They are those of all splits of `data`, as the pretrained backbone sees them. Of data that
        has both, `of_targets` judges the targets and not the labels. `options` go to `open_images`.
        """
        from eqtrain.program import audit

        if self.data is None or self.model.pretrained is None:
            raise InputError("An audit needs data and model.pretrained.")
        table, page = audit.outputs(output, self.data, overwrite=overwrite)
        config = self.settle(channels=self.model._pretrained_channels())
        reading = dataclasses.replace(self.read, replace_unreadable=True)
        splits = config._open_to_score(reading, self.data, **options)
        if of_targets and splits[0].targets is not None:
            splits = [dataclasses.replace(x, labels=None, tags=None) for x in splits]
        splits = [dataclasses.replace(x, replace_unreadable=True) for x in splits]
        model, shape = self.model.settle(splits[0], self.size)
        size = shape[:2]
        if self.size is None and self.model._pretrained_run() is None:  # A run's may be fixed.
            size = min(max(size), max(_AUDITED_SIDE, *splits[0].usual_size()))
        whole = dataclasses.replace(model, crop="crop_resize_1")
        config = config.settle(model=whole, image_size=size)
        found = audit.Audit(*config.embed(*config._pretrained_for_inference(), *splits))
        found.write(table, page)
        counts = ", ".join(f"{name} {len(x):,}" for name, x in found.found.items())
        print(f"Wrote {table.path} and {page.path}. Suspects, by problem: {counts}.")
        if "label" not in found.found:
            print("No labels or targets were checked. If the data has any, name their column.")

    @classmethod
    def of_published(cls, source: str | Path) -> Self | None:
        """The options of a published model, or `None` if `source` is, or was meant as, a run."""
        path = as_path(source)
        is_on_hub = model_hub.is_name(str(source)) and not path.parent.exists()
        is_local = path.suffix == ".safetensors" or (path / "config.json").exists()
        if is_run(path) or not (is_on_hub or is_local):
            return None
        model, shape = BackboneConfig(pretrained=str(source)).settle(None, None)
        return cls(
            steps=0, run_dir=None, model=model, image_size=shape[:2], channels=3, batch_size=32
        )

    def for_inference(
        self, add_head: AddHead, weights: Weights = "best"
    ) -> "tuple[Step, TrainState]":
        """For `apply` and `embed`: the run's model, or without a run, the pretrained backbone."""
        from eqtrain.run.evaluate import for_inference

        if self.run_dir is None:
            return self._pretrained_for_inference()
        return for_inference(*self.load_model(add_head, weights))

    def load_model(self, add_head: AddHead, weights: Weights = "best") -> tuple[Any, Any]:
        """The model in `run_dir` for inference, with any adapters merged, and its layer state."""
        import equinox as eqx

        from eqtrain.optim.lora import merge_lora
        from eqtrain.store.weights import load_weights

        run_dir = self._require_run_dir()
        like = self.model.outline(self.image_shape, self._adapted(add_head))
        model, state = load_weights(run_dir, like, which=weights, cast=True)
        return eqx.nn.inference_mode(merge_lora(model) if self.lora else model), state

    def describe_weights(self, weights: Weights = "best") -> str:
        """Which weights `load_model` reads, such as "the weights of step 500 (best.h5)"."""
        step, path = self.step_of(weights), RunFolder(self._require_run_dir()).find_weights(weights)
        return f"the weights of {'no known step' if step is None else f'step {step}'} ({path.name})"

    def step_of(self, weights: Weights = "best") -> int | None:
        """The step of the weights that `load_model` reads, unless somebody else put them there."""
        from eqtrain.store.weights_hdf5 import read_origin

        origin = read_origin(RunFolder(self._require_run_dir()).find_weights(weights))
        return origin and origin.step

    def _pretrained_for_inference(self) -> "tuple[Step, TrainState]":
        import equinox as eqx
        import jax

        from eqtrain.run.evaluate import for_inference
        from eqtrain.vision import Classifier

        key = jax.random.key(0)
        backbone = self.model._load(self.image_shape, key=key)
        return for_inference(*eqx.nn.make_with_state(Classifier)(backbone, 1, key=key))

    def _require_run_dir(self) -> Path:
        if self.run_dir is None:
            raise InputError("There is no run_dir to load from. Get this from `Config.of_run`.")
        return self.run_dir

    def _adapted(self, add_head: AddHead) -> AddHead:
        adapt = functools.partial(with_adapters, self.lora, self.lora_rank, self.lora_alpha)
        return lambda backbone, key: add_head(adapt(backbone, key=key), key=key)
