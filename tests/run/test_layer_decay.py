import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqtrain as et
from eqtrain._base import trees
from eqtrain.optim.layer_decay import _distances, scale_by_layer
from tests.models import KEY


def rates(params, **options):
    """The size of each array's first update by plain SGD, for a gradient of 1."""
    config = et.OptimizerConfig(name="sgd", momentum=0, learning_rate=1, **options)
    optimizer, ones = config.build(1), jax.tree.map(lambda _: jnp.ones(()), params)
    updates, _ = optimizer.update(ones, optimizer.init(ones), ones)
    return {path: -float(update) for path, update in trees.named_arrays(updates)}


def outline(name, **options):
    build = eqx.nn.make_with_state(et.vision.create_model)
    model, _ = eqx.filter_eval_shape(build, name, (8, 8, 3), 2, key=jax.random.key(0), **options)
    return eqx.filter(model, trees.is_array)


def test_a_vit_has_the_rates_of_beit_also_with_a_block_frozen():
    model = outline("vit_s_patch16", depth=3, width=8, heads=2, patch_size=4)
    frozen = jax.tree.map(lambda _: None, model.backbone.blocks[2])
    expected = {"head": 0, "backbone.norm": 0, "backbone.blocks.2": 1, "backbone.blocks.1": 2}
    expected |= {"backbone.blocks.0": 3, "backbone": 4}
    for params in (model, eqx.tree_at(lambda m: m.backbone.blocks[2], model, frozen)):
        for path, rate in rates(params, layer_decay=0.5).items():
            assert rate == 0.5 ** next(n for start, n in expected.items() if path.startswith(start))


def test_blocks_are_counted_through_stages_and_not_in_the_head():
    one = np.ones(1)
    model = {"backbone": {"entry": one, "stages": [[one, one], [one]]}, "head": [one, one]}
    assert list(rates(model, layer_decay=0.5).values()) == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 1]


def test_the_stored_state_is_the_same_with_and_without_it():
    states = [et.OptimizerConfig(layer_decay=x).build(1).init([np.ones(2)]) for x in (1, 0.5)]
    assert len({tuple(dict(trees.named_arrays(state))) for state in states}) == 1


def test_a_model_without_blocks_and_a_growing_rate_are_refused():
    with pytest.raises(et.InputError, match="keeps its blocks in a list"):
        rates({"weight": np.ones(1)}, layer_decay=0.5)
    with pytest.raises(et.InputError, match=r"must lie in \(0, 1\]"):
        et.OptimizerConfig(layer_decay=1.5)


def test_the_last_norm_of_a_v2_resnet_is_next_to_the_output():
    shapes, _ = eqx.filter_eval_shape(
        eqx.nn.make_with_state(et.vision.create_model), "resnet18_v2", (8, 8, 3), 2, key=KEY
    )
    distances = {trees.dotted(keys): x for keys, x in _distances(shapes).items()}
    assert (distances["backbone.norm.weight"], distances["backbone.stem.weight"]) == (0, 9)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "tnt_s_patch16",
            {"depth": 3, "width": 12},
            {"class_token": 4, "summary": 4, "layers.0.0": 3, "layers.0.2": 3, "layers.2.1": 1},
        ),
        (
            "cvt-13",
            {},
            {"stages.0.conv": 14, "stages.0.blocks": 13, "stages.1.conv": 12, "class_token": 10}
            | {"stages.2.blocks.0": 10, "stages.2.blocks.1.": 9, "stages.2.blocks.9": 1, "norm": 0},
        ),
    ],
)
def test_a_layer_is_a_block_whatever_the_fields_are(name, options, expected):
    build = eqx.nn.make_with_state(et.vision.create_model)
    model, _ = eqx.filter_eval_shape(build, name, (16, 16, 1), 2, **options, key=jax.random.key(0))
    ones = jax.tree.map(lambda _: 1.0, eqx.filter(model, trees.is_array))
    shares = trees.named_leaves(scale_by_layer(0.5).update(ones, None)[0].backbone)
    for start, distance in expected.items():
        assert {x for path, x in shares if path.startswith(start)} == {0.5**distance}, start
