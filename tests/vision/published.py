"""Files in the layouts of timm and transformers, and those models in NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.vision import definitions as define


def write_resnet18(folder, classes=3):
    rng, tensors = np.random.default_rng(0), {}

    def add(conv, norm, outputs, inputs, size):
        shape = outputs, inputs, size, size
        tensors[f"{conv}.weight"] = rng.standard_normal(shape, "f4") / (size * inputs**0.5)
        for leaf in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{leaf}"] = rng.uniform(0.5, 1, outputs).astype("f4")
        tensors[f"{norm}.num_batches_tracked"] = np.array(7)

    add("conv1", "bn1", inputs := 64, 3, 7)
    for stage, width in enumerate([64, 128, 256, 512], 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            add(f"{block}.conv1", f"{block}.bn1", width, inputs, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1)
            inputs = width
    tensors |= {"fc.weight": define.random(classes, 512), "fc.bias": define.random(classes)}
    save_file(tensors, folder / "model.safetensors")
    return tensors


def write_vit(folder, width=8, patch=4, side=8, dtype="f4"):
    shapes = {
        "vit.embeddings.cls_token": (1, 1, width),
        "vit.embeddings.position_embeddings": (1, 1 + (side // patch) ** 2, width),
    }
    layers = {
        "layernorm_before": (width,),
        "layernorm_after": (width,),
        "attention.output.dense": (width, width),
        "intermediate.dense": (4 * width, width),
        "output.dense": (width, 4 * width),
    } | {f"attention.attention.{part}": (width, width) for part in ("query", "key", "value")}
    layers = {f"vit.encoder.layer.{n}.{k}": shape for n in range(2) for k, shape in layers.items()}
    layers |= {"vit.embeddings.patch_embeddings.projection": (width, 3, patch, patch)}
    for name, shape in (layers | {"vit.layernorm": (width,), "classifier": (3, width)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {
        name: (0.3 * define.random(*shape, seed=seed)).astype(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"num_attention_heads": 2}))
    return tensors


def vit_logits(tensors, image, heads=2, patch=4):
    def dense(name, x):
        return x @ tensors[f"{name}.weight"].reshape(-1, x.shape[-1]).T + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    cut = define.patches(image, patch).transpose(0, 3, 1, 2)
    x = dense("vit.embeddings.patch_embeddings.projection", cut.reshape(len(cut), -1))
    x = np.concatenate([tensors["vit.embeddings.cls_token"][0], x])
    x = x + tensors["vit.embeddings.position_embeddings"][0]
    for layer in ("vit.encoder.layer.0", "vit.encoder.layer.1"):
        y = norm(f"{layer}.layernorm_before", x)
        q, k, v = (
            dense(f"{layer}.attention.attention.{part}", y).reshape(len(x), heads, -1)
            for part in ("query", "key", "value")
        )
        weights = define.softmax(np.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5)
        y = np.einsum("hqk,khd->qhd", weights, v).reshape(x.shape)
        x = x + dense(f"{layer}.attention.output.dense", y)
        y = dense(f"{layer}.intermediate.dense", norm(f"{layer}.layernorm_after", x))
        x = x + dense(f"{layer}.output.dense", define.gelu(y))
    return dense("classifier", norm("vit.layernorm", x[0]))
