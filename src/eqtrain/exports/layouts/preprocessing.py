"""A `Preprocessing` in numbers and words, from which anybody can repeat it exactly."""

from typing import Any

from eqtrain.vision.preprocessing import Preprocessing, parse_crop, scaled_size

_STARTS = {
    "timm": "round((whole - part) / 2), with halves rounded to even,",
    "transformers": "(whole - part) // 2",
}
_RESIZE = "Resize 8-bit pixels as Pillow's Image.resize does."


def spell_out(preprocessing: Preprocessing) -> dict[str, Any]:
    """What `cut` and `normalize` do, for a JSON file. Sizes are heights, then widths."""
    size = preprocessing.size
    method, amount = parse_crop(preprocessing.crop, size)
    start = _STARTS.get(method.partition("_")[0], "(whole - part + 1) // 2")
    crop: dict[str, Any]
    if method == "crop_resize":
        steps = (
            "With zoom = fraction * min(height / size[0], width / size[1]), crop "
            "max(1, round(size * zoom)) from the centre, with halves rounded to even. "
            "Then resize that to `size`."
        )
        crop = {"method": method, "fraction": amount}
    else:
        scale = "Stretch the image to `resized`"
        if method.endswith("center"):
            scale = "Scale the image until it just covers `resized`, rounding the other side down"
        steps = f"{scale}, then crop `size` from its centre."
        crop = {"method": method, "resized": scaled_size(preprocessing.crop, size)}
    return {
        "size": list(size),
        **crop,
        "interpolation": preprocessing.interpolation,
        "antialias": True,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "how": f"{steps} A crop starts at {start} along each axis. {_RESIZE}",
    }


def per_channel(values: tuple[float, ...], channels: int) -> list[float]:
    """A `mean` or a `std`, which may be one value for all channels, with a value for each."""
    return list(values) * (channels // len(values))
