"""Published models against timm and transformers, from a file on. Run by `nox -s pretrained`."""

import contextlib
import json

import equinox as eqx
import jax
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.vision import Pretrained, create_backbone
from eqtrain.vision.augment.autoaugment import POLICY
from tests.recipes.commands import command
from tests.run.job import read_csv
from tests.vision import definitions as define

pytestmark = pytest.mark.download
torch = pytest.importorskip("torch")
# Beside PyTorch's CPU build, torchvision lacks its compiled operators. Nothing here uses them.
for operator in "nms", "qnms":
    with contextlib.suppress(RuntimeError):
        signature = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define(f"torchvision::{operator}", signature)
timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")


@pytest.fixture(scope="module", params=[(301, 452), (333, 251)], ids=["wide", "tall"])
def photo(request, tmp_path_factory):
    import skimage.data

    path = tmp_path_factory.mktemp("photo") / "cat.jpg"
    Image.fromarray(skimage.data.chelsea()).resize(request.param[::-1]).save(path)
    return path


def ours(source, photo, size=None):
    """The logits, or without a head the features."""
    published, key = Pretrained(source), jax.random.key(0)
    prepare = published.preprocessing
    image = et.data.read_image(photo)
    x = prepare.normalize(et.data.resize(image, size) if size else prepare.cut(image))
    if published.classes:
        model, state = eqx.nn.make_with_state(published.model)(size)
    else:
        options = {"key": key, **published.options}
        like = eqx.filter_eval_shape(create_backbone, published.name, x.shape, **options)
        model, state = eqx.nn.make_with_state(published.fill)(like)
    return np.asarray(define.run(model, x, state)[0]), torch.tensor(np.array(x)).permute(2, 0, 1)


def shaken(model):
    """With no weight at its first value, where a mix-up of ones or zeros would not show."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += (0.3 if weight.ndim == 1 else 0.03) * torch.randn_like(weight)
    return model.eval()


def of_transformers(source, photo):
    processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
    kind = transformers.AutoModelForImageClassification
    if "Classification" not in transformers.AutoConfig.from_pretrained(source).architectures[0]:
        kind = transformers.AutoModel
    with torch.no_grad():
        output = kind.from_pretrained(source).eval()(
            **processor(Image.open(photo), return_tensors="pt")
        )
    return output.get("logits", output.get("pooler_output")).numpy().ravel()


def of_timm(model, photo):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return model.eval()(transform(Image.open(photo))[None]).numpy().ravel()


@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", "facebook/dinov2-small", "google/vit-base-patch16-224"]
)
def test_a_model_of_transformers(name, photo):
    np.testing.assert_allclose(ours(name, photo)[0], of_transformers(name, photo), atol=1e-3)


def test_a_resnet_of_timm(photo):
    name = "timm/resnet18.a1_in1k"
    model = timm.create_model(f"hf-hub:{name}", pretrained=True)
    np.testing.assert_allclose(ours(name, photo)[0], of_timm(model, photo), atol=1e-3)


SMALL_VIT = {"depth": 2, "embed_dim": 32, "num_heads": 2}


@pytest.mark.parametrize(
    ("name", "arguments", "changes"),
    [
        ("vit_tiny_patch16_224", SMALL_VIT, {}),
        ("deit3_small_patch16_224", SMALL_VIT, {"crop_mode": "squash", "crop_pct": 0.93}),
        ("vit_small_patch14_dinov2", SMALL_VIT | {"img_size": 70}, {"input_size": (3, 70, 70)}),
        ("convnext_atto", {}, {"input_size": (3, 70, 70)}),
        ("convnext_tiny", {}, {"input_size": (3, 64, 64)}),
    ],
)
def test_a_random_model_of_timm(name, arguments, changes, photo, tmp_path):
    from timm.models._hub import save_for_hf

    model = shaken(timm.create_model(name, pretrained_cfg_overlay=changes, **arguments))
    save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    np.testing.assert_allclose(ours(tmp_path, photo)[0], of_timm(model, photo), atol=1e-3)


@pytest.mark.parametrize("side", [64, 384])
def test_a_random_convnext_of_transformers(side, photo, tmp_path):
    config = transformers.ConvNextConfig(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2])
    shaken(transformers.ConvNextForImageClassification(config)).save_pretrained(tmp_path)
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": side}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    np.testing.assert_allclose(
        ours(tmp_path, photo)[0], of_transformers(tmp_path, photo), atol=1e-3
    )


@pytest.mark.parametrize("size", [(64, 96), (320, 320)])
def test_positions_are_resized_as_each_library_does(size, photo, tmp_path):
    from timm.models._hub import save_for_hf

    model = shaken(timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **SMALL_VIT))
    save_for_hf(model, tmp_path / "timm", model_args=SMALL_VIT, safe_serialization=True)
    found, x = ours(tmp_path / "timm", photo, size)
    np.testing.assert_allclose(found, model(x[None]).detach()[0], atol=1e-4)

    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=2, **sizes)
    model = shaken(transformers.ViTForImageClassification(config))
    model.save_pretrained(tmp_path / "theirs")
    found, x = ours(tmp_path / "theirs", photo, size)
    expected = model(x[None], interpolate_pos_encoding=True).logits
    np.testing.assert_allclose(found, expected.detach()[0], atol=1e-4)


def test_predict_and_embed_take_a_published_model(photo, tmp_path):
    command("classify predict microsoft/resnet-50", photo, "--output", tmp_path / "a.csv")
    (row,) = read_csv(tmp_path / "a.csv")
    expected = define.softmax(of_transformers("microsoft/resnet-50", photo)).max()
    assert "cat" in row["class"]
    assert float(row["probability"]) == pytest.approx(expected, abs=1e-3)
    command("classify embed facebook/dinov2-small", photo, "--output", tmp_path / "a.npz")
    expected = of_transformers("facebook/dinov2-small", photo)
    with np.load(tmp_path / "a.npz") as stored:
        np.testing.assert_allclose(stored["features"][0], expected, atol=1e-3)


def test_the_policy_of_autoaugment_is_that_of_torchvision():
    from torchvision.transforms import AutoAugment

    theirs = [[(x.lower(), p, size or 0) for x, p, size in row] for row in AutoAugment().policies]
    assert [[(x.replace("_", ""), p, size) for x, p, size in row] for row in POLICY] == theirs
