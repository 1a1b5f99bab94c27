import json

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import eqtrain as et
from eqtrain._base import trees
from eqtrain.exports.pytorch import export_classifier
from eqtrain.vision import Preprocessing, Pretrained, create_model
from tests.export import consumer, runs
from tests.export.models import randomized
from tests.recipes.commands import command

VIT = {"width": 8, "depth": 2, "heads": 2, "patch_size": 4, "epsilon": 1e-3}


def write(folder, model, state, preprocessing):
    metadata = {"classes": runs.CLASSES, "preprocessing": preprocessing}
    return export_classifier(folder / "model.safetensors", model, state, metadata)


@pytest.mark.parametrize(
    ("name", "options", "crop"),
    [
        ("resnet18", {"symmetric_padding": True}, "timm_center_0.9"),
        ("vit_ti_patch16", VIT, "resize_crop_1.0"),
    ],
)
def test_what_is_written_is_read_back_as_pretrained(tmp_path, name, options, crop):
    model, state = randomized(name, (8, 8, 3), **options)
    preprocessing = Preprocessing((8, 8), (0.1, 0.2, 0.3), (0.4, 0.5, 0.6), crop)
    write(tmp_path, model, state, preprocessing)
    pretrained = Pretrained(tmp_path)
    read = eqx.nn.make_with_state(pretrained.model)()
    found, wanted = (dict(trees.named_arrays(pair)) for pair in (read, (model, state)))
    jax.tree.map(np.testing.assert_array_equal, found, wanted)
    assert options.items() <= pretrained.options.items()
    image = np.random.default_rng(0).integers(0, 256, (30, 20, 3), "u1")
    inputs = [p.normalize(p.cut(image)) for p in (pretrained.preprocessing, preprocessing)]
    np.testing.assert_array_equal(*inputs)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("resnet18", {}, "does not pad both sides equally.*--model.symmetric-padding True"),
        ("resnet18", {"symmetric_padding": True, "stem_stride": 2}, "no max-pool"),
        ("resnet18_v2", {"symmetric_padding": True}, "those of v2"),
        ("resnet4", {"symmetric_padding": True}, "no ResNet of its size"),
        ("vit_ti_patch16", VIT, "pads its images of 10×8.*--image-size"),
        ("mixer_s_patch16", {"depth": 1}, "this is a Mixer"),
    ],
)
def test_a_model_that_pytorch_would_compute_otherwise_is_refused(tmp_path, name, options, reason):
    build = eqx.nn.make_with_state(create_model)
    like = eqx.filter_eval_shape(build, name, (10, 8, 3), 3, key=jax.random.key(0), **options)
    with pytest.raises(et.InputError, match=reason):
        write(tmp_path, *like, Preprocessing((10, 8)))
    assert not list(tmp_path.iterdir())


def resnet_in_pytorch(folder, x):
    """A ResNet-18 of PyTorch's modules, named as in timm, which must take every tensor."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            stride = width // inputs
            self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
            self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
            self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
            projection = nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width)
            self.downsample = nn.Sequential(*projection * (stride - 1))

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (y + self.downsample(x)).relu()

    config, net = json.loads((folder / "config.json").read_text()), nn.Sequential()
    assert config["architecture"] == "resnet18"
    net.conv1, net.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    net.pool = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    for stage, width in enumerate((64, 128, 256, 512), 1):
        blocks = Block(max(64, width // 2), width), Block(width, width)
        net.add_module(f"layer{stage}", nn.Sequential(*blocks))
    net.mean = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net.fc = nn.Linear(512, config["num_classes"])
    tensors = load_file(folder / "model.safetensors")
    net.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    return net.eval()(torch.tensor(x)).softmax(1).detach().numpy()


def vit_in_transformers(folder, images):
    import transformers

    load = transformers.ViTForImageClassification.from_pretrained
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    processor = transformers.ViTImageProcessorPil.from_pretrained(folder)
    logits = model(**processor(images, return_tensors="pt")).logits
    return logits.softmax(1).detach().numpy(), model.config.id2label


def train_and_export(folder, side, options):
    """The image files, and the probabilities that `predict` and ONNX Runtime agree on."""
    files, run_dir = runs.write_photos(folder / "photos", side), folder / "run"
    short = "--steps 8 --batch-size 4 --devices 1 --valid-fraction 0 --optimizer.warmup 1"
    command("classify train", short, options, "--data", folder / "photos", "--run-dir", run_dir)
    for name in ("model.onnx", "model.safetensors"):
        command("export", run_dir, "--output", folder / name)
    classes = consumer.description(folder / "model.onnx")["classes"]
    expected = runs.probabilities(run_dir, files, classes)
    assert expected.std(0).min() > 0.005
    assert_close(consumer.run_onnx(folder / "model.onnx", files)[0], expected)
    return files, expected


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.download
def test_a_fine_tuned_resnet_gives_the_same_probabilities_everywhere(tmp_path):
    options = """--model.pretrained timm/resnet18.a1_in1k --image-size 64
        --optimizer.learning-rate 0.02"""
    files, expected = train_and_export(tmp_path, 70, options)
    x = consumer.normalized(files, consumer.description(tmp_path / "model.safetensors"))
    assert_close(resnet_in_pytorch(tmp_path, x), expected)


@pytest.mark.download
def test_a_trained_vit_gives_the_same_probabilities_everywhere(tmp_path):
    options = """--model.name vit_ti_patch16 --model.width 16 --model.depth 2 --model.heads 2
        --model.patch-size 4 --image-size 8 12 --model.crop resize_crop_1
        --optimizer.learning-rate 0.05"""
    files, expected = train_and_export(tmp_path, 20, options)
    found, labels = vit_in_transformers(tmp_path, [et.data.read_image(file) for file in files])
    assert_close(found, expected)
    assert list(labels.values()) == consumer.description(tmp_path / "model.safetensors")["classes"]


@pytest.mark.download
def test_a_vit_that_crops_refuses_an_image_that_was_not_cut(tmp_path):
    model, state = randomized("vit_ti_patch16", (8, 8, 1), **VIT)
    preprocessing = Preprocessing((8, 8), (0.3,), (0.2,))
    assert "first cut" in write(tmp_path, model, state, preprocessing)
    image = np.random.default_rng(0).integers(0, 256, (30, 20, 1), "u1")
    with pytest.raises(ValueError, match="size"):
        vit_in_transformers(tmp_path, [image])
    logits, _ = eqx.filter_jit(model)(preprocessing.normalize(preprocessing.cut(image)), state)
    assert_close(
        vit_in_transformers(tmp_path, [preprocessing.cut(image)])[0][0], jax.nn.softmax(logits)
    )
