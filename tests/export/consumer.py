"""What the user of an export writes, from its description alone. It imports nothing of eqtrain."""

import json

import numpy as np
from PIL import Image


def description(path):
    return json.loads(path.with_name(f"{path.name}.json").read_text())


def pixels(files, about):
    """The uint8 batch for these image files."""
    return np.stack([np.atleast_3d(cut(file, about)) for file in files])


def cut(file, about):
    steps = about["preprocessing"]
    size, resample = np.array(steps["size"]), Image.Resampling[steps["interpolation"].upper()]

    def resize(image, sides):
        return image.resize((int(sides[1]), int(sides[0])), resample)

    def crop(image, sides, up):
        top, left = (np.array(image.size[::-1]) - sides + up) // 2
        return image.crop((left, top, left + sides[1], top + sides[0]))

    with Image.open(file) as opened:
        image = opened.convert("L" if about["channels"] == 1 else "RGB")
    if about.get("pixel_range"):
        black, white = about["pixel_range"]
        scaled = (np.array(image, float) - black) * (255 / (white - black))
        image = Image.fromarray(scaled.round().clip(0, 255).astype("u1"))
    whole = np.array(image.size[::-1])
    if steps["method"] == "crop_resize":
        zoom = steps["fraction"] * min(whole / size)
        return resize(crop(image, (size * zoom).round().clip(1), up=1), size)
    if steps["method"] == "resize_crop":
        return crop(resize(image, steps["resized"]), size, up=1)
    if "resized" in steps:
        sides = np.array(steps["resized"])
        if steps["method"].endswith("center"):
            sides = np.maximum(sides, sides[::-1] * whole // whole[::-1])
        spare = sides - size
        up = 2 * (spare / 2).round().astype(int) - spare if "timm" in steps["method"] else 0
        return crop(resize(image, sides), size, up)
    return crop(resize(image, (whole * max(size / whole)).round()), size, up=0)


def normalized(files, about):
    """The float32 batch that PyTorch takes."""
    steps = about["preprocessing"]
    x = (pixels(files, about) / 255 - steps["mean"]) / steps["std"]
    return x.transpose(0, 3, 1, 2).astype("f4")


def run_onnx(path, files):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, {"input": pixels(files, description(path))})
