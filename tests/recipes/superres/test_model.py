import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import eqtrain as et
from eqtrain.recipes.superres import metrics, waves
from eqtrain.recipes.superres.config import ModelConfig, PatchConfig
from eqtrain.recipes.superres.data import draw_example
from eqtrain.recipes.superres.field import HeatField
from eqtrain.recipes.superres.matlab import imresize
from eqtrain.recipes.superres.model import Thera, locate
from eqtrain.recipes.superres.upscaling import Upscaler
from tests import models
from tests.models import KEY
from tests.recipes.superres import tiny
from tests.vision import definitions as define

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("backbone", "counts"),
    [("edsr", [1_228_801, 2_633_569, 5_851_115]), ("rdn", [21_982_337, 23_387_105, 26_604_651])],
)
def test_the_published_sizes_have_their_parameters(backbone, counts):
    configs = (ModelConfig(backbone=backbone, tail=tail) for tail in ("air", "plus", "pro"))
    outlines = (eqx.filter_eval_shape(Thera, config, key=KEY) for config in configs)
    assert list(map(models.count_parameters, outlines)) == counts


def test_the_field_and_its_jacobian_are_their_definitions():
    field, encodings, offsets = tiny.model().field, define.random(5, 4), define.random(5, 2) / 3
    values, jacobian = field(jnp.asarray(encodings), jnp.asarray(offsets), 0.3)
    np.testing.assert_allclose(values, tiny.heat(field, encodings, offsets, 0.3), atol=1e-5)
    for axis, nudge in enumerate(1e-6 * np.eye(2)):
        ahead, behind = (tiny.heat(field, encodings, offsets + x, 0) for x in (nudge, -nudge))
        np.testing.assert_allclose(jacobian[..., axis], (ahead - behind) / 2e-6, atol=1e-4)


def test_frequencies_start_evenly_over_a_disc():
    field = eqx.filter_jit(HeatField)(1, ModelConfig(components=4000), key=KEY)
    areas = np.sum(np.square(field.frequencies / (16 * np.pi)), 0)
    np.testing.assert_allclose(np.quantile(areas, [0.25, 0.5, 1]), [0.25, 0.5, 1], atol=0.03)
    assert field.diffusivity == pytest.approx(0.05965, abs=1e-5)
    config = ModelConfig(components=4000, initial_diffusivity=0.25)
    assert eqx.filter_jit(HeatField)(1, config, key=KEY).diffusivity == 0.25


@pytest.mark.parametrize("size", [(20, 40), (25, 31), (15, 90), (7, 20)])
def test_a_grid_of_any_shape_is_each_pixel_at_the_right_time(size):
    model, image = tiny.model(), tiny.pixels(10, 20, 3)
    expected = tiny.enlarged(model, image, size).clip(0, 1)
    assert np.mean(expected < 1) > 0.2
    np.testing.assert_allclose(Upscaler(model, ensemble=False)(image, size), expected, atol=2e-5)


def test_the_ensemble_averages_four_rotations_before_clipping():
    model, image = tiny.model(), tiny.pixels(10, 20, 3)
    sizes = [(20, 40), (40, 20)] * 2
    turned = [np.rot90(tiny.enlarged(model, np.rot90(image, n), sizes[n]), -n) for n in range(4)]
    expected = np.mean(turned, 0).clip(0, 1)
    np.testing.assert_allclose(Upscaler(model)(image, (20, 40)), expected, atol=2e-5)


def test_training_sees_what_inference_gives():
    model, image = tiny.model(), tiny.pixels(10, 10, 3)
    cells, offsets = locate(np.indices((15, 15)).reshape(2, -1).T, 15, 10)
    assert offsets.min() == -0.5  # Some centres lie on a border.
    source, expected = jnp.asarray(image / 255), tiny.enlarged(model, image, (15, 15))
    colours, _ = eqx.filter_jit(model)(source, cells, offsets, np.float32(1 / 1.5**2))
    np.testing.assert_allclose(colours.reshape(15, 15, 3), expected, atol=2e-5)
    whole = eqx.filter_jit(model.magnify)(source, 3)
    np.testing.assert_allclose(whole, tiny.enlarged(model, image, (30, 30)), atol=2e-5)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_tiles_leave_no_trace(name):
    model, image, shares = tiny.model(name), tiny.pixels(13, 190, 3), []
    tiled = Upscaler(model, ensemble=False)
    tiled._tile_side = 64
    assert len(tiled._spans(190)) > 2
    expected = tiny.enlarged(model, image, (30, 437)).clip(0, 1)
    np.testing.assert_allclose(tiled(image, (30, 437), shares.append), expected, atol=2e-5)
    assert sum(shares) == pytest.approx(1)


def test_the_default_budget_grows_until_tiles_are_exact(monkeypatch):
    monkeypatch.setattr("eqtrain.recipes.superres.upscaling._USUAL_MEGABYTES", 0.005)
    model, image = tiny.model(), tiny.pixels(10, 20, 3)
    expected = tiny.enlarged(model, image, (20, 40)).clip(0, 1)
    np.testing.assert_allclose(
        Upscaler(model, ensemble=False)(image, (20, 40)), expected, atol=2e-5
    )


