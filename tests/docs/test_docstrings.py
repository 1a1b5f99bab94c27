"""Every public docstring has an example that is true, and points to relatives that exist."""

import doctest
import importlib
import inspect
import pkgutil
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqtrain as et
from eqtrain.config.values import options_of
from tests.docs import tables
from tests.docs.pages import PAGES
from tests.promises import interface

PUBLIC = dict(interface.public_names())
DOCUMENTED = {
    name: x for name, x in PUBLIC.items() if getattr(x, "__module__", "").startswith("eqtrain")
}
# All that a public example may use without defining it. The package's docstring says so.
IMPORTS = {"et": et, "eqx": eqx, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
# Users only receive these, so the examples of the functions that make them are enough.
RECEIVED = et.Event, et.Result, et.TrainState, et.PostMortem, et.Plan
RECEIVED += et.data.ImageSource, et.data.ImageSplits
# These need several processes, a GPU's compiler or the network.
MAY_SKIP = et.init_distributed, et.virtual_devices, et.WandbLogger, et.vision.Pretrained


def doctests_of(name):
    """Those of a function, or of a class and its methods."""
    return doctest.DocTestFinder().find(DOCUMENTED[name], name, module=False, globs=IMPORTS)


def check(doctests):
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    for test in doctests:
        runner.run(test, out=report.append)
    if report:
        pytest.fail("".join(report), pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_public_docstring(name):
    value = DOCUMENTED[name]
    text = inspect.cleandoc(value.__doc__)
    see_also = re.search(r"\n\nSee also: (`et\.[\w.]+`(, `et\.[\w.]+`)*)\.\s*\Z", text)
    assert see_also, "End the docstring with a line like: See also: `et.fit`, `et.data.split`."
    relatives = {f"eqtrain.{x}" for x in re.findall(r"`et\.(.*?)`", see_also[1])}
    assert relatives <= PUBLIC.keys() - {name}

    examples = doctest.DocTestParser().get_examples(text)
    is_error = inspect.isclass(value) and issubclass(value, BaseException)
    if value not in (*RECEIVED, *MAY_SKIP) and not is_error:
        assert any(x.want for x in examples), "It needs an example that shows a result."
        assert not any(doctest.SKIP in x.options for x in examples)
    assert examples or value not in MAY_SKIP
    check(doctests_of(name))


@pytest.mark.slow
def test_the_examples_in_private_docstrings():
    public = {test.docstring for name in DOCUMENTED for test in doctests_of(name)}
    names = [x.name for x in pkgutil.walk_packages(et.__path__, "eqtrain.")]
    modules = [importlib.import_module(name) for name in names if "__main__" not in name]
    found = [test for module in modules for test in doctest.DocTestFinder().find(module)]
    private = [test for test in found if test.examples and test.docstring not in public]
    assert private
    check(private)


@pytest.mark.parametrize("page", tables.REWRITERS)
def test_a_table_says_what_the_docstrings_do(page):
    text = PAGES[page].read_text(encoding="utf-8")
    assert text == tables.REWRITERS[page](), "Run `python -m tests.docs.tables`."


def test_help_explains_every_field_of_fit_config():
    explained = re.findall(r"(?m)^    (\w+): \w", inspect.getdoc(et.FitConfig))
    assert explained == [field.name for field in options_of(et.FitConfig)]
