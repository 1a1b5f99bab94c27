import json

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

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
        (160, 160), (0.1, 0.2, 0.3), crop="timm_center_0.9"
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
    refused(path, "is none of the plain ResNets.*wte.weight")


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


@pytest.mark.parametrize(
    ("settings", "crop", "size", "mean", "std"),
    [
        ({"size": 12, "do_center_crop": True, "crop_size": 9}, "squash_0.75", 9, 0.5, 0.5),
        ({"size": {"shortest_edge": 8}, "do_normalize": False}, "center_1.0", 8, 0, 1),
        ({"do_rescale": False, "image_mean": 51, "image_std": 255}, "squash_1.0", 8, 0.2, 1),
    ],
)
def test_a_processors_settings_are_followed(tmp_path, settings, crop, size, mean, std):
    published.write_vit(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    expected = (size, size), (mean,) * 3, (std,) * 3, f"transformers_{crop}", "bilinear"
    assert Pretrained(tmp_path).preprocessing == et.vision.Preprocessing(*expected)