def test_a_budget_that_is_too_small_for_exact_tiles_says_so():
    model, image = tiny.model(), tiny.pixels(10, 20, 3)
    with pytest.warns(et.EqtrainWarning, match="borders are approximate"):
        result = Upscaler(model, megabytes=0.005, ensemble=False)(image, (20, 40))
    assert np.abs(result - tiny.enlarged(model, image, (20, 40)).clip(0, 1)).mean() < 0.02


def test_swin_attends_within_shifted_windows_that_do_not_wrap():
    block, x = tiny.model("pro").tail.groups[0].blocks[1], define.random(8, 12, 4)
    places, tokens = np.indices((8, 12)).reshape(2, -1).T, x.reshape(-1, 4)
    parts = block.attention.query, block.attention.key, block.attention.value
    q, k, v = (define.dense(part, tokens).reshape(-1, 2, 2) for part in parts)
    windows, (down, across) = (places + 2) // 4, np.moveaxis(places[:, None] - places, -1, 0)
    bias = np.array(block.positions)[(7 * (down + 3) + across + 3).clip(0, 48)]
    together = (windows[:, None] == windows).all(-1, keepdims=True)
    logits = np.where(together, np.einsum("qhd,khd->qkh", q, k) / 2**0.5 + bias, -np.inf)
    mixed = np.einsum("qkh,khd->qhd", define.softmax(logits, 1), v).reshape(x.shape)
    expected = define.dense(block.attention.output, mixed)
    np.testing.assert_allclose(eqx.filter_jit(block._attend)(x), expected, atol=1e-5)


def test_resizing_is_pillows_away_from_the_edges():
    image = np.asarray(Image.fromarray(tiny.pixels(8, 10, 3) // 2 + 64).resize((60, 48)))
    for height, width in [(16, 20), (96, 150)]:
        expected = np.asarray(Image.fromarray(image).resize((width, height)), int)
        assert np.abs(imresize(image, (height, width)) - expected)[5:-5, 5:-5].max() <= 2
    assert (imresize(np.full((2, 3, 1), 77, np.uint8), 0.3) == 77).all()


def test_the_metrics_are_scikit_images():
    from skimage import metrics as skimage

    a = tiny.pixels(20, 24, 3) / 255
    b = 0.6 * a + tiny.pixels(20, 24, 3, seed=1) / 1000
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    expected = skimage.structural_similarity(a, b, data_range=1, **options)
    assert metrics.ssim(a, b, luma=False) == pytest.approx(expected)
    assert metrics.psnr(a, b, luma=False) == pytest.approx(skimage.peak_signal_noise_ratio(a, b))


@pytest.mark.parametrize(("side", "largest"), [(200, 4), (25, 2.5), (11, 1.1), (10, 1)])
def test_an_image_is_used_at_the_scales_that_it_allows(side, largest):
    image, config, rng = tiny.pixels(side, 300, 3), PatchConfig(size=10), np.random.default_rng(0)
    examples = [draw_example(image, config, rng, augment=True) for _ in range(300)]
    scales = [example["time"] ** -0.5 for example in examples]
    assert (min(scales), max(scales)) == pytest.approx((min(1.2, largest), largest), abs=0.11)
    for example in examples:
        assert len(np.unique(example["cells"] + example["offsets"], axis=0)) == 100


def test_sampled_pixels_lie_where_their_cells_and_offsets_say():
    ramp = np.uint8(np.moveaxis(np.indices((120, 120))[[0, 1, 0]], 0, -1) * 2)
    config, rng, slopes = (
        dataclasses.replace(PatchConfig(), size=12),
        np.random.default_rng(0),
        set(),
    )
    for _ in range(60):
        example = draw_example(ramp, config, rng, augment=True)
        source, (rows, columns) = example["source"].astype(float), example["cells"].T
        slope = np.array([source[9, 5] - source[2, 5], source[5, 9] - source[5, 2]]) / 7
        expected = source[rows, columns] + example["offsets"] @ slope
        np.testing.assert_allclose(example["target"], expected, atol=2.2)
        slopes.add(np.sign(slope.round()).astype(int).tobytes())
    assert len(slopes) == 8  # Every flip and turn.


def test_the_fast_sine_and_cosine_are_numpys():
    x = np.linspace(-3000, 3000, 100_001, dtype="f4")
    sine, cosine = np.sin(x.astype(float)), np.cos(x.astype(float))
    for wave, expected in [(waves.sin, (sine, cosine)), (waves.cos, (cosine, -sine))]:
        np.testing.assert_allclose(
            jax.jit(jax.vmap(jax.value_and_grad(wave)))(x), expected, 0, 3e-7
        )


def test_no_angle_passes_through_a_product_of_reduced_precision(monkeypatch):
    field = eqx.filter_eval_shape(HeatField, 4, ModelConfig(components=8), key=KEY)
    encodings, points = jnp.zeros((1, 4)), jnp.zeros((1, 2))
    # Without its loop over the one pixel, `on_grid` lets the angles out.
    module = "eqtrain.recipes.superres.field"
    monkeypatch.setattr(f"{module}.map_pixels", lambda fn, xs, width: fn([x[0] for x in xs])[None])

    def all_angles(field):
        angles = []
        monkeypatch.setattr(f"{module}.sin", lambda x: angles.append(x) or x)
        field(encodings, points, 0.1)
        field.on_grid(encodings, points, points, 0.1)
        return angles

    # Lowering drops whatever the angles do not depend on.
    text = jax.jit(all_angles).lower(field).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 3
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
