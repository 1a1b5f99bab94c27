import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import eqtrain as et
from eqtrain import vision
from eqtrain.vision import Augmentation, Preprocessing, RandAugment
from eqtrain.vision.augment import regions
from eqtrain.vision.augment.operations import IMAGENET, XRAY
from tests import models
from tests.models import KEY

pytestmark = pytest.mark.slow

HEIGHT, WIDTH = 56, 84
KEYS = jax.random.split(KEY, 6)
GREY = (128,) * 3


def photograph(seed=0):
    """Smooth shapes with grain, and a different range in each channel."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, [240, 200, 140], (5, 7, 3), np.uint8))
    smooth = np.array(coarse.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))
    return smooth + rng.integers(0, 9, smooth.shape, np.uint8)


PIXELS = photograph()
PICTURE = Image.fromarray(PIXELS)


@functools.cache
def applier(style, magnitude):
    return jax.jit(jax.vmap(RandAugment(1, magnitude, style)._apply, (None, None, 0)))


def results(style, name, magnitude=5, image=PIXELS):
    """The operation's result under each key, with the uniform draws that it was given."""
    index = RandAugment(style=style).operations.index(name)
    draws = jax.vmap(lambda key: jax.random.uniform(key, (4,)))(KEYS)
    images = applier(style, magnitude)(jnp.int32(index), image.transpose(2, 0, 1), KEYS)
    return list(
        zip(np.asarray(images, int).transpose(0, 2, 3, 1), np.asarray(draws, float), strict=True)
    )


def affine(*coefficients):
    return PICTURE.transform(PICTURE.size, Image.Transform.AFFINE, coefficients, fillcolor=GREY)


def with_box(centre, sides, fill):
    rows, columns = np.indices((HEIGHT, WIDTH)) - np.floor(centre * [HEIGHT, WIDTH])[:, None, None]
    inside = [(-s / 2 <= d) & (d < s / 2) for d, s in zip((rows, columns), sides, strict=True)]
    return np.where((inside[0] & inside[1])[..., None], fill, PIXELS)


def imagenet_definition(name, m, draws):
    signed, factor = -m if draws[0] < 0.5 else m, 0.1 + 1.8 * m
    return {
        "autocontrast": lambda: ImageOps.autocontrast(PICTURE),
        "equalize": lambda: ImageOps.equalize(PICTURE),
        "invert": lambda: ImageOps.invert(PICTURE),
        "rotate": lambda: PICTURE.rotate(30 * signed, fillcolor=GREY),
        "shear_x": lambda: affine(1, 0.3 * signed, 0, 0, 1, 0),
        "shear_y": lambda: affine(1, 0, 0, 0.3 * signed, 1, 0),
        "translate_x": lambda: affine(1, 0, 100 * signed * WIDTH / 224, 0, 1, 0),
        "translate_y": lambda: affine(1, 0, 0, 0, 1, 100 * signed * HEIGHT / 224),
        "posterize": lambda: ImageOps.posterize(PICTURE, min(int(4 * m), 8)),
        "solarize": lambda: ImageOps.solarize(PICTURE, min(int(256 * m), 256)),
        "solarize_add": lambda: (PIXELS + int(110 * m) * (PIXELS < 128)).clip(0, 255),
        "color": lambda: ImageEnhance.Color(PICTURE).enhance(factor),
        "contrast": lambda: ImageEnhance.Contrast(PICTURE).enhance(factor),
        "brightness": lambda: ImageEnhance.Brightness(PICTURE).enhance(factor),
        "sharpness": lambda: ImageEnhance.Sharpness(PICTURE).enhance(factor),
        "cutout": lambda: with_box(
            draws[:2], [2 * int(40 * m * side / 224) for side in (HEIGHT, WIDTH)], 128
        ),
    }[name]()


