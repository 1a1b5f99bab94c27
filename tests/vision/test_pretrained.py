import json

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import eqtrain as et
from eqtrain.vision import Pretrained
from tests.vision import definitions as define, published


def logits(pretrained, x):
    model, state = eqx.nn.make_with_state(pretrained.model)(x.shape[:2])
    return np.asarray(define.run(model, x, state)[0])


@pytest.mark.parametrize("dtype", ["f4", "f2", jnp.bfloat16])
def test_a_local_vit_computes_what_its_tensors_say(tmp_path, dtype):
    tensors = {k: v.astype(float) for k, v in published.write_vit(tmp_path, dtype=dtype).items()}
    pretrained, image = Pretrained(tmp_path / "model.safetensors"), define.random(8, 8, 3)
    np.testing.assert_allclose(
        logits(pretrained, image), published.vit_logits(tensors, image), atol=1e-5
    )
    assert (pretrained.preprocessing.size, pretrained.preprocessing.std) == ((8, 8), (0.5,) * 3)


def test_positions_are_interpolated_to_another_size(tmp_path):
    stored = published.write_vit(tmp_path)["vit.embeddings.position_embeddings"][0]
    positions = Pretrained(tmp_path).model((8, 24)).backbone.positions
    np.testing.assert_array_equal(positions[0], stored[0])
    # The centre of each old cell is the centre of a new one.
    np.testing.assert_allclose(
        positions[1:].reshape(2, 6, 8)[:, 1::3].reshape(4, 8), stored[1:], 1e-5
    )


def test_a_local_resnet_brings_its_statistics_and_preprocessing(tmp_path):
    tensors = published.write_resnet18(tmp_path)
    given = {"input_size": [3, 160, 160], "crop_pct": 0.9, "mean": [0.1, 0.2, 0.3]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": given}))
    pretrained = Pretrained(tmp_path)
    model, state = eqx.nn.make_with_state(pretrained.model)()
    layer = model.backbone.stages[1][0].shortcut
    variance = state.get(layer.norm.statistics)["variance"]
    np.testing.assert_array_equal(variance, tensors["layer2.0.downsample.1.running_var"])
    assert pretrained.name == "resnet18"
    assert pretrained.preprocessing == et.vision.Preprocessing(
        (160, 160), (0.1, 0.2, 0.3), crop="crop_resize_0.9"
    )
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetblur18"}))
    with pytest.raises(et.InputError, match="is a resnetblur18"):
        Pretrained(tmp_path)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "model.safetensors"

    def refused(source, message):
        with pytest.raises(et.InputError, match=message):
            Pretrained(source).model()

    refused(path, "no pretrained weights at")
    refused(tmp_path, "has no model.safetensors")
    tensors = published.write_vit(tmp_path)
    save_file(tensors | {"vit.embeddings.mask_token": np.ones(2, "f4")}, path)
    refused(path, r"embeddings.mask_token: stored float32\[2\], given nothing")
    path.write_bytes(path.read_bytes()[:-9])
    refused(path, "is damaged, or is no safetensors file")
    save_file({"wte.weight": np.ones(2, "f4")}, path)
    refused(path, "neither a timm ResNet nor a Hugging Face ViT.*wte.weight")


@pytest.mark.download
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224"])
def test_published_models_know_a_cat_and_a_coffee(name):
    import skimage.data

    pretrained = Pretrained(name)
    for image, label in [(skimage.data.chelsea(), 285), (skimage.data.coffee(), 967)]:
        whole = et.data.resize(image, (224, 224), "bicubic")
        guesses = logits(pretrained, pretrained.preprocessing.normalize(whole))
        assert define.softmax(guesses)[label] > 0.95
        own = pretrained.preprocessing.normalize(pretrained.preprocessing.cut(image))
        assert logits(pretrained, own).argmax() == label


@pytest.mark.download
def test_the_published_resnet_gives_pytorchs_logits():
    import huggingface_hub
    import skimage.data
    import torch
    from torch.nn import functional

    pretrained = Pretrained(name := "timm/resnet18.a1_in1k")
    stored = load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    tensors = {name: torch.tensor(x) for name, x in stored.items()}

    def layer(x, conv, norm, stride):
        weight = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        leaves = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(tensors[f"{norm}.{leaf}"] for leaf in leaves))

    image = pretrained.preprocessing.normalize(pretrained.preprocessing.cut(skimage.data.coffee()))
    x = torch.tensor(np.array(image)).permute(2, 0, 1)[None]
    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in tensors
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
        y = layer(y, f"{block}.conv2", f"{block}.bn2", 1)
        x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = (x + y).relu()
    expected = functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])
    np.testing.assert_allclose(logits(pretrained, image), expected[0], atol=1e-4)
