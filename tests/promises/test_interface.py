import pytest

from tests.promises import interface


@pytest.fixture(scope="module")
def current():
    return interface.current()


def test_nothing_that_was_released_is_removed_or_changed(current):
    advice = 'A break needs a gain for users. See "Keeping the promises" in docs/contributing.md.'
    assert interface.lacking(interface.recorded(), current) == [], advice


def test_whatever_is_new_has_been_recorded_as_a_promise(current):
    advice = "Make these private, or run: python -m tests.promises.interface"
    assert interface.lacking(current, interface.recorded()) == [], advice


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a, b=1, d=0, *, c=2, e=0: None, False),
        (lambda a, b=1: None, True),
        (lambda x, b=1, *, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
    ],
)
def test_the_snapshot_tells_a_break_from_an_addition(later, breaks):
    before, after = ({"f": interface.signature(f)} for f in (lambda a, b=1, *, c=2: None, later))
    assert bool(interface.lacking(before, after)) == breaks


def test_every_command_has_its_flags_in_the_snapshot():
    released = interface.released()
    for recipe in ("vae", "classify", "regress", "superres", "particles"):
        shared = {"--data", "--run-dir", "--steps", "--batch-size", "--seed", "--preset"}
        assert shared <= set(released[f"eqtrain {recipe} train"])
        assert f"eqtrain {recipe} train --preset original" in released