@pytest.mark.parametrize("magnitude", [7, 23])
@pytest.mark.parametrize("name", IMAGENET)
def test_an_imagenet_operation_is_pillows(name, magnitude):
    for actual, draws in results("imagenet", name, magnitude):
        error = np.abs(actual - np.asarray(imagenet_definition(name, magnitude / 10, draws)))
        if name.startswith(("rotate", "shear")):  # Pillow finds the nearest pixel in fixed point.
            assert np.mean(error > 0) < 0.005
        else:  # Pillow cuts fractions off, where these are rounded.
            blends = name in ("autocontrast", "color", "contrast", "brightness", "sharpness")
            assert error.max() <= blends


def sample(rows, columns):
    """Bilinear interpolation over black, as a sum of tent functions."""
    tents = [
        np.maximum(1 - np.abs(places[..., None] - np.arange(size)), 0)
        for places, size in ((rows, HEIGHT), (columns, WIDTH))
    ]
    return np.einsum("hwi,hwj,ijc->hwc", *tents, PIXELS, optimize=True)


def xray_definition(name, draws, m=0.5):
    from statistics import NormalDist

    x, spread, (rows, columns) = PIXELS.astype(float), m * (2 * draws - 1), np.indices((56, 84))
    grey, mean = x @ [[0.2989], [0.587], [0.114]], x.mean((0, 1))
    cos, sin = np.cos(spread[0] * np.pi / 2), np.sin(spread[0] * np.pi / 2)
    down, right = rows - (HEIGHT - 1) / 2, columns - (WIDTH - 1) / 2
    return {
        "flip": lambda: x[:, ::-1],
        "translate": lambda: sample(
            rows + 0.1 * spread[0] * HEIGHT, columns + 0.3 * spread[1] * WIDTH
        ),
        "desaturate": lambda: x + np.clip(NormalDist(m, 0.15).inv_cdf(draws[0]), 0, 1) * (grey - x),
        "autocontrast": lambda: (x - x.min()) * 255 / np.ptp(x),
        "equalize": lambda: np.asarray(ImageOps.equalize(PICTURE)),
        "contrast": lambda: mean + (1 + spread[0]) * (x - mean),
        "brightness": lambda: (1 + spread[0]) * x,
        "cutout": lambda: with_box(draws[:2], draws[2:] * HEIGHT / 3, 0),
        "rotate": lambda: sample(
            cos * down + sin * right + (HEIGHT - 1) / 2, cos * right - sin * down + (WIDTH - 1) / 2
        ),
    }[name]().clip(0, 255)


@pytest.mark.parametrize("name", XRAY)
def test_an_xray_operation_is_its_definition(name):
    for actual, draws in results("xray", name):
        np.testing.assert_allclose(actual, xray_definition(name, draws), atol=1)


@pytest.mark.parametrize("style", ["imagenet", "xray"])
@pytest.mark.parametrize("name", ["autocontrast", "equalize"])
def test_a_constant_image_has_no_range_to_stretch(style, name):
    flat = np.full_like(PIXELS, 77)
    assert (results(style, name, 7 if style == "imagenet" else 5, flat)[0][0] == 77).all()


@pytest.mark.parametrize(("style", "skipped"), [("imagenet", 0), ("xray", 1 / 11)])
def test_every_operation_is_drawn_equally_often(style, skipped):
    augment = RandAugment(style=style)
    count = len(augment.operations)
    drawn = np.bincount(jax.vmap(augment._draw)(jax.random.split(KEY, 40_000)), minlength=count + 1)
    np.testing.assert_allclose(drawn / 40_000, [(1 - skipped) / count] * count + [skipped], 0.08)


def test_layers_add_up_and_a_skipped_one_undoes_nothing():
    flips = RandAugment(3, style="xray", operations=("flip",))
    images = jax.vmap(flips, (None, 0))(jnp.uint8([[[0], [255]]]), jax.random.split(KEY, 4000))
    odd = (10 / 11) ** 3 + 3 * (10 / 11) / 11**2
    assert np.mean(images[:, 0, 0, 0] == 255) == pytest.approx(odd, abs=0.025)


