"""A `Preprocessing` in numbers and words, from which anybody can repeat it exactly."""

from typing import Any

from eqtrain.vision.preprocessing import Preprocessing, parse_crop

_CENTRE = "A crop starts at (whole - part + 1) // 2 along each axis."
_RESIZE = "Resize 8-bit pixels as Pillow's Image.resize does."


def spell_out(preprocessing: Preprocessing) -> dict[str, Any]:
    """What `cut` and `normalize` do, for a JSON file. Sizes are heights, then widths."""
    size = preprocessing.size
    resizes_first, amount = parse_crop(preprocessing.crop, size)
    if resizes_first:
        resized = [round(side + amount if amount > 1 else side / amount) for side in size]
        steps = "Stretch the image to `resized`, then crop `size` from its centre."
        crop = {"method": "resize_crop", "resized": resized}
    else:
        steps = (
            "With zoom = fraction * min(height / size[0], width / size[1]), crop "
            "max(1, round(size * zoom)) from the centre, with halves rounded to even. "
            "Then resize that to `size`."
        )
        crop = {"method": "crop_resize", "fraction": amount}
    return {
        "size": list(size),
        **crop,
        "interpolation": preprocessing.interpolation,
        "antialias": True,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "how": f"{steps} {_CENTRE} {_RESIZE}",
    }


def per_channel(values: tuple[float, ...], channels: int) -> list[float]:
    """A `mean` or a `std`, which may be one value for all channels, with a value for each."""
    return list(values) * (channels // len(values))
