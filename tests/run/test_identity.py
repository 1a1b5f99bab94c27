"""A resumed run is the same run, or the difference is named."""

import dataclasses

import equinox as eqx
import jax
import pytest

import eqtrain as et
from tests import models
from tests.models import KEY, points
from tests.run.test_fit import small_fit
from tests.run.test_resume import contents


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float = 0.1
    comment: str = ""
    group: object = None
    free_on_resume = ("comment",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": et.Loader(points(48), 8)}, "loader.batch_size: stored 16, given 8"),
        ({"batches": et.Loader(points(48), 16, seed=1)}, "loader.seed: stored 0, given 1"),
        ({"batches": et.Loader(points(48, seed=1), 16)}, "loader.fingerprint"),
        ({"batches": et.Loader(points(32), 16)}, "loader.examples: stored 48, given 32"),
        ({"step": models.one_device(skip_nonfinite=False)}, "step.skip_nonfinite"),
        ({"fit": {"metadata": Settings(group=Settings())}}, 'group: stored null, given "Settings"'),
        ({"fit": {"valid": et.Loader(points(seed=1), 16)}}, "valid.fingerprint"),
        ({"init_weights": "other.h5"}, "init_weights: stored null"),
        ({"fit": {"metadata": Settings(rate=0.2)}}, "rate: stored 0.1, given 0.2"),
    ],
)
def test_a_change_that_alters_the_result_is_refused_unless_accepted(tmp_path, change, message):
    small_fit(2, tmp_path, fit={"metadata": Settings(), "valid": et.Loader(points(), 16)})
    before = contents(tmp_path)
    with pytest.raises(et.InputError, match=f"(?s){message}.*accept_changes"):
        small_fit(4, tmp_path, **change)
    assert contents(tmp_path) == before
    small_fit(4, tmp_path, accept_changes=True, **change)
    assert "changed" in (tmp_path / "log.txt").read_text()
    assert small_fit(6, tmp_path, **change).step == 6


def test_every_difference_is_named_and_free_ones_are_not(tmp_path):
    def fit(steps, key=KEY, model=None, **metadata):
        step, config = models.one_device(), et.FitConfig(steps, tmp_path, quiet=True)
        state = step.init(model or models.mlp(), key=key)
        return et.fit(step, state, et.Loader(points(), 16), config, metadata=metadata)

    fit(1, rate=1, settings=Settings())
    fit(2, rate=1.0, settings=Settings(comment="longer"))
    with pytest.raises(et.InputError) as refusal:
        fit(3, jax.random.key(1), rate=2, settings=Settings(), decay=0.1)
    assert [line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:-1]] == [
        "rate",
        "decay",
        "key (the seed)",
    ]
    with pytest.raises(
        et.InputError, match=r"layers\.0\.weight: stored float32\[8,3\], given float32\[4,3\]"
    ):
        fit(3, model=models.build(eqx.nn.MLP, 3, "scalar", 4, 1), rate=1, settings=Settings())


def test_another_activation_is_another_model(tmp_path):
    def fit(activation):
        step, model = models.one_device(), models.build(eqx.nn.MLP, 3, "scalar", 8, 1, activation)
        et.fit(step, step.init(model, key=KEY), [points()], et.FitConfig(1, tmp_path, quiet=True))

    fit(jax.nn.relu)
    with pytest.raises(et.InputError, match=r"model\.activation: stored relu, given tanh"):
        fit(jax.nn.tanh)


def test_the_stored_configuration_describes_the_stored_weights(tmp_path):
    def stored_after(steps, rate, **options):
        small_fit(steps, tmp_path, fit={"metadata": Settings(rate)}, **options)
        return et.load_config(Settings, tmp_path).rate

    assert stored_after(2, 0.1, stop_at=2) == 0.1
    assert stored_after(2, 0.2, accept_changes=True) == 0.1
    assert stored_after(3, 0.2, accept_changes=True) == 0.2
    assert "accept_changes" not in (tmp_path / "config.yaml").read_text()