@pytest.mark.parametrize("size", [(16, 20), (64, 64)])
def test_a_crop_is_resized_as_by_pillow(size):
    box = np.array([[0.2, 0.1], [0.9, 0.65]], "f4")
    (top, left), (bottom, right) = box * [HEIGHT, WIDTH]
    expected = PICTURE.resize(size[::-1], Image.Resampling.BICUBIC, (left, top, right, bottom))
    actual = regions.resize_box(jnp.asarray(PIXELS), jnp.asarray(box), size)
    np.testing.assert_allclose(np.asarray(actual, int), np.asarray(expected), atol=1)


def test_boxes_have_the_area_and_shape_asked_for_in_the_true_image():
    def boxes(aspect):
        draw = lambda key: regions.random_box(key, aspect, (0.08, 1), (0.75, 4 / 3), 0.25)  # noqa: E731
        return np.asarray(jax.vmap(draw)(jax.random.split(KEY, 2000)))

    found = boxes(1.5)
    heights, widths = (found[:, 1] - found[:, 0]).T
    assert found.min() >= 0
    assert found.max() <= 1 + 1e-6
    ratios, areas = (x[heights != 0.25] for x in (1.5 * widths / heights, heights * widths))
    assert (ratios.min(), ratios.max()) == pytest.approx((0.75, 4 / 3), abs=0.01)
    assert (areas.min(), areas.max()) == pytest.approx((0.08, 8 / 9), abs=0.04)
    assert (boxes(100.0) == [[0.375] * 2, [0.625] * 2]).all()


def test_flipping_jitter_and_erasing_are_their_definitions():
    keys, image = jax.random.split(KEY, 400), jnp.asarray(PIXELS)
    flipped = np.asarray(jax.vmap(vision.random_flip, (None, 0))(image, keys))
    shares = [(flipped == x).all((1, 2, 3)).mean() for x in (PIXELS, PIXELS[:, ::-1])]
    assert (shares[0], sum(shares)) == (pytest.approx(0.5, abs=0.08), 1)

    expected = PICTURE
    enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    factors = jax.random.uniform(KEY, (3,), minval=0.6, maxval=1.4)
    for enhancer, factor in zip(enhancers, factors.tolist(), strict=True):
        expected = enhancer(expected).enhance(factor)
    actual = np.asarray(vision.color_jitter(image, KEY, 0.4), int)
    np.testing.assert_allclose(actual, np.asarray(expected), atol=4)  # Three truncations.

    erased = np.asarray(jax.vmap(vision.random_erase, (None, 0))(jnp.full((40, 60, 1), 9.0), keys))
    areas = (erased != 9).mean((1, 2, 3))
    assert np.mean(areas > 0) == pytest.approx(0.25, abs=0.07)
    assert 0.015 < areas[areas > 0].min() < areas.max() < 0.36
    noise = erased[erased != 9]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize("mix_first", [False, True])
def test_a_mixed_target_has_the_shares_of_its_image(mix_first):
    augment = Augmentation.parse("cutmix_mixup_1", mix_first=mix_first)
    plain = Preprocessing((12, 12), (0,), (1,))
    images = np.repeat(np.uint8([0, 255]), 200)[:, None, None, None] * np.ones((12, 12, 1), "u1")
    run = jax.vmap(functools.partial(augment, preprocessing=plain), axis_name="batch")
    mixed, targets = run(images, images[:, 0, 0] / np.float32(255), jax.random.split(KEY, 400))
    np.testing.assert_allclose(mixed.mean((1, 2)), targets, atol=0.002)
    blends, boxes = np.split(np.asarray(mixed), 2)
    assert np.ptp(blends, (1, 2, 3)).max() == 0
    assert blends.std() == pytest.approx(math.sqrt(1 / 12), abs=0.03)  # Beta(1, 1) is uniform.
    assert set(np.unique(boxes)) == {0, 1}
    # The mean of U (1 - √U / 4)²: a box of area U, clipped.
    assert boxes.mean() == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.04)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("none", (False, None, None)),
        ("cutmix_mixup_randaugment_405", (True, 0.2, RandAugment(4, 5))),
        ("cutmix_mixup_0.4_randaugment_415", (True, 0.4, RandAugment(4, 15))),
        ("mixup_cutmix", (True, 0.2, None)),
        ("randaugment_9", (False, None, RandAugment(2, 9))),
    ],
)
def test_the_policy_is_parsed(policy, expected):
    parsed = Augmentation.parse(policy)
    assert (parsed.cutmix, parsed.mixup, parsed.randaugment) == expected


@pytest.mark.parametrize(
    "policy", ["autoaugment_5", "randaugment", "randaugment_5_mixup", "mixup_0"]
)
def test_a_bad_policy_is_refused(policy):
    with pytest.raises(et.InputError, match=f"cannot be '{policy}'|alpha must be positive"):
        Augmentation.parse(policy)


def test_devices_and_accumulation_change_nothing_and_gather_nothing():
    options = {"crop_area": (0.3, 1), "flip": True, "erase": 0.5, "jitter": 0.2}
    augment = Augmentation.parse("cutmix_mixup_randaugment_205", **options)

    @et.per_example
    def loss_fn(model, example, key):
        x, target = augment(example["image"], example["own"], key, Preprocessing((8, 8)))
        row = example["own"][:, None] * jnp.concatenate([x.ravel(), target])
        return model["w"] * x.mean(), {"rows": et.Sum(row)}

    images = np.stack([photograph(seed)[::4, ::6] for seed in range(16)])
    batch, rows = {"image": images, "own": np.eye(16, dtype="f4")}, []
    for devices, accumulate in [(1, 1), (4, 2)]:
        layout = et.data_parallel(devices)
        step = et.make_step(loss_fn, models.optax.sgd(1), layout=layout, accumulate=accumulate)
        state = step.init({"w": jnp.ones(())}, key=KEY)
        rows.append(np.asarray(step(state, batch)[1]["rows"]))
    np.testing.assert_allclose(*rows, atol=1e-5)
    assert len(np.unique(rows[0], axis=0)) == 16
    gathers = [x for x in step.lower(state, batch).compile().as_text().split("\n") if "all-g" in x]
    assert not [line for line in gathers if "8,8,3]" in line]


def test_evaluation_crops_are_pillows():
    def cut(crop, size=(16, 16)):
        return Preprocessing(size, crop=crop).cut(PIXELS)

    def resized(picture, *size):
        return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))

    np.testing.assert_array_equal(
        cut("crop_resize", (32, 32)), resized(PICTURE.crop((28, 14, 56, 42)), 32, 32)
    )
    np.testing.assert_array_equal(
        cut("crop_resize_1"), resized(PICTURE.crop((14, 0, 70, 56)), 16, 16)
    )
    for crop in ("resize_crop_0.8", "resize_crop_4"):
        np.testing.assert_array_equal(cut(crop), resized(PICTURE, 20, 20)[2:18, 2:18])
    for crop in ("centre", "crop_resize_2", "resize_crop_0"):
        with pytest.raises(et.InputError, match=f"'{crop}'"):
            cut(crop)


def test_autoaugment_gives_what_pillow_does_for_a_row_of_its_policy():
    image = photograph()
    policy, keys = Augmentation.parse("autoaugment"), jax.random.split(KEY, 2000)
    found = np.asarray(jax.jit(jax.vmap(policy._distort, (None, 0)))(image, keys))
    picture = Image.fromarray(image)
    # A share is the sum, over the rows that can give this result, of their chances.
    for expected, share in [
        (ImageOps.posterize(picture, 5), (1 - 0.4**2 + 0.4 * 0.4) / 25),
        (ImageOps.equalize(ImageOps.invert(picture)), 2 * 0.6 / 25),
    ]:
        is_it = np.abs(found.astype(int) - np.asarray(expected)).max((1, 2, 3)) == 0
        assert is_it.mean() == pytest.approx(share, abs=0.015)
